// Package netif chooses the network interfaces and ports that a rank uses.
// It never resolves a name: addresses come from interfaces and routes.
package netif

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/host/namefilter"
	"github.com/weftccl/weft/transport"
)

// defaultMbps stands in for a speed that the driver does not report.
const defaultMbps = 10_000

// Options narrow the choice.
type Options struct {
	// Ifname is WEFT_SOCKET_IFNAME: a comma list of name prefixes. A leading ^
	// excludes them, and a leading = (after any ^) makes them whole names.
	Ifname string

	// Loopback keeps the job on the loopback interface.
	Loopback bool

	// Toward, if valid, is the rendezvous. The interface that routes to it goes first.
	Toward netip.Addr
}

// Interface is one network interface, with the verdict on it.
type Interface struct {
	Name  string
	Index int

	// Addrs holds IPv4 before IPv6, but see Routes. Link-local addresses are listed only where
	// there is no other; see Addr.
	Addrs []netip.Prefix

	Loopback bool
	Mbps     int
	Assumed  bool   // Mbps is a default, not a reading
	PCIPath  string // sysfs folder of its PCI function, if it has one

	// Routes says that it has the address that this host sends to Toward from.
	// That address is its first.
	Routes bool

	Used    bool
	Standby bool   // it is for a peer that no Used one reaches
	Reason  string // why it is used or passed over

	source      netip.Addr // if it Routes
	up, carrier bool
	tunnel      bool // its packets travel inside another interface's
	port        bool // of a bridge or a bond, which has the addresses that count
	unwired     bool // it only holds addresses, for routes to deliver to
}

// Addr returns Addrs[i] ready to bind: a link-local IPv6 address gets its zone.
func (f *Interface) Addr(i int) netip.Addr {
	addr := f.Addrs[i].Addr()
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		return addr.WithZone(f.Name)
	}
	return addr
}

// Choose lists every interface, best first: the Used ones, and then those on
// Standby. Without an error at least one is Used, and loopback is Used only where no other is. If Ifname is malformed or
// selects nothing usable, the error is a *transport.SettingError.
func Choose(opts Options) ([]Interface, error) {
	all, err := list(opts.Toward)
	if err != nil {
		return nil, fmt.Errorf("listing network interfaces: %w", err)
	}
	return choose(all, opts)
}

// maxStandby bounds the listeners on a host with many bridges and tunnels.
const maxStandby = 4

// The best tier that has a member is used. Since only dialling tells what reaches
// a peer, the others stand by.
type tier int

const (
	routable tier = iota
	unwired
	tunnel
	hostBridge
	linkLocal
	loopback
	unusable
)

func choose(all []Interface, opts Options) ([]Interface, error) {
	names := namefilter.Parse(opts.Ifname)
	if strings.TrimSpace(opts.Ifname) != "" && !slices.ContainsFunc(names.Entries, func(e namefilter.Entry) bool { return e.Name != "" }) {
		return nil, ifnameError(opts, errors.New("names no interface; write a list such as eth0,eth1 or =bond0 or ^docker"))
	}
	tiers := make(map[string]tier, len(all))
	best := unusable
	for i := range all {
		f := &all[i]
		f.keepUsableAddrs(opts.Loopback)
		if f.Mbps <= 0 || f.Mbps == 1<<16-1 {
			f.Mbps, f.Assumed = defaultMbps, true
		}
		tiers[f.Name], f.Reason = classify(f, names)
		best = min(best, tiers[f.Name])
	}
	// A job on loopback honours a filter that was meant for other jobs, such as
	// "eth0" or "^lo", by not using the network at all.
	if best == unusable && (!opts.Loopback || names.Selects()) {
		return nil, nothingUsable(all, opts)
	}
	if !opts.Loopback {
		best = min(best, admitOwnAddress(all, tiers))
	}
	for i := range all {
		f := &all[i]
		switch t := tiers[f.Name]; {
		case opts.Loopback && f.Loopback && f.up && len(f.Addrs) > 0:
			f.Used = true
			f.Reason = "the job is on loopback"
		case t == unusable:
		case opts.Loopback:
			f.Reason = "the job is on loopback"
		case t == best:
			f.Used = true
		}
	}
	slices.SortStableFunc(all, func(a, b Interface) int {
		return cmp.Or(
			trueFirst(a.Used, b.Used),
			trueFirst(tiers[a.Name] < loopback, tiers[b.Name] < loopback),
			trueFirst(a.Routes, b.Routes),
			cmp.Compare(tiers[a.Name], tiers[b.Name]),
			trueFirst(a.PCIPath != "", b.PCIPath != ""),
			cmp.Compare(b.Mbps, a.Mbps),
			cmp.Compare(a.Name, b.Name))
	})
	if len(all) == 0 || !all[0].Used {
		return nil, errors.New("the loopback interface is down; bring it up with `ip link set lo up`")
	}
	standby := 0
	for i := range all {
		switch f := &all[i]; {
		case f.Used || opts.Loopback || tiers[f.Name] == unusable:
		case standby < maxStandby && tiers[f.Name] < loopback && !f.port:
			standby++
			f.Standby = true
			f.Reason += "; it stands by for peers that no better interface reaches"
		default:
			f.Reason += ", and a better interface is up"
		}
	}
	return all, nil
}

