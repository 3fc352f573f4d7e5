//go:build linux

package ib

import (
	"cmp"
	"slices"

	"github.com/weftccl/weft/transport/ib/internal/ports"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

// maxPairs bounds the preferred pairs of a connection, and the spare ones too.
const maxPairs = 16

// pair is a port at each end that could talk. Index 0 is the first end's, so
// both ends work out the same pairs from the same two lists.
type pair struct {
	port      [2]int
	address   [2]*address
	gid       [2]gid
	preferred bool
}

func (p *pair) up() bool { return p.address[0].Down == "" && p.address[1].Down == "" }

func (p *pair) sameSubnet() bool {
	return p.gid[0].Subnet.IsValid() && p.gid[0].Subnet == p.gid[1].Subnet
}

// makePair needs the same link layer and, for RoCE, addresses of one kind.
func makePair(ends [2][]address, i, j int) (_ pair, ok bool) {
	a, b := &ends[0][i], &ends[1][j]
	if a.Ethernet != b.Ethernet {
		return pair{}, false
	}
	for _, x := range a.GIDs {
		for _, y := range b.GIDs {
			if !a.Ethernet || x.SameKind(y.GID) {
				return pair{port: [2]int{i, j}, address: [2]*address{a, b}, gid: [2]gid{x, y}}, true
			}
		}
	}
	return pair{}, false
}

// planPairs lists the preferred pairs, up or not, and then spares that are up.
// The preferred ones give every near port a near partner, in its subnet or else
// at the same place in the other list, which on hosts of one make is its rail.
func planPairs(ends [2][]address) []pair {
	var all []pair
	for i := range ends[0] {
		for j := range ends[1] {
			if p, ok := makePair(ends, i, j); ok {
				all = append(all, p)
			}
		}
	}
	slices.SortStableFunc(all, func(a, b pair) int { return cmp.Compare(a.distance(), b.distance()) })

	var used usage
	var preferred, spare []pair
	near := func(p *pair) bool { return p.address[0].Near && p.address[1].Near }
	idleLate := func(p *pair) bool {
		return slices.ContainsFunc([]int{0, 1}, func(end int) bool {
			return p.address[end].Late && p.address[end].Near && used[end][p.port[end]] == 0
		})
	}
	for _, wanted := range []func(*pair) bool{
		// First one to one.
		func(p *pair) bool { return near(p) && used.shared(p) == 0 },
		// No plan chose a partner for a late port, so it takes one that stands by.
		func(p *pair) bool { return idleLate(p) && used.shared(p) == 0 },
		// The others that are left over share one.
		func(p *pair) bool { return near(p) && !idleLate(p) && used.shared(p) <= 1 },
	} {
		for i := range all {
			p := &all[i]
			if wanted(p) && len(preferred) < maxPairs {
				p.preferred = true
				used.add(p)
				preferred = append(preferred, *p)
			}
		}
	}
	for _, p := range all {
		if !p.preferred && p.up() && len(spare) < maxPairs {
			spare = append(spare, p)
		}
	}
	return append(preferred, spare...)
}

// distance ranks pairs, the likeliest to work well first.
func (p *pair) distance() (d int) {
	if !p.sameSubnet() {
		d += 8
	}
	for _, a := range p.address {
		if !a.Near {
			d += 2
		}
	}
	if p.port[0] != p.port[1] {
		d++
	}
	return d
}

// usage counts the pairs that each port is in.
type usage [2][maxPorts]int

func (u *usage) add(p *pair) {
	u[0][p.port[0]]++
	u[1][p.port[1]]++
}

// shared is how many of p's two ports are in use already.
func (u *usage) shared(p *pair) int { return min(u[0][p.port[0]], 1) + min(u[1][p.port[1]], 1) }

// gbs is p's share of the slower of its ports.
func (u *usage) gbs(p *pair) float64 {
	return min(p.address[0].GBs/float64(u[0][p.port[0]]), p.address[1].GBs/float64(u[1][p.port[1]]))
}

// peer describes the other end of p to a queue pair at that end, but for its numbers.
func (p *pair) peer(end int, portNumber int, opts *Options) verbs.Peer {
	return verbs.Peer{
		Route: p.route(end, portNumber, opts), MTU: min(p.address[0].MTU, p.address[1].MTU),
		Timeout: cmp.Or(opts.Timeout, defaultTimeout), Retry: opts.retries(),
	}
}

// route gives the way from that end of p to the other.
func (p *pair) route(end int, portNumber int, opts *Options) verbs.Route {
	near, far := p.address[end], p.address[1-end]
	from, to := p.gid[end], p.gid[1-end]
	r := verbs.Route{PortNum: uint8(portNumber), SL: uint8(opts.ServiceLevel), IsGlobal: true}
	if !near.Ethernet {
		a, b := from.Addr.As16(), to.Addr.As16()
		routed := a[6] != b[6] || a[7] != b[7]
		r.DLID = far.LID
		r.IsGlobal = routed || near.NeedsGRH || far.NeedsGRH
		if routed {
			r.DLID = cmp.Or(ports.RoutableLID(to.Addr), far.LID)
		}
	}
	if r.IsGlobal {
		r.DGID = to.Addr.As16()
		r.SGIDIndex = uint8(from.Index)
		r.TrafficClass = uint8(opts.TrafficClass)
		r.HopLimit = 255
	}
	return r
}
