package graph

import (
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// maxSearched is the most nodes whose order is searched for, which takes the square
// of them in paths. More keep the graph's order, in which a switch's devices are side
// by side. Each channel then chooses its port, where it starts and which way it goes.
const maxSearched = 100

func (h *hostClass) keepsOrder() bool { return len(h.nodes) > maxSearched }

// around lists a node and those that can come before or after it, as indexes into nodes.
func (h *hostClass) around(i int) []int {
	n := len(h.nodes)
	if h.keepsOrder() {
		return []int{i, (i + 1) % n, (i + n - 1) % n}
	}
	return count(n)
}

// startsTried is how many nodes on each side of a port, in the graph's order, its channels may start at.
const startsTried = 16

// start picks the node at which a port's channels start. Ports that share nodes take different ones.
func (h *hostClass) start(p int) int {
	at, _ := slices.BinarySearch(h.nodes, h.ports[p])
	first := max(0, at-startsTried)
	paths := h.g.PathsTo(h.ports[p], h.nodes[first:min(at+startsTried, len(h.nodes))])
	best := slices.MinFunc(paths, widestFirst)
	near := slices.DeleteFunc(count(len(paths)), func(i int) bool { return widestFirst(paths[i], best) != 0 })
	return first + near[p%len(near)]
}

// packCycle shares the links among the legs that keep the nodes' order.
func (h *hostClass) packCycle(o PlanOptions, makeLeg func(pack.Channel) ratedLeg) {
	var legs []ratedLeg
	n := len(h.nodes)
	for p, start := range h.starts {
		for _, step := range []int{1, n - 1} {
			order := make([]int, n)
			for i := range order {
				order[i] = (start + i*step) % n
			}
			legs = append(legs, makeLeg(pack.Channel{Order: order, In: p, Out: p}))
		}
	}
	p := h.problem(o)
	p.In = [][]pack.Route{{h.g.route(1, slices.Concat(slices.Concat(h.hop, h.in, h.out)...)...)}}
	cut := h.findBound(p)

	// To the solver each leg is a port, into a host of one node.
	tightest := h.tightestArcs(legs, p.Capacity)
	p.Hop, p.In = [][]pack.Route{{{}}}, nil
	for _, leg := range legs {
		route := pack.Route{Penalty: penalty(leg.Paths)}
		for use := range h.g.uses(1, leg.Paths) {
			if tightest[use.Link] == use.Link {
				route.Uses = append(route.Uses, use)
			}
		}
		p.In = append(p.In, []pack.Route{route})
		p.Out = append(p.Out, []pack.Route{{}})
	}
	for _, arc := range cut {
		p.Cut = append(p.Cut, tightest[arc])
	}
	for _, c := range pack.Solve(p) {
		leg := legs[c.In]
		leg.rate = c.Rate
		h.legs = append(h.legs, leg)
	}
}

// tightestArcs gives, for each arc, the narrowest of those that every leg loads as it
// does that one. The others limit nothing, and are most of them.
func (h *hostClass) tightestArcs(legs []ratedLeg, capacity []int64) []int {
	groups := make([]int64, len(capacity))
	load := make([]int64, len(capacity))
	var made int64
	for _, leg := range legs {
		split := map[[2]int64]int64{} // the new group for an old one and a load
		clear(load)
		for use := range h.g.uses(1, leg.Paths) {
			load[use.Link] += use.Weight
		}
		var last [2]int64 // most arcs are like the one before, and need no look-up
		var into int64
		for arc, group := range groups {
			if load[arc] == 0 {
				continue
			}
			if key := [2]int64{group, load[arc]}; key != last {
				if split[key] == 0 {
					made++
					split[key] = made
				}
				last, into = key, split[key]
			}
			groups[arc] = into
		}
	}
	narrowest := map[int64]int{}
	for arc, group := range groups {
		if known, ok := narrowest[group]; !ok || capacity[arc] < capacity[known] {
			narrowest[group] = arc
		}
	}
	tightest := make([]int, len(capacity))
	for arc, group := range groups {
		tightest[arc] = narrowest[group]
	}
	return tightest
}
