package sched

// The cost model. Times are in nanoseconds, and all is integer arithmetic, so
// that ranks on different processors break ties alike.

// work is what one call asks of a medium. For messages, an end is a send or a
// receive, and bytes count at both ends. For a board, an end is a flag read, and
// bytes count each time that they are copied or added.
type work struct {
	hops int64 // steps that each wait for the one before

	ends, bytes       int64 // along the critical path
	allEnds, allBytes int64 // summed over the ranks

	wire int64 // bytes that leave the busiest host
}

// evenly describes an algorithm in which each of n ranks does the same.
func evenly(n, hops, ends, bytes, wire int64) work {
	return work{hops, ends, bytes, n * ends, n * bytes, wire}
}

// price is what a medium charges.
type price struct {
	hop, end, kib int64
}

var (
	boardPrice    = price{hop: 120, end: 25, kib: 45}
	shmPrice      = price{hop: 250, end: 60, kib: 70}
	loopbackPrice = price{hop: 1500, end: 3000, kib: 115}
	networkPrice  = price{hop: 25000, end: 3000, kib: 115}
)

const (
	// contextSwitch is the cost of handing a core to another rank.
	contextSwitch = 1100

	// Ranks that take turns at cores are never in step, and a rooted call lets them
	// run ahead. So it is priced as one of a run of this many.
	callsInRun = 64

	// defaultNetMBs stands in for an unknown network: 10 Gb/s.
	defaultNetMBs = 1250
)

func (l *Layout) messagePrice() price {
	switch {
	case l.hosts > 1:
		return networkPrice
	case l.OneRegion():
		return shmPrice
	default:
		return loopbackPrice
	}
}

// Oversubscribed reports whether ranks outnumber cores.
func (l *Layout) Oversubscribed() bool { return l.job.Ranks > l.job.Cores }

// time prices work. Where ranks outnumber cores, they share out the work of all,
// and each hop waits for the cores to change hands. With hub, one rank does all of
// the critical path.
func (l *Layout) time(w work, p price, hub bool) int64 {
	busy := w.ends*p.end + kibs(w.bytes, p.kib)
	if l.Oversubscribed() {
		ranks, cores := int64(l.job.Ranks), int64(l.job.Cores)
		n, all := int64(l.n), w.allEnds*p.end+kibs(w.allBytes, p.kib)
		if hub {
			busy += max(0, all-busy) / (n - 1) * (ranks - cores) / cores // the others on its core
		}
		busy = max(busy, all/n*ranks/cores) + w.hops*contextSwitch*(ranks+cores)/(4*cores)
	}
	if l.hosts > 1 {
		mbs := int64(l.job.NetMBs)
		if mbs == 0 {
			mbs = defaultNetMBs
		}
		busy = max(busy, w.wire/mbs*1000+w.wire%mbs*1000/mbs)
	}
	return w.hops*p.hop + busy
}

// kibs prices bytes by the KiB without overflow.
func kibs(bytes, each int64) int64 { return bytes/1024*each + bytes%1024*each/1024 }

// predict prices one call of a, on segments of the given size.
func (l *Layout) predict(a *algorithm, bytes int64) int64 {
	if a.collective == Barrier {
		bytes = 1
	}
	p := l.plan(a, 1<<SizeClass(int(bytes)))
	tiles := max(1, ceilDiv(bytes, int64(p.Tile)))
	tile := bytes / tiles
	if l.n > 1<<12 {
		tile = min(tile, 1<<40/int64(l.n)) // keeps the sums over all ranks in range
	}
	first, later := a.cost(l, tile, p)
	if p.Depth > 1 {
		// Full pipelines pay for the hops only once.
		later = max(later, first/int64(p.Depth))
	} else if !a.streams {
		later = first
	}
	if a.collective.Rooted() && l.Oversubscribed() && l.hosts == 1 {
		first = later + (first-later)/callsInRun
	}
	return first + (tiles-1)*later
}

// timed prices the first tile of an algorithm, and each later one of a pipeline,
// whose pace is set by the busiest rank and not by the critical path.
func (l *Layout) timed(w work, busiest int64, p price) (first, later int64) {
	first = l.time(w, p, busiest >= w.bytes && busiest > 0)
	if busiest > 0 {
		w.ends, w.bytes = w.ends*busiest/max(w.bytes, busiest), busiest
	}
	w.hops = 0
	return first, l.time(w, p, busiest > 0)
}
