package sched

// sharedRing touches the least memory, in the most steps. An allreduce or a reduce
// takes n, in which a rank adds S bytes and fetches at most (n-1)S/n. A reduce-scatter
// takes n-1, and a rank adds nS.
var sharedRing = &Algorithm{Name: "shared-ring", Medium: Region, methods: methods{
	AllReduce: {
		build: (*builder).sharedRingReduce,
		shape: sharedRingShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: n, Ops: 4*(n-1) + ringStalls(n), Bytes: (2*n - 1) * tile / n}.onEach(n)
		},
	},
	Reduce: {
		build: (*builder).sharedRingReduce,
		shape: sharedRingShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: n, Ops: 4 * (n - 1), Bytes: (2*n - 1) * tile / n, TotalOps: 2 * n * n, TotalBytes: (n + 1) * tile}
		},
	},
	ReduceScatter: {
		build: (*builder).sharedRingReduce,
		shape: func(l *Layout, _ int) shape { return shape{rounds: l.n, staging: l.n, lockstep: true} },
		work: func(n, tile, _ int64) Work {
			w := Work{Hops: n - 1, Ops: 2 * (n - 1), Bytes: n * tile}.onEach(n)
			w.Ops += ringStalls(n)
			return w
		},
	},
}}

// ringStalls is empirical: a hop waits for the slowest of its cache lines, with nothing else to fetch.
func ringStalls(n int64) (ops int64) { return 12 * (n - 2) }

func sharedRingShape(l *Layout, _ int) shape {
	return shape{rounds: l.n + 1, parts: l.n, staging: l.n, lockstep: true}
}

// sharedRingReduce keeps each piece's partial sum in one block, to which the
// ranks add one after another.
func (b *builder) sharedRingReduce() {
	s := b.localTeam()
	share := b.regionPieces()
	n := s.len()
	block := func(local int) Ref { return Ref{Space: Staging, Index: int32(local)} }
	for added := range n {
		owner := (s.me + n - 1 - added) % n
		operands := []Ref{share(owner).in}
		if added > 0 {
			b.wait((s.me+n-1)%n, b.round-1)
			operands = []Ref{block(owner).of(added), share(owner).in}
		}
		if owner == s.me {
			b.finishPiece(s, operands, block)
			return
		}
		b.combine(block(owner), none, share(owner).over, operands...)
		b.post()
		b.round++
	}
}