// admitOwnAddress overrides a filter, such as "^lo" or an uplink's name, that leaves
// out the address by which a routed host is known. Its packets use the admitted interfaces.
func admitOwnAddress(all []Interface, tiers map[string]tier) tier {
	for i := range all {
		if f := &all[i]; f.unwired && f.Routes && f.up && len(f.Addrs) > 0 && tiers[f.Name] == unusable {
			tiers[f.Name], f.Reason = unwired, "holds the address that the rendezvous is reached from"
			return unwired
		}
	}
	return unusable
}

func classify(f *Interface, names namefilter.Filter) (tier, string) {
	_, admitted := names.Admits(f.Name, namefilter.AnyPort)
	switch {
	case !admitted:
		return unusable, "not selected by the interface setting"
	case !f.up:
		return unusable, "down"
	case !f.carrier:
		return unusable, "no carrier"
	case len(f.Addrs) == 0:
		return unusable, "no address"
	case f.Loopback:
		return loopback, "reaches only this host"
	case f.unwired:
		return unwired, "holds an address that routes may deliver to"
	case f.tunnel && !names.Selects():
		return tunnel, "is a tunnel over another network"
	case f.Routes:
		return routable, "routes to the rendezvous"
	case f.Addrs[0].Addr().IsLinkLocalUnicast():
		return linkLocal, "has only a link-local address"
	case names.Selects():
		return routable, "selected by the interface setting"
	case isHostBridge(f.Name):
		return hostBridge, "serves this host's containers or guests"
	}
	return routable, "up, with a routable address"
}

// isHostBridge knows the names that container and VM managers give the
// interfaces they make, which often have the same address on every host.
func isHostBridge(name string) bool {
	return slices.ContainsFunc(
		[]string{"docker", "virbr", "podman", "lxcbr", "lxdbr", "cni", "kube-ipvs", "nodelocaldns"},
		func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// keepUsableAddrs drops the addresses that a better one makes needless. Those that
// a host puts on lo can be reached from outside, so a job on loopback avoids them.
func (f *Interface) keepUsableAddrs(onLoopback bool) {
	addrs := slices.Clone(f.Addrs)
	prefer := func(wanted func(netip.Addr) bool) {
		if slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return wanted(p.Addr()) }) {
			addrs = slices.DeleteFunc(addrs, func(p netip.Prefix) bool { return !wanted(p.Addr()) })
		}
	}
	prefer(func(a netip.Addr) bool { return !a.IsLinkLocalUnicast() || a == f.source })
	prefer(func(a netip.Addr) bool { return a.IsLoopback() == onLoopback })
	slices.SortStableFunc(addrs, func(a, b netip.Prefix) int {
		return cmp.Or(trueFirst(a.Addr() == f.source, b.Addr() == f.source), trueFirst(a.Addr().Is4(), b.Addr().Is4()))
	})
	f.Addrs = addrs
	if f.Loopback && !onLoopback && len(addrs) > 0 && !addrs[0].Addr().IsLoopback() {
		f.Loopback, f.unwired = false, true
	}
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func nothingUsable(all []Interface, opts Options) error {
	found := make([]string, len(all))
	for i, f := range all {
		found[i] = fmt.Sprintf("%s (%s)", f.Name, f.Reason)
	}
	have := strings.Join(found, ", ")
	if strings.TrimSpace(opts.Ifname) == "" {
		return fmt.Errorf("no usable network interface; bring one up and give it an address: %s", have)
	}
	return ifnameError(opts, fmt.Errorf("selects no usable interface; name one that is up, or unset it: %s", have))
}

func ifnameError(opts Options, err error) error {
	return &transport.SettingError{Name: "WEFT_SOCKET_IFNAME", Value: opts.Ifname, Err: err}
}
