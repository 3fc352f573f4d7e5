package sched

import "slices"

// hostChain reduces in rank order where each host's ranks are consecutive. The sum passes
// from the first host to the last, each adding its ranks, and then on from the first to
// those that want it: up to 2(h-1) steps, in which a host sends its buffer at most twice.
var hostChain = acrossHosts(
	Algorithm{Name: "host-chain", Ordered: true, RoundsEachHost: true, needs: func(l *Layout) bool { return l.inBlocks != nil }},
	map[Collective]network{AllReduce: inOrder{}, ReduceScatter: inOrder{}, Reduce: inOrder{}},
)

// findBlocks lists the groups in rank order, if each is a run of ranks.
func (l *Layout) findBlocks() {
	for _, group := range l.groupOf {
		if len(l.inBlocks) == 0 || l.inBlocks[len(l.inBlocks)-1] != group {
			l.inBlocks = append(l.inBlocks, group)
		}
	}
	if len(l.inBlocks) > l.groups() {
		l.inBlocks = nil
	}
}

type inOrder struct{}

func (inOrder) count(l *Layout, c Collective, tile int) networkShape {
	hops := 2 * (l.groups() - 1)
	s := networkShape{units: l.pieces(tile), hops: hops, ordered: true}
	if c.segmented() {
		s.units = l.n
	}
	s.rounds = hops + min(s.units, l.groups()) - 1
	s.landing = s.units
	return s
}

func (inOrder) price(l *Layout, p Plan, tile int64) Work {
	hops, pieces := 2*int64(l.groups()-1), int64(min(p.units, l.groups()))
	sent := min(2, hops/2) * tile
	w := Work{Hops: hops, Ops: 4 * pieces, Bytes: 9 * sent / 4, PathBytes: tile * (hops + pieces - 1) / pieces}
	w.Links = l.blindLoads(sent, hops)
	for level := range l.Topology.Levels {
		w.Links[firstLevelLink+level].Bytes = sent
	}
	return w.onEach(int64(l.groups()))
}

func (inOrder) start(b *builder) (segments []int, build func(*staged, *channelData)) {
	chain, collective := b.inBlocks, b.plan.Collective
	last := len(chain) - 1
	place := make([]int, len(chain)) // by group
	for i, group := range chain {
		place[group] = i
	}

	// A piece is the units that travel together. It ends at a place of the chain.
	type piece struct{ first, count, end int }
	var pieces []piece
	for i := range b.plan.units {
		switch end := place[b.groupOf[i%b.n]]; {
		case collective == AllReduce:
			pieces = append(pieces, piece{i, 1, last - 1})
		case collective == Reduce:
			pieces = append(pieces, piece{i, 1, place[b.groupOf[b.root]]})
		case end == len(pieces):
			pieces = append(pieces, piece{i, len(b.group(chain[end])), end})
		}
		if collective.segmented() {
			segments = append(segments, i)
		}
	}

	return segments, func(s *staged, c *channelData) {
		first, me := b.round, place[s.group]
		landing := s.scratchRow(c.work)
		peer := func(place int) int { return b.owner(chain[(place+len(chain))%len(chain)], b.channel) }
		for i, p := range pieces {
			units, over := c.work.at(p.first, p.count)
			var partial []Ref
			if me > 0 {
				b.round = first + i + me - 1
				b.recv(peer(me-1), landing.ref(p.first), over)
				partial = []Ref{landing.ref(p.first).of(slices.Min(s.local.ranks))}
			}
			b.round = first + i + me
			s.addUp(c, p.first, p.count, partial...)
			if me < last || p.end < last {
				b.send(peer(me+1), units, over)
			}
			if me <= p.end && p.end < last {
				b.round += last
				b.recv(peer(me-1), units, over)
				b.round++
				if me < p.end {
					b.send(peer(me+1), units, over)
				}
			}
		}
	}
}
