package sched

// direct sends each piece straight to the rank that needs it. An allreduce takes 2
// steps, and a rank sends 2(n-1)S/n bytes; a reduce takes 2, and a rank sends S. The
// others send (n-1)S, in 1 step, or for an all-to-all in one for every 8 ranks.
var direct = &Algorithm{Name: "direct", Ordered: true, ConnectsAll: true, lastResort: true, methods: methods{
	AllReduce: {
		build: (*builder).directAllReduce,
		shape: directSplitShape,
		work: func(n, tile, perHost int64) Work {
			return Work{
				Hops: 2, Ops: 4 * (n - 1),
				Bytes:     5 * (n - 1) * tile / n, // each peer's piece goes and comes twice, and is added from scratch
				WireBytes: 2 * perHost * (n - perHost) * tile / n,
			}.onEach(n)
		},
	},
	Reduce: {
		build: (*builder).directReduce,
		shape: directSplitShape,
		work: func(n, tile, perHost int64) Work {
			return Work{
				Hops: 2, Ops: 3 * (n - 1), Bytes: 3 * tile, TotalOps: 2 * (n*n - 1), TotalBytes: 2 * n * tile,
				WireBytes: (perHost + 1) * (n - perHost) * tile / n, // into the root's host: pieces to add, and then sums
			}
		},
	},
	ReduceScatter: {
		build: (*builder).directReduceScatter,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 2, scratch: l.n} },
		work:  directWork,
	},
	AllGather: {build: (*builder).directAllGather, shape: inRounds(2), work: directWork},
	AllToAll: {
		build: (*builder).directAllToAll,
		shape: func(l *Layout, _ int) shape {
			return shape{rounds: ceilDiv(l.n, swapsAtOnce) + 1, scratch: min(l.n, swapsAtOnce)}
		},
		work: directWork,
	},
}}

func directSplitShape(l *Layout, _ int) shape { return shape{rounds: 3, parts: l.n, scratch: l.n} }

func directWork(n, tile, perHost int64) Work {
	return Work{
		Hops: 1, Ops: 2 * (n - 1),
		// The 1/4 is empirical: with a tile in flight to every peer, less of it stays in the cache.
		Bytes:     2*(n-1)*tile + (n-2)*tile/4,
		WireBytes: perHost * (n - perHost) * tile,
	}.onEach(n)
}

// others lists the other ranks, starting from the next, so that no rank is
// everybody's first.
func (b *builder) others(yield func(rank int) bool) {
	for i := 1; i < b.n && yield((b.rank+i)%b.n); i++ {
	}
}

// collect receives every other rank's operand into scratch, and returns all the
// operands in rank order.
func (b *builder) collect(own Ref, over span) []Ref {
	operands := make([]Ref, b.n)
	operands[b.rank] = own
	for rank := range b.others {
		operands[rank] = b.scratch(over.len())
		b.recv(rank, operands[rank], over)
	}
	return operands
}

// directSum takes one round, and returns the operands of this rank's piece.
func (b *builder) directSum(share pieces) []Ref {
	for rank := range b.others {
		b.send(rank, share(rank).in, share(rank).over)
	}
	operands := b.collect(share(b.rank).in, share(b.rank).over)
	b.round++
	return operands
}

func (b *builder) directAllReduce() {
	operands := b.directSum(partsOf(src, dst, 0))
	b.combine(dst, none, part(b.rank), operands...)
	for rank := range b.others {
		b.send(rank, dst, part(b.rank))
	}
	for rank := range b.others {
		b.recv(rank, dst, part(rank))
	}
}

func (b *builder) directReduce() {
	operands := b.directSum(partsOf(src, dst, 0))
	if b.rank != b.root {
		sum := operands[b.root]
		b.combine(sum, none, part(b.rank), operands...)
		b.send(b.root, sum, part(b.rank))
		return
	}
	b.store(dst, part(b.rank), operands...)
	for rank := range b.others {
		b.recv(rank, dst, part(rank))
	}
}

func (b *builder) directReduceScatter() {
	operands := b.directSum(segmentsOf(b.inRankOrder(b.rank)))
	b.store(dst, part(0), operands...)
}

func (b *builder) directAllGather() {
	for rank := range b.others {
		b.send(rank, src, part(0))
	}
	for rank := range b.others {
		b.recv(rank, dst.at(rank), part(0))
	}
	b.storeOwn(dst.at(b.rank), src)
}

// swapsAtOnce bounds the partners of one all-to-all round, and so the scratch
// of an in-place call and the senders that flood one receiver.
const swapsAtOnce = 8

// directAllToAll pairs the ranks off, so that a segment's replacement
// arrives in the round in which it leaves.
func (b *builder) directAllToAll() {
	var landing Ref
	if b.inPlace {
		landing = b.scratch(min(b.n, swapsAtOnce))
	}
	for first := 0; first < b.n; first += swapsAtOnce {
		var partners []int
		for k := first; k < min(first+swapsAtOnce, b.n); k++ {
			if partner := (k + b.n - b.rank) % b.n; partner != b.rank {
				partners = append(partners, partner)
				b.send(partner, src.at(partner), part(0))
			}
		}
		for i, partner := range partners {
			to := dst.at(partner)
			if b.inPlace {
				to = landing.at(i)
			}
			b.recv(partner, to, part(0))
		}
		if first == 0 {
			b.storeOwn(dst.at(b.rank), src.at(b.rank))
		}
		b.round++
		for i, partner := range partners {
			if b.inPlace {
				b.copy(dst.at(partner), part(0), landing.at(i))
			}
		}
	}
}
