package sched

// maxLanes bounds the ranks of a host that talk to the network in one call.
const maxLanes = 8

// between is an allreduce among the owners of one lane.
type between func(b *builder, t team, in Ref, over span)

// acrossHosts composes an allreduce from three stages. The data is cut into
// lanes, and each lane has an owner on every island, who sums the island's
// input on the board, runs network with the lane's other owners, and shows the
// result on the board. So each byte crosses the network once for each host,
// and every owner's adapters carry some of it.
func (b *builder) acrossHosts(network between) {
	s, lanes := b.seating(), b.plan.lanes
	width := b.plan.Parts / lanes
	lane := func(i int) span { return span{i * width, (i + 1) * width} }
	block := func(i int) Ref { return Ref{Space: Staging, Index: int32(i * width)} }

	sum, summed := dst, b.plan.summed
	switch {
	case s.len() == 1:
		sum = src
	case b.plan.Inline:
		block = b.outbox
		b.gatherAtFirstSeat(s)
	default:
		b.sumLanes(s, lane, block)
	}

	showing := b.plan.rounds - 2
	for i := s.me; i < lanes; i += s.len() {
		b.round = summed
		network(b, b.onLane(b.rank, i), sum, lane(i))
		if s.len() > 1 {
			b.round = showing
			b.copy(block(i), lane(i), dst)
		}
	}
	if s.len() > 1 && s.me < lanes {
		b.post()
	}
	b.round = showing + 1
	for i := range lanes {
		if owner := i % s.len(); owner != s.me {
			b.wait(owner, showing)
			b.deliver(dst, lane(i), block(i))
		}
	}
}

// gatherAtFirstSeat sums a small input, as a single lane, in one hop.
func (b *builder) gatherAtFirstSeat(s seating) {
	if s.me != 0 {
		b.show(s, src)
		return
	}
	b.round++
	b.combine(dst, none, part(0), b.shown(s, 0, src)...)
}

// sumLanes passes each lane's block round the seats, ending at its owner's Dst.
func (b *builder) sumLanes(s seating, lane func(int) span, block func(int) Ref) {
	n := s.len()
	for added := range n {
		owner := (s.me + n - 1 - added) % n
		if owner >= b.plan.lanes {
			continue
		}
		b.round = added
		if added > 0 {
			b.wait((s.me+n-1)%n, added-1)
		}
		for i := owner; i < b.plan.lanes; i += n {
			switch {
			case added == 0:
				b.copy(block(i), lane(i), src)
			case owner == s.me:
				b.combine(dst, none, lane(i), block(i).of(added), src)
			default:
				b.combine(block(i), none, lane(i), block(i).of(added), src)
			}
		}
		if owner != s.me {
			b.post()
		}
	}
}
