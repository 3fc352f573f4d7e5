package socket

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/netif"
)

// path is a route that may reach the peer. Only dialling it tells.
type path struct {
	route
	addrs []addrPair // best first
	tier  int        // the lowest tier that works is used

	down   atomic.Bool // the last dial failed
	worked atomic.Bool // a dial has succeeded, from either end
}

// The first tiers count the ends that the plan did not choose. Then come the
// standby NICs, one by one, and last the ways through a NAT.
const (
	lastRailTier = 2
	natTier      = lastRailTier + maxNICs + 1
	tiers        = natTier + 1
)

// addrPair is one way to dial a path.
type addrPair struct {
	from netip.Addr
	to   netip.AddrPort
	fit  fit
	pin  string // the device to keep to, if routes would not
}

// local reports whether both ends are in one network stack.
func (a addrPair) local() bool { return a.from == a.to.Addr() }

// fit says how likely a pair of addresses is to use the two NICs that hold them.
type fit int

const (
	sameSubnet fit = iota
	routed         // the kernel sends it out of the local NIC
	detour         // the kernel sends it out of another
	noFit
)

// routes is the kernel's routing table.
type routes interface {
	isOwn(addr netip.Addr) bool
	source(to netip.Addr) netip.Addr
	egress(from, to netip.Addr) (index int, ok bool)
}

type kernelRoutes struct{}

func (kernelRoutes) isOwn(addr netip.Addr) bool {
	return addr.IsLoopback() || netif.Source(addr) == addr
}

func (kernelRoutes) source(to netip.Addr) netip.Addr { return netif.Source(to) }

func (kernelRoutes) egress(from, to netip.Addr) (int, bool) { return netif.Egress(from, to) }

// findPaths returns the ways to the peer, by tier.
func findPaths(mine, theirs offer, table routes) []*path {
	local, remote := mine.NICs, theirs.NICs
	if len(local) == 0 || len(remote) == 0 {
		return nil
	}
	apart := mine.Stack != "" && theirs.Stack != "" && mine.Stack != theirs.Stack
	if p := ownPath(local, remote, table); p != nil && !apart {
		return []*path{p}
	}
	paths := slices.Concat(railPaths(local, remote, table), standbyPaths(local, remote, table), natPaths(local, remote, table))
	// Short messages take the first rail.
	speed := func(p *path) float64 { return min(local[p.local].GBs, remote[p.remote].GBs) }
	slices.SortStableFunc(paths, func(a, b *path) int {
		return cmp.Or(cmp.Compare(a.tier, b.tier), cmp.Compare(speed(b), speed(a)))
	})
	return paths[:min(len(paths), maxStreams)]
}

