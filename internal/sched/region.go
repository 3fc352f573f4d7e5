package sched

import "slices"

// What the algorithms in a shared region have in common: ranks write to it, raise
// a flag, and read what the others wrote.

// localTeam is this rank's shm group.
type localTeam struct {
	ranks []int // by local rank
	me    int
}

func (b *builder) localTeam() localTeam {
	ranks, me := b.ShmGroup(b.rank)
	return localTeam{ranks, me}
}

func (s localTeam) len() int { return len(s.ranks) }

// others lists the other local ranks, starting from the next.
func (s localTeam) others(yield func(local int) bool) {
	for i := 1; i < s.len() && yield((s.me+i)%s.len()); i++ {
	}
}

// byRank lists one operand for each local rank, in the job's rank order.
func (s localTeam) byRank(operand func(local int) Ref) []Ref {
	locals := make([]int, s.len())
	for i := range locals {
		locals[i] = i
	}
	slices.SortFunc(locals, func(x, y int) int { return s.ranks[x] - s.ranks[y] })
	operands := make([]Ref, len(locals))
	for i, local := range locals {
		operands[i] = operand(local)
	}
	return operands
}

// fitsSlot reports whether so many bytes can go beside a flag.
func (l *Layout) fitsSlot(bytes int) bool { return bytes <= l.Region.SlotBytes }

// outbox returns the first of the blocks that a local rank publishes.
func (b *builder) outbox(local int) Ref {
	if b.plan.Inline {
		return Ref{Space: Slot, Owner: int32(local)}
	}
	// A reader that is not in lockstep checks the tags of only the ranks that it
	// reads from. So each writes to its own share alone, whatever call it is in.
	return Ref{Space: Staging, Owner: int32(local)}
}

// publish puts a whole tile in this rank's outbox, and ends the round.
func (b *builder) publish(s localTeam, from Ref) {
	b.copy(b.outbox(s.me), part(0), from)
	b.post()
	b.round++
}

// awaitPublished waits for the others' posts of the round before, and lists their
// outboxes' given block, and own, in rank order.
func (b *builder) awaitPublished(s localTeam, block int, own Ref) []Ref {
	for local := range s.others {
		b.wait(local, b.round-1)
	}
	return s.byRank(func(local int) Ref {
		if local == s.me {
			return own
		}
		return b.outbox(local).at(block)
	})
}

// regionPieces gives each local rank a part of a reduction, or in a reduce-scatter
// the segment that it keeps.
func (b *builder) regionPieces() pieces {
	if b.plan.Collective == ReduceScatter {
		return segmentsOf(b.inRingOrder(b.rank))
	}
	return partsOf(src, dst, 0)
}

// finishPiece sums this rank's piece and brings all the pieces to the ranks
// that want them, by way of the block that result names for each local rank.
func (b *builder) finishPiece(s localTeam, operands []Ref, result func(local int) Ref) {
	switch collective := b.plan.Collective; {
	case collective == ReduceScatter:
		b.store(dst, part(0), operands...)
		return
	case collective == Reduce && b.rank != b.root:
		b.combine(result(s.me), none, part(s.me), operands...)
		b.post()
		return
	case collective == Reduce:
		b.store(dst, part(s.me), operands...)
	default:
		b.combine(result(s.me), dst, part(s.me), operands...)
		b.post()
	}
	b.round++
	for local := range s.others {
		b.wait(local, b.round-1)
		b.store(dst, part(local), result(local))
	}
}
