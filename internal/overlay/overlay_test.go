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
				if children++; Parent(child) != rank || !slices.Contains(near, child) {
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

func TestName(t *testing.T) {
	for want, ranks := range map[string][]int{
		"rank 3":                {3},
		"ranks 1, 2, 3":         {1, 2, 3},
		"ranks 0, 2-5, 9, 1000": {0, 2, 3, 4, 5, 9, 1000},
	} {
		if got := Name(ranks); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
