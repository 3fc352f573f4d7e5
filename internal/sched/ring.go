package sched

// piece is one member's share of a reduction.
type piece struct {
	in, out Ref
	over    span
}

// pieces gives each member's share.
type pieces func(member int) piece

// partsOf shares out consecutive parts of one segment.
func partsOf(in, out Ref, first int) pieces {
	return func(member int) piece { return piece{in, out, part(first + member)} }
}

// segmentsOf gives each member the segment of Src that its rank will keep.
func segmentsOf(t team) pieces {
	return func(member int) piece { return piece{src.at(t.rank(member)), dst, part(0)} }
}

// ringBlocks partial sums take turns in scratch: one arriving, one leaving, and
// one whose send may not have been acknowledged.
const ringBlocks = 3

// ringReduceScatter takes n-1 rounds, and ends in the next with each member
// holding the sum of its own piece.
func (b *builder) ringReduceScatter(t team, share pieces) {
	first, mine := b.round, t.weight(t.me, 1)
	blocks := b.scratch(min(ringBlocks, t.n-1))
	leaving := share(t.wrap(t.me - 1))
	partial := leaving.in
	for s := range t.n - 1 {
		arriving, block := share(t.wrap(t.me-s-2)), blocks.at(s%ringBlocks)
		b.send(t.peer(t.me+1), partial, leaving.over)
		b.recv(t.peer(t.me-1), block, arriving.over)

		b.round = first + s + 1
		leaving, partial = arriving, block
		if s == t.n-2 {
			partial = arriving.out
		}
		b.combine(partial, none, arriving.over, block.of(t.weight(t.me-s-1, s+1)), arriving.in.of(mine))
	}
}

// ringPass takes n-1 rounds to show each member's finished piece to all.
func (b *builder) ringPass(t team, share pieces) {
	for s := range t.n - 1 {
		leaving, arriving := share(t.wrap(t.me-s)), share(t.wrap(t.me-s-1))
		b.send(t.peer(t.me+1), leaving.out, leaving.over)
		b.recv(t.peer(t.me-1), arriving.out, arriving.over)
		b.round++
	}
}

// ringAllReduce moves 2(n-1)/n of the data through each member in 2(n-1) hops.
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
	hops := t.wrap(t.me - b.place[b.root])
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
	hops := t.wrap(t.me - b.place[b.root] - 1)
	partial := src
	if hops > 0 {
		partial = b.scratch(1)
		b.round = hops - 1
		b.recv(t.peer(t.me-1), partial, part(0))
		b.round = hops
		if b.rank == b.root {
			b.deliver(dst, part(0), partial.of(hops), src)
			return
		}
		b.combine(partial, none, part(0), partial.of(hops), src)
	}
	b.send(t.peer(t.me+1), partial, part(0))
}
