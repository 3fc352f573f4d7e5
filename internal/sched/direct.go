package sched

// The direct algorithms send each piece straight to the rank that needs it.
// Their reductions run left to right in rank order, in one pass.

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
	b.deliver(dst, part(b.rank), operands...)
	for rank := range b.others {
		b.recv(rank, dst, part(rank))
	}
}

func (b *builder) directReduceScatter() {
	operands := b.directSum(segmentsOf(b.inRankOrder(b.rank)))
	b.deliver(dst, part(0), operands...)
}

func (b *builder) directAllGather() {
	for rank := range b.others {
		b.send(rank, src, part(0))
	}
	for rank := range b.others {
		b.recv(rank, dst.at(rank), part(0))
	}
	b.deliverOwn(dst.at(b.rank), src)
}

// deliverOwn copies the segment that a rank addresses to itself.
func (b *builder) deliverOwn(out, from Ref) {
	if !b.inPlace {
		b.deliver(out, part(0), from)
	}
}

// swapsAtOnce bounds the partners of one all-to-all round, and so the scratch
// of an in-place call and the senders that flood one receiver.
const swapsAtOnce = 8

// directAllToAll pairs the ranks off in turn, so that a segment's replacement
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
			b.deliverOwn(dst.at(b.rank), src.at(b.rank))
		}
		b.round++
		for i, partner := range partners {
			if b.inPlace {
				b.copy(dst.at(partner), part(0), landing.at(i))
			}
		}
	}
}

// alone serves a job of one rank.
func (b *builder) alone() {
	if b.plan.Collective != Broadcast {
		b.deliverOwn(dst, src)
	}
}
