package sched

import "slices"

// The shared algorithms run on a board: ranks write to shared memory, raise a
// flag, and read what the others wrote. They send no messages.

// seating is this rank's island.
type seating struct {
	ranks []int // by seat
	me    int
}

func (b *builder) seating() seating {
	ranks, me := b.ShmGroup(b.rank)
	return seating{ranks, me}
}

func (s seating) len() int { return len(s.ranks) }

// others lists the other seats, starting from the next.
func (s seating) others(yield func(seat int) bool) {
	for i := 1; i < s.len() && yield((s.me+i)%s.len()); i++ {
	}
}

// byRank lists one operand for each seat, in rank order.
func (s seating) byRank(operand func(seat int) Ref) []Ref {
	seats := make([]int, s.len())
	for i := range seats {
		seats[i] = i
	}
	slices.SortFunc(seats, func(x, y int) int { return s.ranks[x] - s.ranks[y] })
	operands := make([]Ref, len(seats))
	for i, seat := range seats {
		operands[i] = operand(seat)
	}
	return operands
}

// outbox returns the first of the blocks that the rank at seat shows to others.
func (b *builder) outbox(seat int) Ref {
	if b.plan.Inline {
		return Ref{Space: Slot, Owner: int32(seat)}
	}
	// A reader that is not in lockstep checks the tags of only the seats that it
	// reads from. So each writes to its own share alone, whatever call it is in.
	return Ref{Space: Staging, Owner: int32(seat)}
}

// show puts a whole tile in this rank's outbox, and ends the round.
func (b *builder) show(s seating, from Ref) {
	b.copy(b.outbox(s.me), part(0), from)
	b.post()
	b.round++
}

// shown waits for the other seats' posts of the round before, and lists their
// outboxes' given block, and own, in rank order.
func (b *builder) shown(s seating, block int, own Ref) []Ref {
	for seat := range s.others {
		b.wait(seat, b.round-1)
	}
	return s.byRank(func(seat int) Ref {
		if seat == s.me {
			return own
		}
		return b.outbox(seat).at(block)
	})
}

// sharedAllReduce has every rank sum everything, after a single exchange.
func (b *builder) sharedAllReduce() {
	s := b.seating()
	b.show(s, src)
	b.deliver(dst, part(0), b.shown(s, 0, src)...)
}

// sharedStarReduce has the root sum everything. In an allreduce it then shows
// the result to the others.
func (b *builder) sharedStarReduce() {
	s, root := b.seating(), b.place[b.root]
	toAll := b.plan.Collective != Reduce
	if s.me != root {
		b.show(s, src)
		if toAll {
			b.round++
			b.wait(root, 1)
			b.deliver(dst, part(0), b.outbox(root))
		}
		return
	}
	b.round++
	operands := b.shown(s, 0, src)
	if !toAll {
		b.deliver(dst, part(0), operands...)
		return
	}
	b.combine(b.outbox(root), dst, part(0), operands...)
	b.post()
}

// boardShare gives each seat a part of a reduction, or in a reduce-scatter the
// segment that its rank keeps.
func (b *builder) boardShare() pieces {
	if b.plan.Collective == ReduceScatter {
		return segmentsOf(b.inRingOrder(b.rank))
	}
	return partsOf(src, dst, 0)
}

// sharedSplitReduce has each rank sum one piece of everybody's input. The sum
// overwrites one of its operands, whose cache lines the rank has just fetched.
func (b *builder) sharedSplitReduce() {
	s, share := b.seating(), b.boardShare()
	for seat := range s.others {
		b.copy(b.outbox(s.me).at(seat), share(seat).over, share(seat).in)
	}
	b.post()
	b.round++
	b.finishPiece(s, b.shown(s, s.me, share(s.me).in), func(seat int) Ref {
		return b.outbox((seat + 1) % s.len()).at(seat)
	})
}

// sharedRingReduce keeps each piece's partial sum in one block, to which the
// ranks add in turn. It touches the least memory, in the most hops.
func (b *builder) sharedRingReduce() {
	s, share := b.seating(), b.boardShare()
	n := s.len()
	block := func(seat int) Ref { return Ref{Space: Staging, Index: int32(seat)} }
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

// finishPiece sums this rank's piece and brings all the pieces to the ranks
// that want them, by way of the block that result names for each seat.
func (b *builder) finishPiece(s seating, operands []Ref, result func(seat int) Ref) {
	switch collective := b.plan.Collective; {
	case collective == ReduceScatter:
		b.deliver(dst, part(0), operands...)
		return
	case collective == Reduce && b.rank != b.root:
		b.combine(result(s.me), none, part(s.me), operands...)
		b.post()
		return
	case collective == Reduce:
		b.deliver(dst, part(s.me), operands...)
	default:
		b.combine(result(s.me), dst, part(s.me), operands...)
		b.post()
	}
	b.round++
	for seat := range s.others {
		b.wait(seat, b.round-1)
		b.deliver(dst, part(seat), result(seat))
	}
}

// mappedAllReduce works on buffers that every rank has mapped: each sums its
// part of all the inputs into all the outputs. The executor puts a barrier on
// either side of the whole call.
func (b *builder) mappedAllReduce() {
	s := b.seating()
	operands := s.byRank(func(seat int) Ref { return Ref{Space: PeerSrc, Owner: int32(seat)} })
	output := func(seat int) Ref { return Ref{Space: PeerDst, Owner: int32(seat)} }
	if s.len() == 2 {
		b.combine(output(1-s.me), output(s.me), part(s.me), operands...)
		return
	}
	sum := b.scratch(1)
	b.combine(sum, output(s.me), part(s.me), operands...)
	for seat := range s.others {
		b.deliver(output(seat), part(s.me), sum)
	}
}

func (b *builder) sharedBroadcast() {
	s, root := b.seating(), b.place[b.root]
	box := b.outbox(root)
	if s.me == root {
		b.copy(box, part(0), dst)
		b.post()
		return
	}
	b.round++
	b.wait(root, 0)
	b.deliver(dst, part(0), box)
}

// fetch copies the given block of each other seat's outbox to its segment of Dst.
func (b *builder) fetch(s seating, block int) {
	b.round = 1
	for seat := range s.others {
		b.wait(seat, 0)
		b.deliver(dst.at(s.ranks[seat]), part(0), b.outbox(seat).at(block))
	}
}

func (b *builder) sharedAllGather() {
	s := b.seating()
	b.copy(b.outbox(s.me), part(0), src)
	b.post()
	b.deliverOwn(dst.at(b.rank), src)
	b.fetch(s, 0)
}

func (b *builder) sharedGather() {
	s := b.seating()
	if b.rank != b.root {
		b.show(s, src)
		return
	}
	b.deliverOwn(dst.at(b.rank), src)
	b.fetch(s, 0)
}

// deal puts each other rank's segment of Src in that seat's block of box.
func (b *builder) deal(s seating, box Ref) {
	for seat := range s.others {
		b.copy(box.at(seat), part(0), src.at(s.ranks[seat]))
	}
	b.post()
}

func (b *builder) sharedScatter() {
	s, root := b.seating(), b.place[b.root]
	box := b.outbox(root)
	if s.me == root {
		b.deal(s, box)
		b.deliverOwn(dst, src.at(b.rank))
		return
	}
	b.round++
	b.wait(root, 0)
	b.deliver(dst, part(0), box.at(s.me))
}

func (b *builder) sharedAllToAll() {
	s := b.seating()
	b.deal(s, b.outbox(s.me))
	b.deliverOwn(dst.at(b.rank), src.at(b.rank))
	b.fetch(s, s.me)
}
