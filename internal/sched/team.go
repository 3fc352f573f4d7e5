package sched

// team is the ranks that run one algorithm together.
type team struct {
	n, me int
	rank  func(member int) int

	// before counts the ranks whose input is held by members below the given one.
	before func(member int) int
}

func identity(i int) int { return i }

// inRankOrder is the team of all ranks, as they are numbered.
func (l *Layout) inRankOrder(rank int) team {
	return team{n: l.n, me: rank, rank: identity, before: identity}
}

// inRingOrder is the team of all ranks, with those of a host side by side.
func (l *Layout) inRingOrder(rank int) team {
	return team{n: l.n, me: l.position[rank], rank: func(i int) int { return l.order[i] }, before: identity}
}

// onChannel is the team of one rank from each shm group, each holding its group's sum.
func (l *Layout) onChannel(rank, channel int) team {
	return team{
		n: l.groups(), me: l.groupOf[rank],
		rank:   func(i int) int { return l.owner(i, channel) },
		before: func(i int) int { return l.starts[i] },
	}
}

// wrap brings a member's number into range.
func (t team) wrap(member int) int { return (member%t.n + t.n) % t.n }

// peer returns the rank of a member, counting round the team.
func (t team) peer(member int) int { return t.rank(t.wrap(member)) }

// placesOn returns the rank of the member so many places after this one.
func (t team) placesOn(places int) int { return t.peer(t.me + places) }

// weight counts the ranks behind count members from first on, round the team.
func (t team) weight(first, count int) int {
	first = t.wrap(first)
	if over := first + count - t.n; over > 0 {
		return t.before(t.n) - t.before(first) + t.before(over)
	}
	return t.before(first+count) - t.before(first)
}

// teamAllReduce is an allreduce by messages that can run on any team: on all the
// ranks, or on each channel between hosts.
type teamAllReduce struct {
	build func(b *builder, t team, in Ref, over span)
	shape func(l *Layout, members int) shape
	work  workFunc

	// reusesScratch says that its work counts on a little scratch staying in cache.
	reusesScratch bool
}

// onAllRanks runs r once, on the ring of all the ranks.
func (r teamAllReduce) onAllRanks() method {
	return method{
		build: func(b *builder) { r.build(b, b.inRingOrder(b.rank), src, b.whole()) },
		shape: func(l *Layout, _ int) shape { return r.shape(l, l.n) },
		stages: func(l *Layout, _ Plan, tile int64) []Work {
			w := r.work(int64(l.n), tile, int64(l.MostOnHost))
			if l.Oversubscribed && r.reusesScratch {
				w.TotalBytes += w.TotalBytes / 16 // empirical: the other ranks of a core evict it
			}
			if l.Hierarchical() {
				// Empirical: only the adapters near the ranks at a host's edge carry its traffic.
				w.WireBytes += w.WireBytes / 8
			}
			return []Work{w}
		},
	}
}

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
	return func(member int) piece {
		return piece{src.at(t.rank(member)), dst, span{hi: 1, segment: t.rank(member)}}
	}
}
