package sched

// doubling is recursive doubling. An allreduce takes log n steps, in each of which a
// rank sends S bytes, and 2 more if n is no power of two. An allgather takes log n
// steps, and a rank sends (n-1)S in all.
var doubling = &Algorithm{Name: "doubling", methods: methods{
	AllReduce: doublingOnTeam.onAllRanks(),
	AllGather: {build: (*builder).doublingAllGather, shape: bruckShape, work: bruckWork},
}}

var doublingOnTeam = teamAllReduce{
	build: (*builder).doublingAllReduce,
	shape: func(_ *Layout, n int) shape { return shape{rounds: cubeRounds(n, 1) + 1, scratch: 1} },
	work:  doublingWork,
}

func doublingWork(n, tile, perHost int64) Work {
	corners := powerOfTwoFloor(n)
	hops := log2Ceil(corners)
	w := Work{
		Hops: hops, Ops: 2 * hops,
		Bytes:     5 * hops * tile / 2, // each hop sends, receives and adds the tile: 1 + 1 + 1/2
		WireBytes: max(1, hops-log2Ceil(perHost)) * perHost * tile,
	}
	return withSpares(w.onEach(corners), n-corners, tile)
}

func bruckShape(l *Layout, _ int) shape { return shape{rounds: log2Ceil(l.n) + 1, scratch: 2 * l.n} }

func bruckWork(n, tile, perHost int64) Work {
	hops := log2Ceil(n)
	return Work{
		Hops: hops, Ops: 2 * hops,
		Bytes:     5 * n * tile / 2, // about n tiles are sent, received and passed through scratch: 1 + 1 + 1/2
		WireBytes: perHost * (n - 1) * tile,
	}.onEach(n)
}

// doublingAllReduce swaps everything with log n partners. Both partners put the
// lower corner's operand first, so that they get the same bits.
func (b *builder) doublingAllReduce(t team, in Ref, over span) {
	b.onCube(t, in, over, cubeRounds(powerOfTwoFloor(t.n), 1), func(c cube, sum, arriving Ref) {
		for bit := 1; bit < c.corners; bit *= 2 {
			partner := c.corner ^ bit
			b.send(t.rank(c.member(partner)), sum, over)
			b.recv(t.rank(c.member(partner)), arriving, over)
			b.round++
			low, high := sum.of(c.held(c.corner, bit)), arriving.of(c.held(partner, bit))
			if partner < c.corner {
				low, high = high, low
			}
			b.combine(dst, none, over, low, high)
			sum = dst
		}
	})
}

// doublingAllGather takes log n hops for any n (Bruck's method). Block i of
// scratch holds the data of the member i places on.
func (b *builder) doublingAllGather() {
	t := b.inRingOrder(b.rank)
	blocks := b.scratchFor(t.n, t.placesOn)
	b.copy(blocks, part(0), src)
	for hop := 1; hop < t.n; hop *= 2 {
		count := min(hop, t.n-hop)
		b.send(t.peer(t.me-hop), blocks, part(0).times(count))
		b.recv(t.peer(t.me+hop), blocks.at(hop), part(0).times(count))
		b.round++
	}
	for i := range t.n {
		b.store(dst.at(t.peer(t.me+i)), part(0), blocks.at(i))
	}
}
