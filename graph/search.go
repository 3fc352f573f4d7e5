package graph

import (
	"cmp"
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// memoryGBs stands for a copy between ranks that share a node, where no link is used.
const memoryGBs = 20

// table makes a route for each row and each node that has ranks.
func (h *hostClass) table(rows int, route func(row, node int) pack.Route) [][]pack.Route {
	routes := make([][]pack.Route, rows)
	for row := range routes {
		routes[row] = make([]pack.Route, len(h.nodes))
		for node := range h.nodes {
			routes[row][node] = route(row, node)
		}
	}
	return routes
}

func (h *hostClass) problem(o PlanOptions) pack.Problem {
	return pack.Problem{Capacity: h.g.capacities(), MaxChannels: cmp.Or(o.Channels, maxChannels), Equal: o.Equal, Exactly: o.Channels > 0}
}

func (h *hostClass) bothWays(i, j int) pack.Route { return h.g.route(1, h.hop[i][j], h.hop[j][i]) }

func (h *hostClass) rings(o PlanOptions) {
	if h.keepsOrder() {
		h.packCycle(o, h.ringLeg)
		return
	}
	p := h.problem(o)
	p.Hop = h.table(len(h.nodes), func(i, j int) pack.Route { return h.g.route(1, h.hop[i][j]) })
	p.Out = h.table(len(h.ports), func(port, i int) pack.Route { return h.g.route(1, h.out[port][i]) })
	p.In = h.table(len(h.ports), func(port, i int) pack.Route {
		route := h.g.route(1, h.in[port][i])
		route.Penalty *= 2 // only sending can be relayed (PXN), so prefer to start near the port
		return route
	})
	p.Cut = h.findBound(p)
	for _, c := range pack.Solve(p) {
		h.legs = append(h.legs, h.ringLeg(c))
	}
	h.tryRingPairs(p, o)
	p.AnyPort = true
	h.tightenBound(p)
}

// tryRingPairs takes pairs of opposite rings if they are faster, or as fast on better paths.
// An odd number of hosts cannot pair up, so there one hop of each changes rails.
func (h *hostClass) tryRingPairs(p pack.Problem, o PlanOptions) {
	mayPair := len(h.ports) > 1 && len(h.nodes) > 1 && o.Channels%2 == 0
	total, class := totalAndWorstClass(h.legs)
	if !mayPair || total >= h.bound && (class <= PXN || h.hosts%2 == 1) {
		return
	}
	pairs := h.ringPairs(p)
	pairsTotal, pairsClass := totalAndWorstClass(pairs)
	if margin := total / 100_000; pairsTotal > total+margin || pairsTotal >= total && pairsClass < class && h.hosts%2 == 0 {
		h.legs = pairs
	}
}

// ringPairs packs rings that enter by one port and leave by another, each
// together with its reverse.
func (h *hostClass) ringPairs(p pack.Problem) []ratedLeg {
	p.Hop = h.table(len(h.nodes), h.bothWays)
	p.In = h.table(len(h.ports), func(port, i int) pack.Route { return h.g.route(1, h.in[port][i], h.out[port][i]) })
	p.Out = p.In
	p.AnyPort = true
	p.MaxChannels /= 2
	var legs []ratedLeg
	for _, c := range pack.Solve(p) {
		back := pack.Channel{Order: slices.Clone(c.Order), In: c.Out, Out: c.In, Rate: c.Rate}
		slices.Reverse(back.Order)
		legs = append(legs, h.ringLeg(c), h.ringLeg(back))
	}
	return legs
}

func totalAndWorstClass(legs []ratedLeg) (total int64, worst Class) {
	for _, leg := range legs {
		total += leg.rate
		for _, path := range leg.Paths {
			worst = max(worst, path.Class)
		}
	}
	return total, worst
}

func (h *hostClass) trees(o PlanOptions) {
	if h.keepsOrder() {
		h.packCycle(o, h.treeLeg)
		return
	}
	p := h.problem(o)
	p.Hop = h.table(len(h.nodes), h.bothWays)
	p.Out = h.table(max(1, len(h.ports)), func(int, int) pack.Route { return pack.Route{} })
	p.In = p.Out
	if len(h.ports) > 0 {
		p.In = h.table(len(h.ports), func(port, i int) pack.Route { return h.g.route(h.treeTraffic(), h.in[port][i], h.out[port][i]) })
	}
	p.Cut = h.findBound(p)
	for _, c := range pack.Solve(p) {
		h.legs = append(h.legs, h.treeLeg(c))
	}
	h.tightenBound(p)
}

// With half the data on each tree, a host has three neighbours in one and one in the
// other: twice the data. Two hosts have only each other.
func (h *hostClass) treeTraffic() int64 { return int64(min(h.hosts-1, 2)) }

func (h *hostClass) treeLeg(c pack.Channel) ratedLeg {
	leg := h.chain(c)
	for i := 1; i < len(c.Order); i++ {
		leg.Paths = append(leg.Paths, h.between(c.Order[i], c.Order[i-1]))
	}
	for range h.treeTraffic() {
		leg.Paths = append(leg.Paths, h.in[c.In][c.Order[0]], h.out[c.In][c.Order[0]])
	}
	return leg
}

// planInMemory handles a job whose ranks all share one node of one host.
func (h *hostClass) planInMemory(o PlanOptions) {
	h.bound = toUnits(memoryGBs)
	count := int64(max(1, o.Channels))
	for range count {
		h.legs = append(h.legs, h.chain(pack.Channel{Order: []int{0}, Rate: h.bound / count}))
	}
}

// chain makes the leg of a channel, with the paths from each node to the next.
func (h *hostClass) chain(c pack.Channel) ratedLeg {
	leg := ratedLeg{Leg: &Leg{In: -1, Out: -1}, rate: c.Rate}
	for i, node := range c.Order {
		leg.Order = append(leg.Order, h.ranks[h.nodes[node]]...)
		if i > 0 {
			leg.Paths = append(leg.Paths, h.between(c.Order[i-1], node))
		}
	}
	if len(h.ports) > 0 {
		leg.In, leg.Out = h.ports[c.In], h.ports[c.Out]
		leg.inRail, leg.outRail = h.rails[c.In], h.rails[c.Out]
	}
	return leg
}

func (h *hostClass) ringLeg(c pack.Channel) ratedLeg {
	leg := h.chain(c)
	first, last := c.Order[0], c.Order[len(c.Order)-1]
	if len(h.ports) == 0 {
		leg.Paths = append(leg.Paths, h.between(last, first))
	} else {
		leg.Paths = slices.Concat([]Path{h.in[c.In][first]}, leg.Paths, []Path{h.out[c.Out][last]})
	}
	return leg
}
