package sched

import "github.com/weftccl/weft/internal/base/tuning"

// sharedSplit takes 2 steps. In a reduction each rank sums one nth of the data, and
// handles 3(n-1)S/n bytes: it publishes, adds and fetches the others' pieces. In an
// allgather or an all-to-all, pairs swap halves, and a rank handles about 3nS/2.
var sharedSplit = &Algorithm{Name: "shared-split", Medium: Region, Ordered: true, methods: methods{
	AllReduce: {
		build: (*builder).sharedSplitReduce,
		shape: splitShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 2, Ops: 4 * (n - 1), Bytes: 3 * (n - 1) * tile / n}.onEach(n)
		},
	},
	Reduce: {
		build: (*builder).sharedSplitReduce,
		shape: splitShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 2, Ops: 4 * (n - 1), Bytes: 3 * (n - 1) * tile / n, TotalOps: 2 * n * n, TotalBytes: (2*n - 1) * tile}
		},
	},
	// A swap is priced at 3/2 of a tile for each peer, not 2: a write to lines just read counts half.
	AllGather: {
		off:   !tuning.Swap.On(),
		build: (*builder).sharedSwap,
		shape: swapShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 2, Ops: 2 * (n - 1), Bytes: 3 * (n - 1) * tile / 2}.onEach(n)
		},
	},
	AllToAll: {
		off:   !tuning.Swap.On(),
		build: (*builder).sharedSwap,
		shape: swapShape,
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 2, Ops: 2 * (n - 1), Bytes: (3*n - 1) * tile / 2}.onEach(n)
		},
	},
}}

func splitShape(l *Layout, _ int) shape {
	return shape{rounds: 3, parts: l.n, staging: l.n * l.n, lockstep: true}
}

func swapShape(l *Layout, _ int) shape {
	return shape{rounds: 3, parts: 2, staging: l.n * l.n, lockstep: true}
}

// sharedSplitReduce has each rank sum one piece of everybody's input. The sum
// overwrites one of its operands, whose cache lines the rank has just fetched.
func (b *builder) sharedSplitReduce() {
	s := b.localTeam()
	share := b.regionPieces()
	for local := range s.others {
		b.copy(b.outbox(s.me).at(local), share(local).over, share(local).in)
	}
	b.post()
	b.round++
	b.finishPiece(s, b.awaitPublished(s, s.me, share(s.me).in), func(local int) Ref {
		return b.outbox((local + 1) % s.len()).at(local)
	})
}

// sharedSwap is an all-to-all or an allgather. It sends the first half of each
// segment in a block that comes back with the second half of the peer's. That takes
// a hop more, but a rank only ever writes to cache lines that it has just read.
func (b *builder) sharedSwap() {
	s := b.localTeam()
	to := func(local int) Ref {
		if b.plan.Collective == AllGather {
			return src
		}
		return src.at(s.ranks[local])
	}
	for local := range s.others {
		b.copy(b.outbox(s.me).at(local), part(0), to(local))
	}
	b.post()
	if !b.inPlace {
		b.store(dst.at(b.rank), b.whole(), to(s.me))
	}
	b.round++
	for local := range s.others {
		block := b.outbox(local).at(s.me)
		b.wait(local, 0)
		b.store(dst.at(s.ranks[local]), part(0), block)
		b.copy(block, part(1), to(local))
	}
	b.post()
	b.round++
	for local := range s.others {
		b.wait(local, 1)
		b.store(dst.at(s.ranks[local]), part(1), b.outbox(s.me).at(local))
	}
}
