package sched

// Mapped is an allreduce on buffers that every rank has mapped: 1 step, in which a
// rank reads S bytes and writes S. It has no price: it runs whenever the buffers allow.
var Mapped = &Algorithm{Name: "mapped", Medium: Region, Ordered: true, methods: methods{
	AllReduce: {
		build: (*builder).mappedAllReduce,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 1, parts: l.n, scratch: 1} },
	},
}}

// mappedAllReduce has each rank sum its part of all the inputs into all the
// outputs. The executor puts a barrier on either side of the whole call. One loop
// that writes every output would help only with few ranks, so only two get it.
func (b *builder) mappedAllReduce() {
	s := b.localTeam()
	operands := s.byRank(func(local int) Ref { return Ref{Space: PeerSrc, Owner: int32(local)} })
	output := func(local int) Ref { return Ref{Space: PeerDst, Owner: int32(local)} }
	if s.len() == 2 {
		b.combine(output(1-s.me), output(s.me), part(s.me), operands...)
		return
	}
	sum := b.scratch(1)
	b.combine(sum, output(s.me), part(s.me), operands...)
	for local := range s.others {
		b.store(output(local), part(s.me), sum)
	}
}
