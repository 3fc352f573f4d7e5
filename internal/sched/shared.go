package sched

// shared has each rank publish its data and read what it needs, in one step. A rank
// handles (n+1)S bytes in an allreduce, 2(n-1)S in a reduce-scatter, nS in an allgather,
// (2n-1)S in an all-to-all and S in a broadcast; the root of the others, about nS.
// The rooted calls count no hop, since their writers run ahead of their readers.
var shared = &Algorithm{Name: "shared", Medium: Region, Ordered: true, methods: methods{
	AllReduce: {
		build: (*builder).sharedAllReduce,
		shape: tileForAll(shape{rounds: 2, lockstep: true}),
		work: func(n, tile, _ int64) Work {
			w := Work{Hops: 1, Ops: n - 1, Bytes: (n + 1) * tile}.onEach(n)
			w.Bytes += (n - 2) * tile * 3 / 4 // empirical: lines that many have read are slow to overwrite
			return w
		},
	},
	Reduce: {
		build: (*builder).sharedStarReduce,
		shape: tileForAll(shape{rounds: 2}),
		work: func(n, tile, _ int64) Work {
			return Work{Ops: n - 1, Bytes: (n - 1) * tile, TotalOps: n, TotalBytes: 2 * (n - 1) * tile}
		},
	},
	ReduceScatter: {
		build: (*builder).sharedSplitReduce,
		shape: tileForEach(shape{rounds: 2, lockstep: true}),
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 1, Ops: 2 * (n - 1), Bytes: 2 * (n - 1) * tile}.onEach(n)
		},
	},
	AllGather: {
		build: (*builder).sharedAllGather,
		shape: tileForAll(shape{rounds: 2, lockstep: true}),
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 1, Ops: n - 1, Bytes: n * tile}.onEach(n)
		},
	},
	AllToAll: {
		build: (*builder).sharedAllToAll,
		shape: tileForEach(shape{rounds: 2, lockstep: true}),
		work: func(n, tile, _ int64) Work {
			return Work{Hops: 1, Ops: n - 1, Bytes: (2*n - 1) * tile}.onEach(n)
		},
	},
	Broadcast: {
		build: (*builder).sharedBroadcast,
		shape: tileForAll(shape{rounds: 2}),
		work: func(n, tile, _ int64) Work {
			return Work{Ops: 1, Bytes: tile}.onEach(n)
		},
	},
	Gather:  {build: (*builder).sharedGather, shape: tileForAll(shape{rounds: 2}), work: gatherScatterWork},
	Scatter: {build: (*builder).sharedScatter, shape: tileForEach(shape{rounds: 2}), work: gatherScatterWork},
}}

// tileForAll adds to s the memory for every rank to publish one tile.
func tileForAll(s shape) func(*Layout, int) shape {
	return func(l *Layout, bytes int) shape {
		return shape{rounds: s.rounds, lockstep: s.lockstep, staging: l.n, inline: l.fitsSlot(bytes)}
	}
}

// tileForEach adds to s the memory for every rank to publish a tile for each other.
func tileForEach(s shape) func(*Layout, int) shape {
	return func(l *Layout, bytes int) shape {
		return shape{rounds: s.rounds, lockstep: s.lockstep, staging: l.n * l.n, inline: l.fitsSlot(l.n * bytes)}
	}
}

func gatherScatterWork(n, tile, _ int64) Work {
	return Work{Ops: n - 1, Bytes: n * tile, TotalOps: n, TotalBytes: (2*n - 1) * tile}
}

// sharedAllReduce has every rank sum everything, after a single exchange.
func (b *builder) sharedAllReduce() {
	s := b.localTeam()
	b.publish(s, src)
	b.store(dst, part(0), b.awaitPublished(s, 0, src)...)
}

func (b *builder) sharedBroadcast() {
	s := b.localTeam()
	_, root := b.ShmGroup(b.root)
	box := b.outbox(root)
	if s.me == root {
		b.copy(box, part(0), dst)
		b.post()
		return
	}
	b.round++
	b.wait(root, 0)
	b.store(dst, part(0), box)
}

// fetch copies the given block of each other rank's outbox to its segment of Dst.
func (b *builder) fetch(s localTeam, block int) {
	b.round = 1
	for local := range s.others {
		b.wait(local, 0)
		b.store(dst.at(s.ranks[local]), part(0), b.outbox(local).at(block))
	}
}

func (b *builder) sharedAllGather() {
	s := b.localTeam()
	b.copy(b.outbox(s.me), part(0), src)
	b.post()
	b.storeOwn(dst.at(b.rank), src)
	b.fetch(s, 0)
}

func (b *builder) sharedGather() {
	s := b.localTeam()
	if b.rank != b.root {
		b.publish(s, src)
		return
	}
	b.storeOwn(dst.at(b.rank), src)
	b.fetch(s, 0)
}

// publishSegments puts each other rank's segment of Src in that rank's block of box.
func (b *builder) publishSegments(s localTeam, box Ref) {
	for local := range s.others {
		b.copy(box.at(local), part(0), src.at(s.ranks[local]))
	}
	b.post()
}

func (b *builder) sharedScatter() {
	s := b.localTeam()
	_, root := b.ShmGroup(b.root)
	box := b.outbox(root)
	if s.me == root {
		b.publishSegments(s, box)
		b.storeOwn(dst, src.at(b.rank))
		return
	}
	b.round++
	b.wait(root, 0)
	b.store(dst, part(0), box.at(s.me))
}

func (b *builder) sharedAllToAll() {
	s := b.localTeam()
	b.publishSegments(s, b.outbox(s.me))
	b.storeOwn(dst.at(b.rank), src.at(b.rank))
	b.fetch(s, s.me)
}
