package ringtree_test

import (
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/sched/ringtree"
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
				node := ringtree.DoubleTree(n, i)[tree]
				if node.Parent != parent || len(node.Children) > 2 || depth > bits.Len(uint(n)) {
					t.Fatalf("n=%d tree %d: member %d is %+v at depth %d under %d", n, tree, i, node, depth, parent)
				}
				reached++
				for _, child := range node.Children {
					visit(child, i, depth+1)
				}
			}
			for i := range n {
				if ringtree.DoubleTree(n, i)[tree].Parent < 0 {
					visit(i, -1, 0)
					break
				}
			}
			if reached != n {
				t.Fatalf("n=%d tree %d: the root reaches %d members", n, tree, reached)
			}
		}
		for i := n % 2; i < n; i++ {
			if both := ringtree.DoubleTree(n, i); len(both[0].Children) > 0 && len(both[1].Children) > 0 {
				t.Fatalf("n=%d: member %d forwards in both trees", n, i)
			}
		}
	}
}

func TestRingOrder(t *testing.T) {
	got := ringtree.RingOrder([]ringtree.Seat{{7, 1}, {3, 0}, {7, 0}, {3, 0}, {7, 1}})
	if want := []int{2, 0, 4, 1, 3}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRingOrderEntersEachHostOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		seats := make([]ringtree.Seat, 1+random.IntN(60))
		for i := range seats {
			seats[i] = ringtree.Seat{Host: random.IntN(7), Position: random.IntN(3)}
		}
		order := ringtree.RingOrder(seats)
		left := map[int]bool{}
		for i := 1; i < len(order); i++ {
			from, to := seats[order[i-1]].Host, seats[order[i]].Host
			if left[from] = from != to; left[to] {
				t.Fatalf("ring %v over %v returns to host %d", order, seats, to)
			}
		}
		if slices.Sort(order); len(slices.Compact(order)) != len(seats) {
			t.Fatalf("ring over %v misses a rank", seats)
		}
	}
}
