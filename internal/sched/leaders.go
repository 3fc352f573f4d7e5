package sched

import (
	"slices"

	"github.com/weftccl/weft/internal/base/tuning"
)

// leaders is for ranks that outnumber the cores of their one host. It is a star on each
// of k cores, so that most messages stay on one core. An allreduce joins the stars' centres by
// "doubling", in log k + 2 steps, and a reduce or a broadcast by a binomial tree, in log k + 1.
// A leader moves (n/k - 1 + log k)S bytes.
var leaders = &Algorithm{Name: "leaders", ConnectsAll: true, methods: methods{
	AllReduce: {
		off:   !tuning.Leaders.On(),
		build: (*builder).leadersAllReduce,
		shape: func(l *Layout, _ int) shape {
			return shape{rounds: cubeRounds(len(l.CoreGroups), 1) + 3, scratch: len(l.CoreGroups[0])}
		},
		stages: func(l *Layout, _ Plan, tile int64) []Work {
			n, k := int64(l.n), int64(len(l.CoreGroups))
			followers := int64(len(l.CoreGroups[0]) - 1)
			w := doublingWork(k, tile, 1)
			w.Hops += 2
			w.Ops += 2*followers + 2
			w.Bytes += 4 * followers * tile // a tile each way, with both ends on one core
			w.TotalOps += 4 * (n - k)
			w.TotalBytes += 4 * (n - k) * tile
			w.WireBytes += n * tile
			return []Work{w}
		},
	},
	Reduce: {
		off:   !tuning.Leaders.On(),
		build: (*builder).leadersReduce,
		shape: func(l *Layout, _ int) shape {
			return shape{rounds: log2Ceil(len(l.CoreGroups)) + 2, scratch: len(l.CoreGroups[0]) + 1}
		},
		stages: rootedLeadersWork,
	},
	Broadcast: {
		off:    !tuning.Leaders.On(),
		build:  (*builder).leadersBroadcast,
		shape:  func(l *Layout, _ int) shape { return shape{rounds: log2Ceil(len(l.CoreGroups)) + 2} },
		stages: rootedLeadersWork,
	},
}}

func rootedLeadersWork(l *Layout, _ Plan, tile int64) []Work {
	k, followers := int64(len(l.CoreGroups)), int64(len(l.CoreGroups[0])-1)
	hops := log2Ceil(k)
	ops := hops + followers // a leader's
	if !l.Oversubscribed {
		ops += hops + 1 // the other end of each hop, which the totals cover where ranks share cores
	}
	// The fullest core sets the pace, and a single one leaves another idle.
	total := max(k, 2) * (hops + 2*followers)
	w := Work{Hops: hops + 1, Ops: ops, Bytes: ops * tile, TotalOps: total, TotalBytes: total * tile, WireBytes: int64(l.n) * tile}
	w.TotalBytes += w.TotalBytes * max(0, followers-3) / 32 // empirical: more copies than that leave the core's cache
	return []Work{w}
}

// core is a rank's place among the ranks of its core. The root leads its own.
type core struct {
	leaders   team
	root      int // among the leaders
	leader    int
	followers []int
}

func (b *builder) core() core {
	groups := b.CoreGroups
	groupOf := func(rank int) int {
		return slices.IndexFunc(groups, func(group []int) bool { return slices.Contains(group, rank) })
	}
	own, root := groupOf(b.rank), groupOf(b.root)
	leader := func(group int) int {
		if group == root {
			return b.root
		}
		return groups[group][0]
	}
	return core{
		leaders:   team{n: len(groups), me: own, rank: leader, before: func(i int) int { return len(slices.Concat(groups[:i]...)) }},
		root:      root,
		leader:    leader(own),
		followers: slices.DeleteFunc(slices.Clone(groups[own]), func(rank int) bool { return rank == leader(own) }),
	}
}

// sumOnCore takes one round to bring a core's inputs to its leader, which adds them into sum.
func (b *builder) sumOnCore(c core, sum Ref) {
	if b.rank != c.leader {
		b.send(c.leader, src, part(0))
		return
	}
	operands := []Ref{src}
	for _, rank := range c.followers {
		operands = append(operands, b.scratch(1))
		b.recv(rank, operands[len(operands)-1], part(0))
	}
	b.round++
	b.combine(sum, none, part(0), operands...)
}

// spreadOnCore passes a leader's Dst to its followers.
func (b *builder) spreadOnCore(c core, round int) {
	b.round = round
	if b.rank != c.leader {
		b.recv(c.leader, dst, part(0))
		return
	}
	for _, rank := range c.followers {
		b.send(rank, dst, part(0))
	}
}

func (b *builder) leadersAllReduce() {
	c := b.core()
	b.sumOnCore(c, dst)
	if b.rank == c.leader {
		b.doublingAllReduce(c.leaders, dst, part(0))
	}
	b.spreadOnCore(c, 1+cubeRounds(c.leaders.n, 1))
}

func (b *builder) leadersReduce() {
	c, sum := b.core(), b.partialSum()
	b.sumOnCore(c, sum)
	if b.rank == c.leader {
		b.binomialReduce(c.leaders, c.root, sum, sum)
	}
}

func (b *builder) leadersBroadcast() {
	c := b.core()
	if b.rank == c.leader {
		b.binomialBroadcast(c.leaders, c.root)
	}
	b.spreadOnCore(c, log2Ceil(c.leaders.n))
}