// railPaths pairs each remote NIC in use with the local one that suits it best, and
// each local NIC left over with a remote one on its subnet.
func railPaths(local, remote []nic, table routes) []*path {
	var pairs []*path
	for l := range local {
		for r := range remote {
			if addrs := pairAddrs(&local[l], &remote[r], table); len(addrs) > 0 && local[l].Standby+remote[r].Standby == 0 {
				pairs = append(pairs, &path{route: route{l, r}, addrs: addrs, tier: tierOf(&local[l], &remote[r])})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b *path) int {
		return cmp.Or(cmp.Compare(a.addrs[0].fit, b.addrs[0].fit), cmp.Compare(a.tier, b.tier))
	})
	var paths []*path
	var localTaken, remoteTaken [maxNICs]bool
	take := func(wanted func(p *path) bool) {
		for _, p := range pairs {
			if wanted(p) {
				paths = append(paths, p)
				localTaken[p.local], remoteTaken[p.remote] = true, true
			}
		}
	}
	for f := range noFit {
		take(func(p *path) bool { return p.addrs[0].fit == f && !localTaken[p.local] && !remoteTaken[p.remote] })
		take(func(p *path) bool {
			return p.addrs[0].fit == f && (!remoteTaken[p.remote] || f == sameSubnet && !localTaken[p.local])
		})
	}
	// Where each rail has a switch of its own, only NICs of one name reach each other.
	take(func(p *path) bool {
		return p.tier > 0 && p.addrs[0].fit <= routed && local[p.local].Name == remote[p.remote].Name && !slices.Contains(paths, p)
	})
	return paths
}

// standbyPaths has the pairs with a standby NIC that share a subnet, or that routes pick.
func standbyPaths(local, remote []nic, table routes) (paths []*path) {
	for l := range local {
		for r := range remote {
			if local[l].Standby+remote[r].Standby == 0 {
				continue
			}
			addrs := slices.DeleteFunc(pairAddrs(&local[l], &remote[r], table), func(a addrPair) bool {
				return a.fit != sameSubnet && a.from != table.source(a.to.Addr())
			})
			if len(addrs) > 0 {
				paths = append(paths, &path{route: route{l, r}, addrs: addrs, tier: tierOf(&local[l], &remote[r])})
			}
		}
	}
	return paths
}

// natPaths lead to the peer's outside addresses, from where routes pick.
func natPaths(local, remote []nic, table routes) (paths []*path) {
	for r, n := range remote {
		for _, a := range n.Addrs {
			if !a.Outside.IsValid() {
				continue
			}
			from := table.source(a.Outside)
			l := slices.IndexFunc(local, func(n nic) bool {
				return slices.ContainsFunc(n.Addrs, func(own address) bool { return own.At.Addr() == from })
			})
			if l >= 0 {
				via := addrPair{from: from, to: netip.AddrPortFrom(a.Outside, a.At.Port()), fit: routed}
				paths = append(paths, &path{route: route{l, r}, addrs: []addrPair{via}, tier: natTier})
			}
		}
	}
	return paths
}

func tierOf(a, b *nic) int {
	if standby := max(a.Standby, b.Standby); standby > 0 {
		return lastRailTier + standby
	}
	tier := 0
	for _, n := range []*nic{a, b} {
		if !n.Near {
			tier++
		}
	}
	return tier
}

// ownPath is the one path to a peer in this network stack, or nil for any other.
func ownPath(local, remote []nic, table routes) *path {
	for _, n := range remote {
		for _, a := range n.Addrs {
			if !table.isOwn(zoned(a.At.Addr(), n.Name)) {
				return nil
			}
		}
	}
	at := remote[0].Addrs[0].At
	to := zoned(at.Addr(), remote[0].Name)
	same := slices.IndexFunc(local, func(n nic) bool { return n.Name == remote[0].Name })
	return &path{route: route{max(same, 0), 0}, addrs: []addrPair{{from: to, to: netip.AddrPortFrom(to, at.Port())}}}
}

func pairAddrs(local, remote *nic, table routes) []addrPair {
	var addrs []addrPair
	for _, there := range remote.Addrs {
		to := zoned(there.At.Addr(), local.Name)
		if table.isOwn(to) {
			continue // both hosts have this address, as container bridges do
		}
		best := addrPair{to: netip.AddrPortFrom(to, there.At.Port()), fit: noFit}
		pinned := false
		for _, here := range local.Addrs {
			if f := fitOf(local, here, there.At.Addr(), table); f < best.fit {
				best.from = zoned(here.At.Addr(), local.Name)
				best.fit = f
				pinned = here.Pinned != 0
			}
		}
		if best.fit == noFit {
			continue
		}
		if pinned || there.Pinned != 0 {
			h := best
			h.to = netip.AddrPortFrom(to, cmp.Or(there.Pinned, there.At.Port()))
			if pinned {
				h.pin = local.Name
			}
			addrs = append(addrs, h)
		}
		addrs = append(addrs, best)
	}
	slices.SortStableFunc(addrs, func(a, b addrPair) int { return cmp.Compare(a.fit, b.fit) })
	return addrs
}

func fitOf(local *nic, here address, to netip.Addr, table routes) fit {
	from := here.At.Addr()
	switch {
	case from.Is4() != to.Is4(), from.IsLoopback(), from.IsLinkLocalUnicast() != to.IsLinkLocalUnicast():
		return noFit
	case here.subnet().Contains(to):
		return sameSubnet
	}
	if index, ok := table.egress(from, to); ok && index == local.index {
		return routed
	}
	return detour
}

func zoned(addr netip.Addr, zone string) netip.Addr {
	if addr.IsLinkLocalUnicast() {
		return addr.WithZone(zone)
	}
	return addr
}

func describe(nics []nic) string {
	var parts []string
	for _, n := range nics {
		for _, a := range n.Addrs {
			parts = append(parts, fmt.Sprintf("%s %s", n.Name, a.subnet()))
		}
	}
	return "[" + strings.Join(parts, ", ") + "]"
}
