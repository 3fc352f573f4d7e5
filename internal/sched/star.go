package sched

// star passes everything through the root, or rank 0: the fewest messages, which is
// what counts when ranks outnumber cores. A rooted call takes 1 step, in which the
// root moves (n-1)S bytes. The others take 2: rank 0 moves 2(n-1)S in an allreduce,
// (n-1)(n+1)S in a reduce-scatter or an allgather, and 2(n-1)nS in an all-to-all.
var star = &Algorithm{Name: "star", Ordered: true, ConnectsAll: true, methods: methods{
	AllReduce: {
		build: (*builder).starAllReduce,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 3, scratch: l.n} },
		work: func(n, tile, _ int64) Work {
			w := starWork(n, 2, 9*tile/4) // a tile each way, and an empirical 1/4 for adding
			w.Bytes += w.Bytes / 4        // empirical: the root has n buffers in the cache
			w.BusiestBytes = w.Bytes
			return w
		},
	},
	Reduce: {
		build: (*builder).starReduce,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 2, scratch: l.n} },
		work:  starReceiveWork,
	},
	ReduceScatter: {
		build: (*builder).starReduceScatter,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 3, scratch: l.n * l.n} },
		work:  starRowWork,
	},
	AllGather: {
		build: (*builder).starAllGather,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 3, scratch: l.n + 1} },
		work:  starRowWork,
	},
	AllToAll: {
		build: (*builder).starAllToAll,
		shape: func(l *Layout, _ int) shape { return shape{rounds: 3, scratch: 2 * l.n * l.n} },
		work:  func(n, tile, _ int64) Work { return starWork(n, 2, 5*n*tile/2) }, // n tiles each way, and 1/2 to transpose
	},
	Broadcast: {build: (*builder).starBroadcast, shape: inRounds(2), work: starSendWork},
	Gather:    {build: (*builder).starGather, shape: inRounds(2), work: starReceiveWork},
	Scatter:   {build: (*builder).starScatter, shape: inRounds(2), work: starSendWork},
}}

// starWork counts passes through the root, in which each other rank sends or
// receives the given bytes in all.
func starWork(n, passes, bytes int64) Work {
	return Work{
		Hops: passes, Ops: passes * (n - 1), Bytes: n * bytes,
		TotalOps: 2 * passes * (n - 1), TotalBytes: 2 * (n - 1) * bytes,
		WireBytes:    (n - 1) * bytes / passes,
		BusiestBytes: n * bytes, Hub: true,
	}
}

// starRowWork is for n tiles one way and one the other; 3(n+2)/4 for those is empirical.
func starRowWork(n, tile, _ int64) Work { return starWork(n, 2, 3*(n+2)*tile/4) }

// Sending a message costs about five times as much as reading one that is waiting.
// An operation is priced as their mean, so a send is 5/3 of one and a receive 1/3.

func starSendWork(n, tile, _ int64) Work {
	w := starWork(n, 1, tile)
	w.Ops = 5 * w.Ops / 3
	return w
}

func starReceiveWork(n, tile, _ int64) Work {
	w := starWork(n, 1, tile)
	w.Ops = ceilDiv(w.Ops, 3)
	w.TotalOps = n - 1 + w.Ops
	return w
}

func (b *builder) starReduce() {
	if b.rank != b.root {
		b.send(b.root, src, part(0))
		b.round++
		return
	}
	operands := b.collect(src, part(0))
	b.round++
	b.combine(dst, none, part(0), operands...)
}

func (b *builder) starBroadcast() {
	if b.rank != b.root {
		b.recv(b.root, dst, part(0))
		return
	}
	for rank := range b.others {
		b.send(rank, dst, part(0))
	}
}

func (b *builder) starAllReduce() {
	b.starReduce()
	b.starBroadcast()
}

func (b *builder) starGather() {
	if b.rank != b.root {
		b.send(b.root, src, part(0))
		return
	}
	for rank := range b.others {
		b.recv(rank, dst.at(rank), part(0))
	}
	b.storeOwn(dst.at(b.rank), src)
}

func (b *builder) starScatter() {
	if b.rank != b.root {
		b.recv(b.root, dst, part(0))
		return
	}
	for rank := range b.others {
		b.send(rank, src.at(rank), part(0))
	}
	b.storeOwn(dst, src.at(b.rank))
}

// starGatherRows takes one round to bring every rank's Src, of width segments,
// to rank 0's scratch, where it returns the first of n rows.
func (b *builder) starGatherRows(width int) Ref {
	row := func(rank int) Ref {
		if width == 1 {
			return b.scratchFor(1, func(int) int { return rank })
		}
		return b.scratchFor(width, identity)
	}
	rows := row(b.rank)
	for i := range width {
		b.copy(rows.at(i), part(0), src.at(i))
	}
	if b.rank != 0 {
		b.send(0, rows, part(0).times(width))
	} else {
		for rank := range b.others {
			b.recv(rank, row(rank), part(0).times(width))
		}
	}
	b.round++
	return rows
}

// starSpreadRows gives each rank the n segments of Dst that row lays out in
// rank 0's scratch.
func (b *builder) starSpreadRows(row func(rank int) Ref) {
	var mine Ref
	if b.rank != 0 {
		mine = b.scratchFor(b.n, identity)
		b.recv(0, mine, part(0).times(b.n))
	} else {
		for rank := range b.others {
			b.send(rank, row(rank), part(0).times(b.n))
		}
		mine = row(0)
	}
	b.round++
	for i := range b.n {
		b.store(dst.at(i), part(0), mine.at(i))
	}
}

func (b *builder) starAllGather() {
	rows := b.starGatherRows(1)
	b.starSpreadRows(func(int) Ref { return rows })
}

func (b *builder) starAllToAll() {
	rows := b.starGatherRows(b.n)
	b.starSpreadRows(func(to int) Ref {
		column := b.scratch(b.n)
		for from := range b.n {
			b.copy(column.at(from), part(0), rows.at(from*b.n+to))
		}
		return column
	})
}

func (b *builder) starReduceScatter() {
	rows := b.starGatherRows(b.n)
	if b.rank != 0 {
		b.recv(0, dst, part(0))
		return
	}
	column := func(to int) []Ref {
		operands := make([]Ref, b.n)
		for from := range operands {
			operands[from] = rows.at(from*b.n + to)
		}
		return operands
	}
	for rank := range b.others {
		b.combine(rows.at(rank), none, part(0), column(rank)...)
		b.send(rank, rows.at(rank), part(0))
	}
	b.store(dst, part(0), column(0)...)
}
