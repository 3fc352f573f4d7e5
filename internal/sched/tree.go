package sched

import (
	"math/bits"

	"github.com/weftccl/weft/internal/sched/ringtree"
)

// log2Ceil returns the number of doublings that take 1 to n or beyond.
func log2Ceil(n int) int { return bits.Len(uint(n - 1)) }

// treeHeight bounds the depth of any member in either of the double trees.
func treeHeight(n int) int { return log2Ceil(n) }

// treeAllReduce sums half of the data up each of two binary trees and sends it
// back down. Most members are a leaf of one tree, so each sends the data about
// twice, over 2 log n hops.
func (b *builder) treeAllReduce(t team, in Ref, over span) {
	top := b.round + treeHeight(t.n)
	for tree, node := range ringtree.DoubleTree(t.n, t.me) {
		half, depth := part(over.lo+tree), treeDepth(t.n, t.me, tree)

		sum := in
		if len(node.Children) > 0 {
			operands := []Ref{in.of(t.weight(t.me, 1))}
			b.round = top - depth - 1
			for _, child := range node.Children {
				block := b.scratch(1)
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
	depth := 0
	for ; ; depth++ {
		if member = ringtree.DoubleTree(n, member)[tree].Parent; member < 0 {
			return depth
		}
	}
}

func subtreeWeight(t team, member, tree int) int {
	weight := t.weight(member, 1)
	for _, child := range ringtree.DoubleTree(t.n, member)[tree].Children {
		weight += subtreeWeight(t, child, tree)
	}
	return weight
}

// binomialBroadcast doubles the holders in each round. The longest hops come
// first, so that the last, most numerous ones stay inside hosts.
func (b *builder) binomialBroadcast() {
	t := b.inRingOrder(b.rank)
	me := t.wrap(t.me - b.place[b.root])
	for hop := 1 << log2Ceil(t.n) / 2; hop > 0; hop /= 2 {
		if me%(2*hop) == hop {
			b.recv(t.peer(t.me-hop), dst, part(0))
		} else if me%(2*hop) == 0 && me+hop < t.n {
			b.send(t.peer(t.me+hop), dst, part(0))
		}
		b.round++
	}
}

// binomialReduce is binomialBroadcast run backwards.
func (b *builder) binomialReduce() {
	t := b.inRingOrder(b.rank)
	me := t.wrap(t.me - b.place[b.root])
	sum, store, arriving := src, dst, b.scratch(1)
	if me != 0 {
		store = b.scratch(1)
	}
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
		b.combine(store, none, part(0), sum.of(hop), arriving.of(min(hop, t.n-me-hop)))
		sum = store
	}
}
