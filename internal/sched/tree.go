package sched

// tree runs an allreduce on a double binary tree: 2 log n steps, and a rank sends
// at most about 2S bytes. A reduce or a broadcast takes a binomial tree: log n steps,
// in each of which the root moves S.
var tree = &Algorithm{Name: "tree", methods: methods{
	AllReduce: treeOnTeam.onAllRanks(),
	Reduce: {
		build: func(b *builder) { b.binomialReduce(b.inRingOrder(b.rank), b.position[b.root], src, b.partialSum()) },
		shape: binomialShape,
		work:  binomialWork,
	},
	Broadcast: {
		build: func(b *builder) { b.binomialBroadcast(b.inRingOrder(b.rank), b.position[b.root]) },
		shape: binomialShape,
		work: func(n, tile, perHost int64) Work {
			w := binomialWork(n, tile, perHost)
			w.BusiestBytes = 3 * w.BusiestBytes / 2 // empirical: the root only sends, which costs more than receiving
			return w
		},
	},
}}

var treeOnTeam = teamAllReduce{
	build: (*builder).treeAllReduce,
	shape: func(_ *Layout, n int) shape {
		rounds := 2*log2Ceil(n) + 1
		return shape{rounds: rounds, parts: 2, partBytes: messagePart / 4, depth: rounds, scratch: 4}
	},
	work: func(n, tile, perHost int64) Work {
		hops := 2 * log2Ceil(n)
		return Work{
			Hops: hops, Ops: 3 * hops, // a parent and two children
			Bytes:    7 * hops * tile / 4,                         // three half tiles a hop, and two added on every other: 3/2 + 1/4
			TotalOps: 8 * (n - 1), TotalBytes: 5 * (n - 1) * tile, // a member sends 2 tiles, receives 2, and adds
			WireBytes:    2 * tile * min(perHost, 2),
			BusiestBytes: 5 * tile, Hub: n == 2,
		}
	},
}

func binomialShape(l *Layout, _ int) shape {
	return shape{rounds: log2Ceil(l.n) + 1, depth: log2Ceil(l.n) + 1, scratch: 2}
}

func binomialWork(n, tile, perHost int64) Work {
	hops := log2Ceil(n)
	return Work{
		Hops: hops, Ops: 2 * hops, Bytes: 2 * hops * tile,
		TotalOps: 2 * (n - 1), TotalBytes: 17 * (n - 1) * tile / 8, // a chain's 2, and an empirical 1/8
		WireBytes:    max(1, hops-log2Ceil(perHost)) * tile,
		BusiestBytes: hops * tile,
	}
}

// treeAllReduce sums half of the data up each of two binary trees and sends it
// back down.
func (b *builder) treeAllReduce(t team, in Ref, over span) {
	top := b.round + log2Ceil(t.n) // no member is deeper
	for tree, node := range DoubleTree(t.n, t.me) {
		half := parts(over.lo+tree*over.len()/2, over.lo+(tree+1)*over.len()/2)
		depth := treeDepth(t.n, t.me, tree)

		sum := in
		if len(node.Children) > 0 {
			operands := []Ref{in.of(t.weight(t.me, 1))}
			b.round = top - depth - 1
			for _, child := range node.Children {
				block := b.scratch(half.len())
				b.recv(t.rank(child), block, half)
				operands = append(operands, block.of(subtreeWeight(t, child, tree)))
			}
			b.round++
			b.combine(dst, none, half, operands...)
			sum = dst
		}
		if node.Parent >= 0 {
			b.round = top - depth
			b.send(t.rank(node.Parent), sum, half)
			b.round = top + depth - 1
			b.recv(t.rank(node.Parent), dst, half)
		}
		b.round = top + depth
		for _, child := range node.Children {
			b.send(t.rank(child), dst, half)
		}
	}
}

func treeDepth(n, member, tree int) int {
	if parent := DoubleTree(n, member)[tree].Parent; parent >= 0 {
		return 1 + treeDepth(n, parent, tree)
	}
	return 0
}

func subtreeWeight(t team, member, tree int) int {
	weight := t.weight(member, 1)
	for _, child := range DoubleTree(t.n, member)[tree].Children {
		weight += subtreeWeight(t, child, tree)
	}
	return weight
}

// binomialBroadcast doubles the holders in each round. The longest hops come
// first, so that the last, most numerous ones stay inside hosts.
func (b *builder) binomialBroadcast(t team, root int) {
	me := t.wrap(t.me - root)
	for hop := 1 << log2Ceil(t.n) / 2; hop > 0; hop /= 2 {
		if me%(2*hop) == hop {
			b.recv(t.peer(t.me-hop), dst, part(0))
		} else if me%(2*hop) == 0 && me+hop < t.n {
			b.send(t.peer(t.me+hop), dst, part(0))
		}
		b.round++
	}
}

// binomialReduce is binomialBroadcast run backwards. It starts from sum, and keeps what it adds in into.
func (b *builder) binomialReduce(t team, root int, sum, into Ref) {
	me := t.wrap(t.me - root)
	arriving := b.scratch(1)
	for hop := 1; hop < t.n; hop *= 2 {
		if me&hop != 0 {
			b.send(t.peer(t.me-hop), sum, part(0))
			return
		}
		if me+hop >= t.n {
			b.round++
			continue
		}
		b.recv(t.peer(t.me+hop), arriving, part(0))
		b.round++
		b.combine(into, none, part(0), sum.of(t.weight(t.me, hop)), arriving.of(t.weight(t.me+hop, min(hop, t.n-me-hop))))
		sum = into
	}
}

// partialSum returns where a rank keeps its part of a reduce.
func (b *builder) partialSum() Ref {
	if b.rank == b.root {
		return dst
	}
	return b.scratch(1)
}
