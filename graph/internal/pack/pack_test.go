package pack

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

// mesh gives each ordered pair of nodes a link of its own, and each port one
// link in and one out.
func mesh(nodes, ports int, capacity func() int64) Problem {
	p := Problem{MaxChannels: 32}
	newLink := func() Route {
		p.Capacity = append(p.Capacity, capacity())
		return Route{Uses: []Use{{len(p.Capacity) - 1, Full}}}
	}
	p.Hop = make([][]Route, nodes)
	for i := range nodes * nodes {
		p.Hop[i/nodes] = append(p.Hop[i/nodes], newLink())
	}
	for range ports {
		p.In = append(p.In, slices.Repeat([]Route{newLink()}, nodes))
		p.Out = append(p.Out, slices.Repeat([]Route{newLink()}, nodes))
	}
	return p
}

// solve checks the answer against the problem, with none of the solver's code.
func solve(t *testing.T, p Problem) (total int64) {
	t.Helper()
	channels, load := Solve(p), make([]int64, len(p.Capacity))
	for _, c := range channels {
		n := len(p.Hop)
		if len(c.Order) != n || len(slices.Compact(slices.Sorted(slices.Values(c.Order)))) != n || c.In != c.Out && !p.AnyPort ||
			c.Rate <= 0 || c.Rate > channels[0].Rate || (p.Equal || p.Exactly) && c.Rate != channels[0].Rate {
			t.Fatalf("channel %+v of %+v breaks the rules", c, channels)
		}
		routes := []Route{p.Hop[c.Order[n-1]][c.Order[0]]}
		if len(p.In) > 0 {
			routes = []Route{p.In[c.In][c.Order[0]], p.Out[c.Out][c.Order[n-1]]}
		}
		for i := range n - 1 {
			routes = append(routes, p.Hop[c.Order[i]][c.Order[i+1]])
		}
		for _, route := range routes {
			if load[route.Uses[0].Link]+c.Rate > p.Capacity[route.Uses[0].Link] {
				t.Fatalf("%+v overloads link %d of %v", channels, route.Uses[0].Link, p.Capacity)
			}
			load[route.Uses[0].Link] += c.Rate
		}
		total += c.Rate
	}
	if len(channels) > p.MaxChannels || p.Exactly && len(channels) != p.MaxChannels || !reflect.DeepEqual(channels, Solve(p)) {
		t.Fatalf("%+v are not as many as %d allows, or not repeatable", channels, p.MaxChannels)
	}
	return total
}

// A full mesh of n nodes holds n-1 rings, except that those of 4 and 6 need
// twice as many at half the rate. 9 nodes are past the exact search.
func TestFullMeshes(t *testing.T) {
	for nodes := 2; nodes <= 5 || nodes <= 9 && !testing.Short(); nodes++ {
		p := mesh(nodes, 0, func() int64 { return 1_200_000 })
		for to := 1; to < nodes; to++ {
			p.Cut = append(p.Cut, to) // the links out of node 0
		}
		if total := solve(t, p); total != int64(nodes-1)*1_200_000 {
			t.Errorf("%d nodes carry %d, want %d links' worth", nodes, total, nodes-1)
		}
	}
}

func TestRandomProblemsFitAndReachTheBound(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for trial := 0; trial < 4 || trial < 16 && !testing.Short(); trial++ {
		p := mesh(2+random.IntN(4), random.IntN(3), func() int64 { return 1e6 * (1 + random.Int64N(9)) })
		p.AnyPort = trial%2 == 0
		bound, links := Bound(p)
		if total := solve(t, p); len(links) == 0 || total > bound || total < bound-bound/10_000 {
			t.Errorf("trial %d: total %d, with a bound of %d set by links %v", trial, total, bound, links)
		}
		p.MaxChannels = 1 + trial%4
		p.Equal, p.Exactly = trial%3 == 1, trial%3 == 2
		if total := solve(t, p); total > bound || total < 1e6 {
			t.Errorf("trial %d: %d channels carry %d, want from the narrowest link's to %d", trial, p.MaxChannels, total, bound)
		}
	}
}
