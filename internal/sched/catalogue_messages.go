package sched

// byMessages describes an algorithm on n ranks, of which crossing share a host.
func byMessages(c Collective, name string, build func(*builder), form func(l *Layout) shape, cost func(n, tile, crossing int64) (work, int64)) algorithm {
	return algorithm{
		collective: c, name: name, build: build,
		ordered: name == "star" || name == "direct", streams: c.Rooted(), lastResort: name == "direct",
		shape: func(l *Layout, _ int) shape {
			s := form(l)
			s.parts, s.want = max(s.parts, 1), messageChunk
			if s.depth == 0 {
				s.depth = l.depth(2)
			}
			return s
		},
		cost: func(l *Layout, tile int64, _ Plan) (int64, int64) {
			w, busiest := cost(int64(l.n), tile, int64(l.mostOnHost))
			return l.timed(w, busiest, l.messagePrice())
		},
	}
}

// starWork describes passes through the root, in which each other rank sends or
// receives the given bytes in all.
func starWork(n, passes, bytes int64) (work, int64) {
	return work{passes, passes * (n - 1), n * bytes, 2 * passes * (n - 1), 2 * (n - 1) * bytes, (n - 1) * bytes / passes}, n * bytes
}

// Sending a message costs about five times as much as reading one that is waiting,
// which matters where the busiest rank does only one of the two.

func starSendWork(n, tile, _ int64) (work, int64) {
	w, busiest := starWork(n, 1, tile)
	w.ends = 5 * w.ends / 3
	return w, busiest
}

func starReceiveWork(n, tile, _ int64) (work, int64) {
	w, busiest := starWork(n, 1, tile)
	w.ends = ceilDiv(w.ends, 3)
	w.allEnds = n - 1 + w.ends
	return w, busiest
}

func binomialSendWork(n, tile, crossing int64) (work, int64) {
	w, busiest := binomialWork(n, tile, crossing)
	return w, 3 * busiest / 2
}

func chainWork(n, tile, _ int64) (work, int64) {
	return work{n - 1, 2 * (n - 1), 2 * (n - 1) * tile, 2 * (n - 1), 2 * (n - 1) * tile, tile}, 2 * tile
}

func binomialWork(n, tile, crossing int64) (work, int64) {
	hops := int64(log2Ceil(int(n)))
	wire := max(1, hops-int64(log2Ceil(int(crossing)))) * tile
	return work{hops, 2 * hops, 2 * hops * tile, 2 * (n - 1), 17 * (n - 1) * tile / 8, wire}, hops * tile
}

// The next three describe every rank getting one tile from each other.

func ringWork(n, tile, _ int64) (work, int64) {
	return evenly(n, n-1, 2*(n-1), 2*(n-1)*tile, (n-1)*tile), 0
}

// With a tile in flight to every peer at once, less of it stays in the cache.
func directWork(n, tile, crossing int64) (work, int64) {
	return evenly(n, 1, 2*(n-1), (2*n-2)*tile+(n-2)*tile/4, crossing*(n-crossing)*tile), 0
}

func bruckWork(n, tile, crossing int64) (work, int64) {
	hops := int64(log2Ceil(int(n)))
	return evenly(n, hops, 2*hops, 5*n*tile/2, crossing*(n-1)*tile), 0
}

