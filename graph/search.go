package graph

import (
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// memoryGBs stands for a copy between ranks that share a node, where no link is used.
const memoryGBs = 20

// table makes a route for each row and stop.
func (s *site) table(rows int, route func(row, stop int) pack.Route) [][]pack.Route {
	routes := make([][]pack.Route, rows)
	for row := range routes {
		routes[row] = make([]pack.Route, len(s.stops))
		for stop := range s.stops {
			routes[row][stop] = route(row, stop)
		}
	}
	return routes
}

func (s *site) problem(o PlanOptions) pack.Problem {
	p := pack.Problem{Capacity: s.g.capacities(), MaxChannels: maxChannels, Equal: o.Equal}
	if o.Channels > 0 {
		p.MaxChannels, p.Exactly = o.Channels, true
	}
	return p
}

func (s *site) bothWays(i, j int) pack.Route { return s.g.route(1, s.hop[i][j], s.hop[j][i]) }

func (s *site) rings(o PlanOptions) {
	if s.planInMemory(o) {
		return
	}
	p := s.problem(o)
	p.Hop = s.table(len(s.stops), func(i, j int) pack.Route { return s.g.route(1, s.hop[i][j]) })
	p.Out = s.table(len(s.ports), func(port, i int) pack.Route { return s.g.route(1, s.out[port][i]) })
	p.In = s.table(len(s.ports), func(port, i int) pack.Route {
		route := s.g.route(1, s.in[port][i])
		route.Penalty *= 2 // a ring had better start beside its port than end there
		return route
	})
	p.Cut = s.findBound(p)
	for _, c := range pack.Solve(p) {
		s.segments = append(s.segments, s.ringSegment(c))
	}
	s.tryMirrors(p, o)
	p.AnyGate = true
	s.tightenBound(p)
}

// tryMirrors takes mirrored rings if they are faster, or as fast on better paths.
// An odd number of hosts cannot pair up, so there one hop of each changes rails.
func (s *site) tryMirrors(p pack.Problem, o PlanOptions) {
	mayPair := len(s.ports) > 1 && len(s.stops) > 1 && o.Channels%2 == 0
	total, class := summary(s.segments)
	if !mayPair || total >= s.bound && (class <= PXN || s.hosts%2 == 1) {
		return
	}
	pairs := s.mirroredRings(p)
	pairsTotal, pairsClass := summary(pairs)
	if margin := total / 100_000; pairsTotal > total+margin || pairsTotal >= total && pairsClass < class && s.hosts%2 == 0 {
		s.segments = pairs
	}
}

// mirroredRings packs rings that enter by one port and leave by another, each
// together with its reverse.
func (s *site) mirroredRings(p pack.Problem) []segment {
	p.Hop = s.table(len(s.stops), s.bothWays)
	p.In = s.table(len(s.ports), func(port, i int) pack.Route { return s.g.route(1, s.in[port][i], s.out[port][i]) })
	p.Out, p.AnyGate, p.MaxChannels = p.In, true, p.MaxChannels/2
	var segments []segment
	for _, c := range pack.Solve(p) {
		back := pack.Channel{Order: slices.Clone(c.Order), In: c.Out, Out: c.In, Rate: c.Rate}
		slices.Reverse(back.Order)
		segments = append(segments, s.ringSegment(c), s.ringSegment(back))
	}
	return segments
}

func summary(segments []segment) (total int64, worst Class) {
	for _, seg := range segments {
		total += seg.rate
		for _, path := range seg.leg.Paths {
			worst = max(worst, path.Class)
		}
	}
	return total, worst
}

func (s *site) trees(o PlanOptions) {
	if s.planInMemory(o) {
		return
	}
	// With half the data on each tree, a host has three neighbours in one and
	// one in the other: twice the data. Two hosts have only each other.
	traffic := int64(2)
	if s.hosts == 2 {
		traffic = 1
	}
	p := s.problem(o)
	p.Hop = s.table(len(s.stops), s.bothWays)
	p.Out = s.table(max(1, len(s.ports)), func(int, int) pack.Route { return pack.Route{} })
	if p.In = p.Out; len(s.ports) > 0 {
		p.In = s.table(len(s.ports), func(port, i int) pack.Route { return s.g.route(traffic, s.in[port][i], s.out[port][i]) })
	}
	p.Cut = s.findBound(p)
	for _, c := range pack.Solve(p) {
		seg := s.chain(c)
		for i := 1; i < len(c.Order); i++ {
			seg.leg.Paths = append(seg.leg.Paths, s.hop[c.Order[i]][c.Order[i-1]])
		}
		for range traffic * int64(min(1, len(s.ports))) {
			seg.leg.Paths = append(seg.leg.Paths, s.in[c.In][c.Order[0]], s.out[c.In][c.Order[0]])
		}
		s.segments = append(s.segments, seg)
	}
	s.tightenBound(p)
}

// planInMemory handles a job that sits at one node of one host.
func (s *site) planInMemory(o PlanOptions) bool {
	if len(s.stops) > 1 || len(s.ports) > 0 {
		return false
	}
	s.bound = toUnits(memoryGBs)
	count := int64(max(1, o.Channels))
	for range count {
		s.segments = append(s.segments, s.chain(pack.Channel{Order: []int{0}, Rate: s.bound / count}))
	}
	return true
}

// chain makes the segment of a channel, with the paths from each stop to the next.
func (s *site) chain(c pack.Channel) segment {
	seg := segment{leg: &Leg{In: -1, Out: -1}, rate: c.Rate}
	for i, stop := range c.Order {
		seg.leg.Order = append(seg.leg.Order, s.ranks[stop]...)
		if i > 0 {
			seg.leg.Paths = append(seg.leg.Paths, s.hop[c.Order[i-1]][stop])
		}
	}
	if len(s.ports) > 0 {
		seg.leg.In, seg.leg.Out = s.ports[c.In], s.ports[c.Out]
		seg.in, seg.out = s.rails[c.In], s.rails[c.Out]
	}
	return seg
}

func (s *site) ringSegment(c pack.Channel) segment {
	seg := s.chain(c)
	first, last := c.Order[0], c.Order[len(c.Order)-1]
	if len(s.ports) == 0 {
		seg.leg.Paths = append(seg.leg.Paths, s.hop[last][first])
	} else {
		seg.leg.Paths = slices.Concat([]Path{s.in[c.In][first]}, seg.leg.Paths, []Path{s.out[c.Out][last]})
	}
	return seg
}
