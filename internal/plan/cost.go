package plan

import (
	"github.com/weftccl/weft/internal/sched"
)

// The cost model. Times are in nanoseconds, and all is integer arithmetic, so
// that ranks on different processors break ties alike.

// price is what a medium charges for a hop, an operation and a KiB of sched.Work.
type price struct{ hop, op, kib int64 }

var (
	regionPrice   = price{hop: 120, op: 25, kib: 45}
	shmPrice      = price{hop: 250, op: 60, kib: 70}
	loopbackPrice = price{hop: 1500, op: 3000, kib: 115}
	tcpPrice      = price{hop: sched.DefaultHopNs, op: 3000, kib: 115}
	rdmaPrice     = price{hop: 3000, op: 500, kib: 45} // not fitted to any adapter
)

// of prices operations and bytes without overflow.
func (p price) of(ops, bytes int64) int64 {
	return ops*p.op + bytes/1024*p.kib + bytes%1024*p.kib/1024
}

const (
	// contextSwitch is the cost of handing a core to another rank.
	contextSwitch = 1100

	// Oversubscribed ranks are never in step, and a rooted call lets them run
	// ahead. So it is priced as one of a run of this many.
	callsInRun = 64

	// pairByRing is the size from which two ranks on two hosts do better by a ring than by doubling.
	pairByRing = 1 << 20
)

// predict prices one call of a, on segments of the given size: its first tile,
// and what each later one adds.
func (p *Planner) predict(a *sched.Algorithm, c sched.Collective, bytes int64) int64 {
	if c == sched.Barrier {
		bytes = 1
	}
	planned := p.Layout.Plan(a, c, 1<<SizeClass(int(bytes)))
	tiles := max(1, (bytes+int64(planned.Tile)-1)/int64(planned.Tile))
	tile := bytes / tiles
	if n := int64(len(p.ranks)); n > 1<<12 {
		tile = min(tile, 1<<40/n) // keeps the sums over all ranks in range
	}
	var first, later int64
	for _, stage := range p.Layout.Work(planned, tile) {
		// The first tile passes through every stage; the slowest paces the others.
		first += p.time(stage)
		later = max(later, p.time(pipelined(stage)))
	}
	if planned.Depth > 1 {
		later = max(later, first/int64(planned.Depth)) // only Depth tiles overlap
	} else if !c.Rooted() || planned.Lockstep {
		later = first // no rank can run ahead to the next tile
	}
	if c.Rooted() && p.Oversubscribed() && p.Hosts() == 1 {
		first = later + (first-later)/callsInRun
	}
	total := first + (tiles-1)*later
	switch {
	case p.Hosts() == 1:
	case len(p.ranks) == 2 && c == sched.AllReduce && !a.Steady && bytes >= pairByRing:
		total += total / 10 // the wire hides nothing of a sum that is twice as long
	case p.allBytes(c, bytes) >= largeCall:
		total += p.unevenness(a, c, total)
	}
	return total
}

// allBytes returns the size of c's longer buffer.
func (p *Planner) allBytes(c sched.Collective, segment int64) int64 {
	dstSegments, srcSegments := c.Segments(len(p.ranks))
	return int64(max(dstSegments, srcSegments)) * segment
}

// unevenness is what a long call loses if its ranks change partners, so that a link is
// shared in some rounds and idle in others. The figures are empirical.
func (p *Planner) unevenness(a *sched.Algorithm, c sched.Collective, ns int64) int64 {
	switch oneWay := c == sched.Broadcast || c == sched.Reduce; {
	case a.Steady && oneWay && p.Layout.SomeSlow():
		return ns / 2 // a chain fills the slow link both ways, which holds up its acknowledgements
	case a.Steady:
		return 0
	case oneWay:
		return ns / 4
	case c.Rooted() || len(p.Layout.Topology.Levels) > 0: // a ring's rounds are as uneven
		return 0
	case len(p.ranks) == 2: // there is no other partner
		return 0
	default:
		return ns / 10
	}
}

// pipelined is the work of a tile that follows others. It waits for no hop, and
// its pace is set by the busiest rank and not by the critical path.
func pipelined(w sched.Work) sched.Work {
	if w.Unpipelined {
		return w
	}
	w.Hops = 0
	w.PathBytes = 0
	if w.BusiestBytes > 0 {
		w.Ops = w.Ops * w.BusiestBytes / max(w.Bytes, w.BusiestBytes)
		w.Bytes = w.BusiestBytes
		w.Hub = true
	}
	return w
}

// time is the latency of the hops, plus the processor's time or the wire's,
// whichever is longer.
func (p *Planner) time(w sched.Work) int64 {
	price := p.price(w)
	busy := price.of(w.Ops, w.Bytes)
	if p.Oversubscribed() {
		n := int64(len(p.ranks))
		ranks, cores := int64(p.load.ranks), int64(p.load.cores)
		total := price.of(w.TotalOps, w.TotalBytes)
		if w.Hub && w.BusiestBytes > 0 {
			// The hub also waits for the ranks/cores - 1 others on its core.
			busy += max(0, total-busy) / (n - 1) * (ranks - cores) / cores
		}
		// A core does the work of ranks/cores ranks. At each hop it changes hands an
		// empirical (ranks/cores + 1)/4 times.
		busy = max(busy, total/n*ranks/cores) + w.Hops*contextSwitch*(ranks+cores)/(4*cores)
	}
	latency := w.Hops * price.hop
	for i, load := range w.Links {
		if i == 0 {
			load.Bytes = max(load.Bytes, w.PathBytes)
		}
		busy = max(busy, load.Bytes/load.MBs*1000+load.Bytes%load.MBs*1000/load.MBs)
		latency += min(load.Hops, w.Hops) * max(0, load.HopNs-price.hop)
	}
	return latency + busy
}

func (p *Planner) price(w sched.Work) price {
	switch {
	case w.InRegion:
		return regionPrice
	case p.Hosts() > 1:
		network := tcpPrice
		if p.Layout.Topology.RDMA {
			network = rdmaPrice
		}
		network.hop = max(network.hop, p.Layout.Topology.Network.HopNs)
		return network
	case p.OneRegion():
		return shmPrice
	default:
		return loopbackPrice
	}
}