func messageAlgorithms() []algorithm {
	plain := func(*Layout) shape { return shape{rounds: 2} }
	logarithmic := func(l *Layout) shape { return shape{rounds: log2Ceil(l.n) + 1, scratch: 2 * l.n} }
	binomial := func(l *Layout) shape { return shape{rounds: log2Ceil(l.n) + 1, depth: log2Ceil(l.n) + 1, scratch: 2} }
	chain := func(l *Layout) shape { return shape{rounds: l.n + 1, depth: l.n + 1, frames: 3, scratch: 1} }
	split := func(l *Layout) shape { return shape{parts: l.n, rounds: 3, scratch: l.n} }
	return []algorithm{
		leaders,
		byMessages(AllReduce, "star", (*builder).starAllReduce,
			func(l *Layout) shape { return shape{rounds: 3, scratch: l.n} },
			func(n, tile, _ int64) (work, int64) {
				w, _ := starWork(n, 2, 9*tile/4)
				w.bytes += w.bytes / 4 // the root has n buffers in the cache
				return w, w.bytes
			}),
		byMessages(AllReduce, "direct", (*builder).directAllReduce, split,
			func(n, tile, crossing int64) (work, int64) {
				return evenly(n, 2, 4*(n-1), 5*(n-1)*tile/n, 2*crossing*(n-crossing)*tile/n), 0
			}),

		byMessages(Reduce, "tree", (*builder).binomialReduce, binomial, binomialWork),
		byMessages(Reduce, "ring", (*builder).chainReduce, chain, chainWork),
		byMessages(Reduce, "star", (*builder).starReduce,
			func(l *Layout) shape { return shape{rounds: 2, scratch: l.n} }, starReceiveWork),
		byMessages(Reduce, "direct", (*builder).directReduce, split,
			func(n, tile, crossing int64) (work, int64) {
				return work{2, 3 * (n - 1), 3 * tile, 2 * (n*n - 1), 2 * n * tile, crossing * tile}, 0
			}),

		byMessages(ReduceScatter, "ring", func(b *builder) {
			t := b.inRingOrder(b.rank)
			b.ringReduceScatter(t, segmentsOf(t))
		}, func(l *Layout) shape { return shape{rounds: l.n + 1, scratch: ringBlocks} }, ringWork),
		byMessages(ReduceScatter, "halving", (*builder).halvingReduceScatter, logarithmic, bruckWork),
		byMessages(ReduceScatter, "direct", (*builder).directReduceScatter,
			func(l *Layout) shape { return shape{rounds: 2, scratch: l.n} }, directWork),
		byMessages(ReduceScatter, "star", (*builder).starReduceScatter,
			func(l *Layout) shape { return shape{rounds: 3, scratch: l.n * l.n} },
			func(n, tile, _ int64) (work, int64) { return starWork(n, 2, 3*(n+2)*tile/4) }),

		byMessages(AllGather, "ring", (*builder).ringAllGather, func(l *Layout) shape { return shape{rounds: l.n} }, ringWork),
		byMessages(AllGather, "doubling", (*builder).doublingAllGather, logarithmic, bruckWork),
		byMessages(AllGather, "direct", (*builder).directAllGather, plain, directWork),
		byMessages(AllGather, "star", (*builder).starAllGather,
			func(l *Layout) shape { return shape{rounds: 3, scratch: l.n + 1} },
			func(n, tile, _ int64) (work, int64) { return starWork(n, 2, 3*(n+2)*tile/4) }),

		byMessages(AllToAll, "direct", (*builder).directAllToAll,
			func(l *Layout) shape {
				return shape{rounds: ceilDiv(l.n, swapsAtOnce) + 1, scratch: min(l.n, swapsAtOnce)}
			}, directWork),
		byMessages(AllToAll, "star", (*builder).starAllToAll,
			func(l *Layout) shape { return shape{rounds: 3, scratch: 2 * l.n * l.n} },
			func(n, tile, _ int64) (work, int64) { return starWork(n, 2, 5*n*tile/2) }),

		byMessages(Broadcast, "tree", (*builder).binomialBroadcast, binomial, binomialSendWork),
		byMessages(Broadcast, "ring", (*builder).chainBroadcast, chain, chainWork),
		byMessages(Broadcast, "star", (*builder).starBroadcast, plain, starSendWork),

		byMessages(Gather, "star", (*builder).starGather, plain, starReceiveWork),
		byMessages(Scatter, "star", (*builder).starScatter, plain, starSendWork),
	}
}
