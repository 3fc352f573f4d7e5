package graph

import (
	"math"
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// network is the part of a graph that channels can use, as a flow network. Its
// last node stands for all the other hosts.
type network struct {
	edges []edge // edge i^1 is the reverse of edge i
	from  [][]int
}

type edge struct {
	to, link, arc  int
	capacity, flow int64
}

const unlimited = math.MaxInt64 / 4

// maxBoundTrials bounds the work on machines with hundreds of stops. Any cut
// gives a true bound; more trials only find a tighter one.
const maxBoundTrials = 40

// findBound sets the bound and returns its arcs. A channel carries its rate from
// every stop to every other, so no total exceeds the narrowest cut between two.
func (s *site) findBound(p pack.Problem) (cut []int) {
	net := s.network(p)
	others := s.stops[1:min(len(s.stops), maxBoundTrials)]
	if len(s.ports) > 0 {
		others = append([]int{len(s.g.Nodes)}, others...)
	}
	s.bound = unlimited
	for _, other := range others {
		for _, ends := range [][2]int{{s.stops[0], other}, {other, s.stops[0]}} {
			var arcs, links []int
			var total int64
			for _, e := range net.narrowestCut(ends[0], ends[1]) {
				if !slices.Contains(arcs, e.arc) {
					arcs, links, total = append(arcs, e.arc), append(links, e.link), total+e.capacity
				}
			}
			if total < s.bound || total == s.bound && len(links) < len(s.boundLinks) {
				s.bound, s.boundLinks, cut = total, links, arcs
			}
		}
	}
	return cut
}

// tightenBound looks for a tighter bound if the channels fall short of the cut,
// as they do when each must cross some links more than once.
func (s *site) tightenBound(p pack.Problem) {
	found, _ := summary(s.segments)
	if found >= s.bound {
		return
	}
	if total, arcs := pack.Bound(p); len(arcs) > 0 && total < s.bound {
		s.bound, s.boundLinks = max(total, found), nil
		for _, arc := range arcs {
			if !slices.Contains(s.boundLinks, arc/2) {
				s.boundLinks = append(s.boundLinks, arc/2)
			}
		}
	}
}

func (s *site) network(p pack.Problem) *network {
	lightest := make([]int64, len(p.Capacity))
	for _, routes := range slices.Concat(p.Hop, p.In, p.Out) {
		for _, route := range routes {
			for _, use := range route.Uses {
				if lightest[use.Link] == 0 || use.Weight < lightest[use.Link] {
					lightest[use.Link] = use.Weight
				}
			}
		}
	}
	outside := len(s.g.Nodes)
	net := &network{from: make([][]int, outside+1)}
	for _, port := range s.ports {
		net.add(outside, edge{to: port, capacity: unlimited})
		net.add(port, edge{to: outside, capacity: unlimited})
	}
	added := map[[2]int]bool{}
	for _, paths := range slices.Concat(s.hop, s.in, s.out) {
		for _, path := range paths {
			for link, from := range s.g.crossings(path) {
				if added[[2]int{link, from}] {
					continue
				}
				added[[2]int{link, from}] = true
				e := edge{to: s.g.Links[link].other(from), link: link, arc: s.g.arc(link, from), capacity: unlimited}
				if weight := lightest[e.arc]; weight > 0 {
					e.capacity = (p.Capacity[e.arc]*pack.Full + weight - 1) / weight
				}
				net.add(from, e)
			}
		}
	}
	return net
}

func (n *network) add(from int, e edge) {
	n.from[from] = append(n.from[from], len(n.edges))
	n.from[e.to] = append(n.from[e.to], len(n.edges)+1)
	n.edges = append(n.edges, e, edge{to: from})
}

// narrowestCut fills the network from source to sink, shortest ways first, and
// returns the edges that then shut the source in.
func (n *network) narrowestCut(source, sink int) []edge {
	for i := range n.edges {
		n.edges[i].flow = 0
	}
	for {
		via := n.reach(source, sink)
		if via[sink] < 0 {
			var cut []edge
			for i := 0; i < len(n.edges); i += 2 {
				if via[n.edges[i+1].to] >= 0 && via[n.edges[i].to] < 0 {
					cut = append(cut, n.edges[i])
				}
			}
			return cut
		}
		more := int64(unlimited)
		for at := sink; at != source; at = n.edges[via[at]^1].to {
			more = min(more, n.edges[via[at]].capacity-n.edges[via[at]].flow)
		}
		for at := sink; at != source; at = n.edges[via[at]^1].to {
			n.edges[via[at]].flow += more
			n.edges[via[at]^1].flow -= more
		}
	}
}

// reach returns the edge with room by which each node is first reached, or -1.
// It stops at the sink.
func (n *network) reach(source, sink int) []int {
	via := slices.Repeat([]int{-1}, len(n.from))
	via[source] = len(n.edges)
	for queue := []int{source}; len(queue) > 0; queue = queue[1:] {
		for _, i := range n.from[queue[0]] {
			if e := &n.edges[i]; via[e.to] < 0 && e.flow < e.capacity {
				if via[e.to], queue = i, append(queue, e.to); e.to == sink {
					return via
				}
			}
		}
	}
	return via
}
