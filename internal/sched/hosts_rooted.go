package sched

import "slices"

// fanIn is a gather between hosts, or backwards a scatter. The groups are counted round
// the ring from the root's. Each collects the segments of a run of those after it, and
// passes them on as one message.
type fanIn struct {
	direct bool // in one step, and not along a binomial tree in log h
}

func (f fanIn) hops(l *Layout) int {
	if f.direct {
		return 1
	}
	return log2Ceil(l.groups())
}

func (f fanIn) count(l *Layout, _ Collective, _ int) networkShape {
	return networkShape{units: l.n, rounds: f.hops(l), hops: f.hops(l)}
}

func (f fanIn) price(l *Layout, _ Plan, tile int64) Work {
	hops, others := int64(f.hops(l)), int64(l.groups()-1)
	remote := tile * others / (others + 1)
	w := Work{Hops: hops, Ops: hops, Bytes: remote, TotalOps: 2 * others, TotalBytes: 2 * remote, Links: l.blindLoads(remote, hops)}
	if f.direct {
		w.Ops = others
	} else {
		w.TotalBytes = max(w.TotalBytes, hops*tile) // a segment takes half of the hops
	}
	for level := range l.Topology.Levels {
		load := &w.Links[firstLevelLink+level]
		load.Bytes = remote
		if !f.direct {
			load.Bytes += remote / 2 // its runs do not end where the racks do
		}
	}
	return w
}

func (f fanIn) start(b *builder) ([]int, func(*staged, *channelData)) {
	groups, root := b.groups(), b.groupOf[b.root]
	segments := slices.Concat(b.order[b.starts[root]:], b.order[:b.starts[root]])
	before := func(i int) int { // the segments of the first i groups
		return b.starts[(root+i)%groups] - b.starts[root] + (root+i)/groups*b.n
	}
	return segments, func(s *staged, c *channelData) {
		first, me := b.round, (s.group-root+groups)%groups
		for child := 1; child < groups; child++ {
			run := child & -child
			parent, round := child-run, log2Ceil(run)
			if f.direct {
				run = 1
				parent, round = 0, 0
			}
			if me != child && me != parent {
				continue
			}
			if b.plan.Collective == Scatter {
				round = f.hops(b.Layout) - 1 - round
			}
			b.round = first + round
			peer := b.owner((root+child+parent-me)%groups, b.channel)
			units, over := c.work.at(before(child), before(min(child+run, groups))-before(child))
			if (me == child) == (b.plan.Collective == Gather) {
				b.send(peer, units, over)
			} else {
				b.recv(peer, units, over)
			}
		}
	}
}
