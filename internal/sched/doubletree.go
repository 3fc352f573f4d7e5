package sched

import (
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
	renamed := n - 1 - i
	member := func(renamed int) int { return n - 1 - renamed }
	if n%2 == 1 {
		renamed = (i + n - 1) % n
		member = func(renamed int) int { return (renamed + 1) % n }
	}
	second := binaryTree(n, renamed)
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
