// Package ringtree arranges the members of a job in a ring, or in two binary trees.
package ringtree

import (
	"cmp"
	"math/bits"
	"slices"
)

// TreeNode is one member's place in a tree.
type TreeNode struct {
	Parent   int   // -1 at the root
	Children []int // at most two, in rising order
}

// DoubleTree returns the place of member i, of 0 to n-1, in each of two binary
// trees. A member that forwards in one is a leaf in the other (but for member
// 0 when n is odd), so with half the data on each, every link is kept busy.
func DoubleTree(n, i int) [2]TreeNode {
	if i < 0 || i >= n {
		return [2]TreeNode{{Parent: -1}, {Parent: -1}}
	}
	// The second tree is the first with its members renamed: mirrored or
	// shifted, whichever turns odd members (the leaves) into even ones.
	seat, member := n-1-i, func(s int) int { return n - 1 - s }
	if n%2 == 1 {
		seat, member = (i+n-1)%n, func(s int) int { return (s + 1) % n }
	}
	second := binaryTree(n, seat)
	if second.Parent >= 0 {
		second.Parent = member(second.Parent)
	}
	for k, child := range second.Children {
		second.Children[k] = member(child)
	}
	slices.Sort(second.Children)
	return [2]TreeNode{binaryTree(n, i), second}
}

// binaryTree numbers its members in order, so that the lowest set bit of a
// member is its height and neighbours in the tree are near in the network.
func binaryTree(n, i int) TreeNode {
	if i == 0 {
		if n == 1 {
			return TreeNode{Parent: -1}
		}
		return TreeNode{Parent: -1, Children: []int{1 << (bits.Len(uint(n-1)) - 1)}}
	}
	height := i & -i
	node := TreeNode{Parent: (i - height) | height<<1}
	if node.Parent >= n {
		node.Parent = i - height
	}
	if height > 1 {
		node.Children = append(node.Children, i-height/2)
	}
	for step := height / 2; step > 0; step /= 2 {
		if i+step < n {
			node.Children = append(node.Children, i+step)
			break
		}
	}
	return node
}

// Seat says where a rank runs.
type Seat struct {
	Host     int // any number that only the ranks of its host share
	Position int // where its NUMA node or GPU stands in the host's ring
}

// RingOrder takes the seat of each rank and returns the ranks in ring order.
// The ring enters each host once: hosts follow in order of their lowest rank,
// and the ranks of a host by position, then by rank.
func RingOrder(seats []Seat) []int {
	lowest := make(map[int]int)
	hostKey := make([]int, len(seats))
	order := make([]int, len(seats))
	for rank, seat := range seats {
		if _, seen := lowest[seat.Host]; !seen {
			lowest[seat.Host] = rank
		}
		hostKey[rank], order[rank] = lowest[seat.Host], rank
	}
	slices.SortFunc(order, func(a, b int) int {
		return cmp.Or(
			cmp.Compare(hostKey[a], hostKey[b]),
			cmp.Compare(seats[a].Position, seats[b].Position),
			cmp.Compare(a, b))
	})
	return order
}
