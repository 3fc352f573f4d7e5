package overlay

import (
	"math/bits"
	"slices"
	"testing"
)

func TestTreeSpansTheGraph(t *testing.T) {
	for _, size := range []int{1, 2, 3, 4, 5, 8, 16, 17, 63, 64, 65, 1000, 4096} {
		log, children := bits.Len(uint(size)), 0
		for rank := range size {
			near := Neighbours(rank, size)
			if len(near) > log+1 || slices.Contains(near, rank) {
				t.Fatalf("%d of %d has neighbours %v", rank, size, near)
			}
			for _, peer := range near {
				if !slices.Contains(Neighbours(peer, size), rank) {
					t.Fatalf("of %d, %d knows %d but not the reverse", size, rank, peer)
				}
			}
			for _, child := range Children(rank, size) {
				children++
				if Parent(child) != rank || !slices.Contains(near, child) {
					t.Fatalf("of %d, %d has the child %d", size, rank, child)
				}
			}
			for up, depth := rank, 0; up > 0; up, depth = Parent(up), depth+1 {
				if depth > 2*log {
					t.Fatalf("%d of %d is too deep", rank, size)
				}
			}
		}
		if children != size-1 {
			t.Fatalf("the tree of %d has %d edges", size, children)
		}
	}
}
