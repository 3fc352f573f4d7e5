package sched

// sharedStar has one rank sum everything and publish the result: 2 steps, in which
// that rank handles (n+3)S bytes and each other 2S. At middle sizes it beats
// "shared-split" only while the cores share a cache, which the model cannot see.
var sharedStar = &Algorithm{Name: "shared-star", Medium: Region, Ordered: true, methods: methods{
	AllReduce: {
		build: (*builder).sharedStarReduce,
		shape: tileForAll(shape{rounds: 3, lockstep: true}),
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 2, Ops: n, Bytes: (n + 3) * tile, TotalOps: 4 * n, TotalBytes: 3 * n * tile}
		},
	},
}}

// sharedStarReduce has the root sum everything. In an allreduce it then publishes
// the result.
func (b *builder) sharedStarReduce() {
	s := b.localTeam()
	_, root := b.ShmGroup(b.root)
	toAll := b.plan.Collective != Reduce
	if s.me != root {
		b.publish(s, src)
		if toAll {
			b.round++
			b.wait(root, 1)
			b.store(dst, part(0), b.outbox(root))
		}
		return
	}
	b.round++
	operands := b.awaitPublished(s, 0, src)
	if !toAll {
		b.store(dst, part(0), operands...)
		return
	}
	b.combine(b.outbox(root), dst, part(0), operands...)
	b.post()
}
