package sched

// Work is what one tile asks of one medium, for the cost model to price.
//
// With messages, an operation is a send or a receive. A byte counts once at each
// end, and half as much again if it is then added. In a shared region, an operation
// is a flag read, and a byte counts each time that it is copied or added. A term
// that is called empirical follows measured times, not a count.
type Work struct {
	InRegion bool // otherwise it is messages

	Hops                 int64 // steps that each wait for the one before
	Ops, Bytes           int64 // along the critical path
	TotalOps, TotalBytes int64 // summed over the ranks
	WireBytes            int64 // that leave the busiest host

	// Links has the loads on the network: that of a host, of a slow host, and of each level.
	// Where a method leaves it out, it is estimated from WireBytes.
	Links []Load

	// PathBytes is what crosses hosts' links one after another, if that is more than any one carries.
	PathBytes int64

	// BusiestBytes is the share of the rank that sets the pace of a pipeline. Zero
	// means that the critical path does.
	BusiestBytes int64
	Hub          bool // that rank has all of the critical path to do

	Unpipelined bool // every tile pays for the hops, not the first alone
}

// workFunc counts a tile's work on n ranks, of which perHost share a network link.
type workFunc func(n, tile, perHost int64) Work

// onEach fills in the totals where each of n ranks does the same.
func (w Work) onEach(n int64) Work {
	w.TotalOps = n * w.Ops
	w.TotalBytes = n * w.Bytes
	return w
}

// Work lists the stages that a tile of the given size passes through.
func (l *Layout) Work(p Plan, tile int64) []Work {
	m := p.algorithm.method(p.Collective)
	var stages []Work
	if m.stages != nil {
		stages = m.stages(l, p, tile)
	} else {
		stages = []Work{m.work(int64(l.n), tile, int64(l.MostOnHost))}
		stages[0].InRegion = p.algorithm.Medium != Messages
	}
	if w := &stages[0]; l.Hosts > 1 && w.Links == nil {
		w.Links = l.blindLoads(w.WireBytes, w.Hops)
		l.usePorts(w, 1) // a pair of ranks may have only the ports near them
	}
	return stages
}
