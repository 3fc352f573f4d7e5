package sched

// sharedSwap is an all-to-all or an allgather. It sends the first half of each
// segment in a block that comes back with the second half of the peer's. That takes
// a hop more, but a rank only ever writes to cache lines that it has just read.
func (b *builder) sharedSwap() {
	s := b.seating()
	to := func(seat int) Ref {
		if b.plan.Collective == AllGather {
			return src
		}
		return src.at(s.ranks[seat])
	}
	for seat := range s.others {
		b.copy(b.outbox(s.me).at(seat), part(0), to(seat))
	}
	b.post()
	if !b.inPlace {
		b.deliver(dst.at(b.rank), b.whole(), to(s.me))
	}
	b.round++
	for seat := range s.others {
		block := b.outbox(seat).at(s.me)
		b.wait(seat, 0)
		b.deliver(dst.at(s.ranks[seat]), part(0), block)
		b.copy(block, part(1), to(seat))
	}
	b.post()
	b.round++
	for seat := range s.others {
		b.wait(seat, 1)
		b.deliver(dst.at(s.ranks[seat]), part(1), b.outbox(s.me).at(seat))
	}
}
