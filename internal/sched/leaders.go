package sched

import (
	"slices"

	"github.com/weftccl/weft/internal/base/tuning"
)

// leaders is for ranks that outnumber the cores of their one host. It is a star on
// each of k cores, joined by "doubling" among the stars' centres, so that most messages
// stay on one core. It takes log k + 2 steps, and a leader sends (n/k - 1 + log k)S bytes.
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
}}

func (b *builder) leadersAllReduce() {
	groups := b.CoreGroups
	own := slices.IndexFunc(groups, func(group []int) bool { return slices.Contains(group, b.rank) })
	leader, followers := groups[own][0], groups[own][1:]
	last := 1 + cubeRounds(len(groups), 1)
	if b.rank != leader {
		b.send(leader, src, part(0))
		b.round = last
		b.recv(leader, dst, part(0))
		return
	}
	operands := []Ref{src}
	for _, rank := range followers {
		operands = append(operands, b.scratch(1))
		b.recv(rank, operands[len(operands)-1], part(0))
	}
	b.round++
	b.combine(dst, none, part(0), operands...)
	b.doublingAllReduce(team{
		n: len(groups), me: own,
		rank:   func(i int) int { return groups[i][0] },
		before: func(i int) int { return len(slices.Concat(groups[:i]...)) },
	}, dst, part(0))
	b.round = last
	for _, rank := range followers {
		b.send(rank, dst, part(0))
	}
}
