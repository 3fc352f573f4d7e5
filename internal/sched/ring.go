package sched

// ring passes data between neighbours. An allreduce takes 2(n-1) steps, and a rank
// sends 2(n-1)S/n bytes. The others take n-1 steps: a rank sends (n-1)S in a
// reduce-scatter or an allgather, and S in a reduce or a broadcast, which are chains.
var ring = &Algorithm{Name: "ring", Steady: true, methods: methods{
	AllReduce: ringOnTeam.onAllRanks(),
	ReduceScatter: {
		build: func(b *builder) {
			t := b.inRingOrder(b.rank)
			b.ringReduceScatter(t, segmentsOf(t))
		},
		shape: func(l *Layout, _ int) shape { return shape{rounds: l.n + 1, scratch: ringBlocks} },
		work:  ringWork,
	},
	AllGather: {build: (*builder).ringAllGather, shape: func(l *Layout, _ int) shape { return shape{rounds: l.n} }, work: ringWork},
	Reduce:    {build: (*builder).chainReduce, shape: chainShape, work: chainWork},
	Broadcast: {build: (*builder).chainBroadcast, shape: chainShape, work: chainWork},
}}

var ringOnTeam = teamAllReduce{
	build: (*builder).ringAllReduce,
	shape: func(l *Layout, n int) shape {
		s := shape{rounds: 2*n - 1, parts: n, depth: l.depth(3), scratch: min(ringBlocks, n-1)}
		switch {
		case s.depth == 1 || l.Topology.RDMA:
		case l.hasLanes():
			s.partBytes = 2 * messagePart // each worker carries only a chunk
		default:
			s.partBytes = messagePart / 2 // several are on their way through one core's cache
		}
		return s
	},
	work: func(n, tile, _ int64) Work {
		sent := 2 * (n - 1) * tile / n
		// As much is received as sent, and half of that is added: 1 + 1 + 1/4.
		return Work{Hops: 2 * (n - 1), Ops: 4 * (n - 1), Bytes: 9 * sent / 4, WireBytes: sent}.onEach(n)
	},
	reusesScratch: true,
}

func ringWork(n, tile, _ int64) Work {
	return Work{Hops: n - 1, Ops: 2 * (n - 1), Bytes: 2 * (n - 1) * tile, WireBytes: (n - 1) * tile}.onEach(n)
}

func chainShape(l *Layout, _ int) shape {
	return shape{rounds: l.n + 1, depth: l.n + 1, frames: 3, scratch: 1}
}

func chainWork(n, tile, perHost int64) Work {
	w := Work{Hops: n - 1, Ops: 2 * (n - 1), Bytes: 2 * (n - 1) * tile, WireBytes: tile, BusiestBytes: 2 * tile, Hub: n == 2}
	w.PathBytes = (ceilDiv(n, perHost) - 1) * tile
	return w.onEach(1) // the critical path is all the work
}

// ringBlocks partial sums rotate through scratch: one arriving, one leaving, and
// one whose send may not have been acknowledged.
const ringBlocks = 3

// ringReduceScatter takes n-1 rounds, and ends in the next with each member
// holding the sum of its own piece.
func (b *builder) ringReduceScatter(t team, share pieces) {
	first := b.round
	mine := t.weight(t.me, 1)
	blocks := b.scratch(min(ringBlocks, t.n-1))
	leaving := share(t.wrap(t.me - 1))
	partial := leaving.in
	for s := range t.n - 1 {
		arriving := share(t.wrap(t.me - s - 2))
		block := blocks.at(s % ringBlocks)
		b.send(t.peer(t.me+1), partial, leaving.over)
		b.recv(t.peer(t.me-1), block, arriving.over)

		b.round = first + s + 1
		leaving = arriving
		partial = block
		if s == t.n-2 {
			partial = arriving.out
		}
		b.combine(partial, none, arriving.over, block.of(t.weight(t.me-s-1, s+1)), arriving.in.of(mine))
	}
}

// ringPass takes n-1 rounds to bring each member's finished piece to all.
func (b *builder) ringPass(t team, share pieces) {
	for s := range t.n - 1 {
		leaving, arriving := share(t.wrap(t.me-s)), share(t.wrap(t.me-s-1))
		b.send(t.peer(t.me+1), leaving.out, leaving.over)
		b.recv(t.peer(t.me-1), arriving.out, arriving.over)
		b.round++
	}
}

func (b *builder) ringAllReduce(t team, in Ref, over span) {
	share := partsOf(in, dst, over.lo)
	b.ringReduceScatter(t, share)
	b.ringPass(t, share)
}

func (b *builder) ringAllGather() {
	t := b.inRingOrder(b.rank)
	b.copy(dst.at(b.rank), part(0), src)
	b.ringPass(t, func(member int) piece { return piece{out: dst.at(t.rank(member)), over: part(0)} })
}

// chainBroadcast passes the data once round the ring, from the root.
func (b *builder) chainBroadcast() {
	t := b.inRingOrder(b.rank)
	hops := t.wrap(t.me - b.position[b.root])
	if hops > 0 {
		b.round = hops - 1
		b.recv(t.peer(t.me-1), dst, part(0))
	}
	if hops < t.n-1 {
		b.round = hops
		b.send(t.peer(t.me+1), dst, part(0))
	}
}

// chainReduce sums once round the ring, ending at the root.
func (b *builder) chainReduce() {
	t := b.inRingOrder(b.rank)
	hops := t.wrap(t.me - b.position[b.root] - 1)
	partial := src
	if hops > 0 {
		partial = b.scratch(1)
		b.round = hops - 1
		b.recv(t.peer(t.me-1), partial, part(0))
		b.round = hops
		if b.rank == b.root {
			b.store(dst, part(0), partial.of(hops), src)
			return
		}
		b.combine(partial, none, part(0), partial.of(hops), src)
	}
	b.send(t.peer(t.me+1), partial, part(0))
}
