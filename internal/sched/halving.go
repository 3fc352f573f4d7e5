package sched

// halving is recursive halving. An allreduce (Rabenseifner's) takes 2 log n steps, and
// 2 more if n is no power of two; a rank sends 2(n-1)S/n bytes. A reduce-scatter takes
// log n steps, and a rank sends (n-1)S.
var halving = &Algorithm{Name: "halving", methods: methods{
	AllReduce:     halvingOnTeam.onAllRanks(),
	ReduceScatter: {build: (*builder).halvingReduceScatter, shape: bruckShape, work: bruckWork},
}}

var halvingOnTeam = teamAllReduce{
	build: (*builder).halvingAllReduce,
	shape: func(l *Layout, n int) shape {
		corners := powerOfTwoFloor(n)
		// The longest message is half a tile.
		return shape{rounds: cubeRounds(n, 2) + 1, parts: corners, partBytes: max(1, 2*messagePart/corners), depth: l.depth(3), scratch: corners}
	},
	work: func(n, tile, perHost int64) Work {
		corners := powerOfTwoFloor(n)
		hops := 2 * log2Ceil(corners)
		sent := 2 * (corners - 1) * tile / corners
		w := Work{Hops: hops, Ops: 2 * hops, Bytes: 19 * sent / 8, WireBytes: sent} // a ring's 9/4, and an empirical 1/8
		if perHost > 1 && corners < n {
			w.WireBytes *= 2 // hosts no longer line up with the halves
		}
		return withSpares(w.onEach(corners), n-corners, tile)
	},
}

// halvingAllReduce has partners split what they hold until each has one finished
// part, and then retrace their steps.
func (b *builder) halvingAllReduce(t team, in Ref, over span) {
	b.onCube(t, in, over, cubeRounds(powerOfTwoFloor(t.n), 2), func(c cube, sum, arriving Ref) {
		var halve func(bit int, held span)
		halve = func(bit int, held span) {
			if bit == c.corners {
				return
			}
			middle := held.lo + held.len()/2
			keep, give := parts(held.lo, middle), parts(middle, held.hi)
			if c.corner&bit != 0 {
				keep, give = give, keep
			}
			partner := t.rank(c.member(c.corner ^ bit))
			b.send(partner, sum, give)
			b.recv(partner, arriving, keep)
			b.round++
			b.combine(dst, none, keep, sum.of(c.held(c.corner, bit)), arriving.of(c.held(c.corner^bit, bit)))
			sum = dst

			halve(2*bit, keep)

			b.send(partner, dst, keep)
			b.recv(partner, dst, give)
			b.round++
		}
		halve(1, over)
	})
}

// halvingReduceScatter is doublingAllGather run backwards.
func (b *builder) halvingReduceScatter() {
	t := b.inRingOrder(b.rank)
	blocks := b.scratchFor(t.n, t.placesOn)
	arriving := b.scratchFor(t.n/2, t.placesOn)
	weights := make([]int, t.n)
	for i := range t.n {
		b.copy(blocks.at(i), part(0), src.at(t.peer(t.me+i)))
		weights[i] = 1
	}
	for hop := 1 << log2Ceil(t.n) / 2; hop > 0; hop /= 2 {
		count := min(hop, t.n-hop)
		b.send(t.peer(t.me+hop), blocks.at(hop), part(0).times(count))
		b.recv(t.peer(t.me-hop), arriving, part(0).times(count))
		b.round++
		for i := range count {
			to := blocks.at(i)
			if hop == 1 {
				to = dst
			}
			b.combine(to, none, part(0), blocks.at(i).of(weights[i]), arriving.at(i).of(weights[hop+i]))
			weights[i] += weights[hop+i]
		}
	}
}
