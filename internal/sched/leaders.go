package sched

// leaders is for ranks that outnumber the cores of their one host.
var leaders = algorithm{
	collective: AllReduce, name: "leaders", build: (*builder).leadersAllReduce,
	shape: func(l *Layout, _ int) shape {
		k := l.leaders()
		return shape{parts: 1, rounds: cubeRounds(k, 1) + 3, depth: l.depth(2), want: messageChunk, scratch: ceilDiv(l.n, k)}
	},
	cost: func(l *Layout, tile int64, _ Plan) (int64, int64) {
		n, k := int64(l.n), int64(l.leaders())
		w, _ := doublingWork(k, tile, 1)
		led := ceilDiv(n, k) - 1
		w.hops, w.ends, w.bytes = w.hops+2, w.ends+2*led+2, w.bytes+4*led*tile
		w.allEnds, w.allBytes, w.wire = w.allEnds+4*(n-k), w.allBytes+4*(n-k)*tile, w.wire+n*tile
		return l.timed(w, 0, l.messagePrice())
	},
}

// leaders returns the number of groups: one for each core, of at least two ranks.
func (l *Layout) leaders() int { return max(1, min(l.job.Cores, l.n/2)) }

// leadersAllReduce is a star for each core, joined by an exchange among the stars'
// centres. Ranks are dealt to cores in turn, so most messages stay on one core,
// and no core has more to do than another.
func (b *builder) leadersAllReduce() {
	k := b.leaders()
	rounds := cubeRounds(k, 1)
	if leader := b.rank % k; leader != b.rank {
		b.send(leader, src, part(0))
		b.round = 1 + rounds
		b.recv(leader, dst, part(0))
		return
	}
	operands := []Ref{src}
	for rank := b.rank + k; rank < b.n; rank += k {
		operands = append(operands, b.scratch(1))
		b.recv(rank, operands[len(operands)-1], part(0))
	}
	b.round++
	b.combine(dst, none, part(0), operands...)
	b.doublingAllReduce(team{
		n: k, me: b.rank, rank: identity,
		before: func(leader int) int { return leader*(b.n/k) + min(leader, b.n%k) },
	}, dst, part(0))
	b.round = 1 + rounds
	for rank := b.rank + k; rank < b.n; rank += k {
		b.send(rank, dst, part(0))
	}
}
