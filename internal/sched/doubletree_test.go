package sched

import (
	"math/bits"
	"testing"
)

func TestDoubleTreeIsTwoShallowTrees(t *testing.T) {
	sizes := []int{1000, 4097}
	for n := 1; n <= 130; n++ {
		sizes = append(sizes, n)
	}
	for _, n := range sizes {
		for tree := range 2 {
			reached := 0
			var visit func(i, parent, depth int)
			visit = func(i, parent, depth int) {
				node := DoubleTree(n, i)[tree]
				if node.Parent != parent || len(node.Children) > 2 || depth > bits.Len(uint(n)) {
					t.Fatalf("n=%d tree %d: member %d is %+v at depth %d under %d", n, tree, i, node, depth, parent)
				}
				reached++
				for _, child := range node.Children {
					visit(child, i, depth+1)
				}
			}
			for i := range n {
				if DoubleTree(n, i)[tree].Parent < 0 {
					visit(i, -1, 0)
					break
				}
			}
			if reached != n {
				t.Fatalf("n=%d tree %d: the root reaches %d members", n, tree, reached)
			}
		}
		for i := n % 2; i < n; i++ {
			if both := DoubleTree(n, i); len(both[0].Children) > 0 && len(both[1].Children) > 0 {
				t.Fatalf("n=%d: member %d forwards in both trees", n, i)
			}
		}
	}
}
