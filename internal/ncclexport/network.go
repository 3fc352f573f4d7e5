//go:build linux

package ncclexport

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/transport"
)

// Options configure the network.
type Options struct {
	Log *slog.Logger

	// Transports are the candidates, best first, and Only is WEFT_TRANSPORT.
	Transports []transport.Transport
	Only       []string

	// TCP is the socket transport, which carries the side streams of the others.
	TCP transport.Transport

	// Ifname and PortRange say where connections are set up. Token is WEFT_TOKEN.
	Ifname, PortRange, Token string

	Encrypt transport.Encryption

	// Timeout bounds the making of a connection, and its draining after a close.
	Timeout time.Duration
}

// A network is the state behind all of a process's contexts.
type network struct {
	Options
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	interfaces []netif.Interface // those in use, and then those that stand by
	ports      netif.PortRange
	tunnelled  bool // a transport other than TCP is open, and needs a lasting side stream
	devices    []transport.Device

	// NCCL picks a device for each connection. So each device has a registry,
	// opened on first use, in which it carries the traffic and the rest stand by.
	registries map[int]func() (*transport.Registry, error)

	mu       sync.Mutex
	services map[serviceID]service
	bound    map[netip.Addr]netip.AddrPort // where this process listens
	closers  []func() error
}

// tunnels stands for the device of the registry that holds TCP alone.
const tunnels = -1

func openNetwork(o Options) (*network, error) {
	n := &network{Options: o, services: map[serviceID]service{}, bound: map[netip.Addr]netip.AddrPort{}}
	var err error
	if n.ports, err = netif.ParsePortRange(o.PortRange); err != nil {
		return nil, err
	}
	if n.interfaces, err = netif.Choose(netif.Options{Ifname: o.Ifname}); err != nil {
		return nil, err
	}
	n.interfaces = slices.DeleteFunc(n.interfaces, func(f netif.Interface) bool { return !f.Used && !f.Standby })
	n.ctx, n.cancel = context.WithCancel(context.Background())
	if err := n.findDevices(); err != nil {
		n.cancel()
		return nil, err
	}
	return n, nil
}

func (n *network) env(place func([]transport.Device)) transport.Env {
	return transport.Env{Log: n.Log, Loopback: n.interfaces[0].Loopback, Encrypt: n.Encrypt, PeerTimeout: n.Timeout, Place: place}
}

// findDevices takes the devices of the best transport that has any.
func (n *network) findDevices() error {
	registry, err := transport.Open(n.ctx, n.env(nil), n.Transports, n.Only)
	if err != nil {
		return err
	}
	n.tunnelled = registry.Names()[0] != n.TCP.Name()
	var best string
	for _, v := range registry.Report() {
		if v.Used {
			best = v.Name
			n.devices = slices.DeleteFunc(v.Devices, func(d transport.Device) bool { return !d.Used })
			if len(n.devices) > 0 {
				break
			}
			v.Reason = "none of its devices is up"
		}
		n.Log.Info("passed over", "transport", v.Name, "reason", v.Reason)
	}
	if err := registry.Close(); err != nil {
		return err
	}
	if len(n.devices) == 0 {
		return fmt.Errorf("no device of %s is up; `weft devices` says why", strings.Join(registry.Names(), " or "))
	}
	n.registries = map[int]func() (*transport.Registry, error){}
	n.addRegistry(tunnels, n.env(nil), []transport.Transport{n.TCP}, nil)
	for i, d := range n.devices {
		n.Log.Info("device", "number", i, "transport", best, "name", d.Name, "gbs", d.GBs, "pci", d.PCIPath, "gpudirect", d.GPU)
		n.addRegistry(i, n.env(preferring(d)), n.Transports, n.Only)
	}
	return nil
}

func (n *network) addRegistry(device int, env transport.Env, candidates []transport.Transport, only []string) {
	n.registries[device] = sync.OnceValues(func() (*transport.Registry, error) {
		r, err := transport.Open(n.ctx, env, candidates, only)
		if err == nil {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.closers = append(n.closers, r.Close)
		}
		return r, err
	})
}

// preferring marks the chosen device as near. In another transport, that means
// the device on the same PCI function, or all of them if there is none.
func preferring(chosen transport.Device) func([]transport.Device) {
	return func(devices []transport.Device) {
		near := slices.IndexFunc(devices, func(d transport.Device) bool { return d.Name == chosen.Name && d.Port == chosen.Port })
		if near < 0 && chosen.PCIPath != "" {
			near = slices.IndexFunc(devices, func(d transport.Device) bool { return d.PCIPath == chosen.PCIPath })
		}
		for i := range devices {
			devices[i].PathGBs = devices[i].GBs
			devices[i].Near = near < 0 || i == near
		}
	}
}

// addresses returns where a peer can reach this process: on the device's own
// interface first, and then on as many others as a handle holds.
func (n *network) addresses(device int) ([]netip.AddrPort, error) {
	interfaces := slices.Clone(n.interfaces)
	own := n.interfaceOf(device)
	interfaces[0], interfaces[own] = interfaces[own], interfaces[0]
	var all []netip.AddrPort
	var failure error
	for nth := range maxAddresses { // every interface's first address before any second
		for _, f := range interfaces {
			if nth >= len(f.Addrs) || len(all) == maxAddresses {
				continue
			}
			if at, err := n.listenOn(f.Addr(nth)); err != nil {
				failure = err
			} else {
				all = append(all, at)
			}
		}
	}
	if all == nil {
		return nil, fmt.Errorf("cannot listen on any interface: %w", failure)
	}
	return all, nil
}

// listenOn returns the one TCP listener that all services share on an address.
func (n *network) listenOn(addr netip.Addr) (netip.AddrPort, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if at, ok := n.bound[addr]; ok {
		return at, nil
	}
	l, err := netif.Listen(n.ctx, addr, n.ports)
	if err != nil {
		return netip.AddrPort{}, err
	}
	server := secure.Serve(l, secure.ServerConfig{Admit: n.admit, Lookup: func(claim []byte) (secure.Key, bool) {
		s, ok := n.findService(claim)
		return s.key, ok
	}})
	n.closers = append(n.closers, server.Close)
	n.bound[addr] = netip.AddrPortFrom(addr, l.Addr().(*net.TCPAddr).AddrPort().Port())
	return n.bound[addr], nil
}

// withZones makes a peer's link-local addresses ones that this host can dial.
func (n *network) withZones(device int, addresses []netip.AddrPort) []netip.AddrPort {
	addresses = slices.Clone(addresses)
	for i, a := range addresses {
		if a.Addr().IsLinkLocalUnicast() {
			addresses[i] = netip.AddrPortFrom(a.Addr().WithZone(n.interfaces[n.interfaceOf(device)].Name), a.Port())
		}
	}
	return addresses
}

// interfaceOf returns the index of the device's own interface, or else of the best.
func (n *network) interfaceOf(device int) int {
	return max(slices.IndexFunc(n.interfaces, func(f netif.Interface) bool { return f.Name == n.devices[device].Name }), 0)
}

// begin counts a task that close must wait for, unless it is too late.
func (n *network) begin() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() != nil {
		return false
	}
	n.tasks.Add(1)
	return true
}

// close follows that of every listener and comm.
func (n *network) close() error {
	n.mu.Lock()
	n.cancel()
	n.mu.Unlock()
	n.tasks.Wait()
	var errs []error
	for _, closer := range n.closers {
		errs = append(errs, closer())
	}
	return errors.Join(errs...)
}
