package sched

import (
	"cmp"
	"slices"
)

// A pattern sums the units up their trees, spreads them down, or in an allreduce does both.

// pieceBytes is the least that is worth a message of its own along a chain.
const pieceBytes = 16 << 10

// pieces returns the units that follow each other down a chain, for a tile of the given bytes.
func (l *Layout) pieces(tile int) int {
	return max(1, min(tile/pieceBytes, l.groups()/2))
}

// cut returns the pieces into which p cuts each segment of a tile, where that depends on its size.
func (p pattern) cut(l *Layout, c Collective, tile int) int {
	// Whole segments are too few to share out evenly over racks that differ.
	const fewRanks, finer = 16, 4
	switch {
	case c.segmented() && l.n <= fewRanks && tile >= finer*leastTile && len(l.Topology.Levels) > 0 && !l.nested.even():
		return finer
	case p == chains && c.Rooted():
		return l.pieces(tile)
	default:
		return 1
	}
}

// planned returns what cut gave for a plan.
func (p pattern) planned(l *Layout, plan Plan) int {
	if c := plan.Collective; c.segmented() || p == chains && c.Rooted() {
		return plan.units / c.rowSegments(l.n)
	}
	return 1
}

func (p pattern) count(l *Layout, c Collective, tile int) networkShape {
	counted := l.census(p, c, p.cut(l, c, tile))
	s := networkShape{units: counted.units, rounds: counted.rounds, hops: counted.hops, farRounds: counted.farRounds}
	if c.sums() {
		s.landing = s.units
	}
	if p == chains && c.Rooted() {
		s.farRounds = nil // its units are staggered, so every link has work in every round
	} else if c == Reduce || c == ReduceScatter {
		s.farRounds = mirrored(s.farRounds, s.rounds)
	}
	return s
}

func (p pattern) price(l *Layout, plan Plan, tile int64) Work {
	c := l.census(p, plan.Collective, p.planned(l, plan))
	bytes := func(units int64) int64 { return tile * units / int64(c.units) }
	w := Work{Hops: int64(c.hops), Ops: c.messages, Bytes: bytes(c.moved), PathBytes: bytes(c.path), Links: slices.Clone(c.links)}
	if plan.Collective.sums() {
		w.Bytes += w.Bytes / 8 // as in a ring
	}
	for i := range w.Links {
		w.Links[i].Bytes = bytes(w.Links[i].Bytes)
	}
	w = w.onEach(int64(l.groups()))
	// Each unit crosses groups-1 edges, however unevenly the ends are shared out.
	w.TotalBytes = min(w.TotalBytes, 9*int64(l.groups()-1)*tile/2)
	if plan.Collective != AllReduce {
		w.TotalBytes = min(w.TotalBytes, 9*int64(l.groups()-1)*tile/4)
	}
	return w
}

func (p pattern) start(b *builder) ([]int, func(*staged, *channelData)) {
	collective := b.plan.Collective
	f := b.newForest(p, collective, b.root, p.planned(b.Layout, b.plan))
	var edges []edge
	return f.segments, func(s *staged, c *channelData) {
		if edges == nil {
			edges = f.edges(s.group)
		}
		first := b.round
		if collective.sums() {
			first += f.rounds
			s.sumUp(f, c, edges, first-1)
		}
		if !collective.sums() || collective == AllReduce {
			s.spread(f, c, edges, first)
		}
	}
}

// spread passes units along their edges, whose rounds count from first.
func (s *staged) spread(f *forest, c *channelData, edges []edge, first int) {
	for m := range f.messages(edges) {
		s.round = first + m[0].round
		units, over := c.work.at(m[0].unit, len(m))
		if peer := s.owner(m[0].peer, s.channel); m[0].inward {
			s.recv(peer, units, over)
		} else {
			s.send(peer, units, over)
		}
	}
}

// sumUp passes partial sums against their edges, whose rounds count back from last.
func (s *staged) sumUp(f *forest, c *channelData, edges []edge, last int) {
	input := s.input(c)
	landing := s.scratchRow(c.work)
	added := make([]int, s.plan.units) // the ranks of other groups that each unit holds
	holder := func(unit int) row {
		if added[unit] == 0 {
			return input
		}
		return c.work
	}
	alike := func(a, b edge) bool { return added[a.unit] == added[b.unit] && a.subRanks == b.subRanks }

	backwards := slices.Clone(edges)
	slices.SortStableFunc(backwards, func(a, b edge) int { return cmp.Or(b.round-a.round, b.way()-a.way()) })
	for m := range f.messages(backwards) {
		s.round = last - m[0].round
		peer := s.owner(m[0].peer, s.channel)
		alikeRuns := slices.Collect(runs(m, alike))
		if m[0].inward {
			from := input
			if slices.ContainsFunc(m, func(e edge) bool { return added[e.unit] > 0 }) {
				from = c.work
			}
			for _, run := range alikeRuns {
				if to, over := from.at(run[0].unit, len(run)); holder(run[0].unit) != from {
					s.copy(to, over, input.ref(run[0].unit))
				}
			}
			units, over := from.at(m[0].unit, len(m))
			s.send(peer, units, over)
			continue
		}
		units, over := landing.at(m[0].unit, len(m))
		s.recv(peer, units, over)
		s.round++
		for _, run := range alikeRuns {
			unit := run[0].unit
			to, over := c.work.at(unit, len(run))
			s.combine(to, none, over, holder(unit).ref(unit).of(s.local.len()+added[unit]), landing.ref(unit).of(run[0].subRanks))
			for _, e := range run {
				added[e.unit] += e.subRanks
			}
		}
	}
}
