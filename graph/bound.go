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
	to, link, arc int
	capacity      int64
}

const unlimited = math.MaxInt64 / 4

// These bound the work on machines with hundreds of GPUs. Any cut gives a true
// bound; more trials only find a tighter one.
const (
	maxBoundTrials = 40
	maxBoundEdges  = 1 << 20 // over all the trials
)

// findBound sets the bound and returns its arcs. A channel carries its rate from
// every node to every other, so no total exceeds the narrowest cut between two.
func (h *hostClass) findBound(p pack.Problem) (cut []int) {
	net := h.network(p)
	others := h.nodes[1:min(len(h.nodes), maxBoundTrials, 2+maxBoundEdges/(1+len(net.edges)))]
	if len(h.ports) > 0 {
		others = append([]int{len(h.g.Nodes)}, others...)
	}
	h.bound = unlimited
	for _, other := range others {
		for _, ends := range [][2]int{{h.nodes[0], other}, {other, h.nodes[0]}} {
			arcs, links, total := net.minCut(ends[0], ends[1])
			if total < h.bound || total == h.bound && len(links) < len(h.boundLinks) {
				h.bound = total
				h.boundLinks = links
				cut = arcs
			}
		}
	}
	return append(cut, h.g.noPath())
}

// tightenBound looks for a tighter bound if the channels fall short of the cut,
// as they do when each must cross some links more than once.
func (h *hostClass) tightenBound(p pack.Problem) {
	found, _ := totalAndWorstClass(h.legs)
	if found >= h.bound {
		return
	}
	if total, arcs := pack.Bound(p); len(arcs) > 0 && total < h.bound {
		h.bound = max(total, found)
		h.boundLinks = nil
		for _, arc := range arcs {
			if arc != h.g.noPath() && !slices.Contains(h.boundLinks, arc/2) {
				h.boundLinks = append(h.boundLinks, arc/2)
			}
		}
	}
}

func (h *hostClass) network(p pack.Problem) *network {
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
	outside := len(h.g.Nodes)
	net := &network{from: make([][]int, outside+1)}
	for _, port := range h.ports {
		net.add(outside, edge{to: port, capacity: unlimited})
		net.add(port, edge{to: outside, capacity: unlimited})
	}
	added := map[[2]int]bool{}
	for _, paths := range slices.Concat(h.hop, h.in, h.out) {
		for _, path := range paths {
			for link, from := range h.g.crossings(path) {
				if added[[2]int{link, from}] {
					continue
				}
				added[[2]int{link, from}] = true
				e := edge{to: h.g.Links[link].other(from), link: link, arc: h.g.arc(link, from), capacity: unlimited}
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

// minCut finds a maximum flow (Edmonds and Karp), and returns the full edges
// that part the source from the sink. Links on one wire count once.
func (n *network) minCut(source, sink int) (arcs, links []int, capacity int64) {
	flow := make([]int64, len(n.edges))
	via := n.reach(flow, source, sink)
	for ; via[sink] >= 0; via = n.reach(flow, source, sink) {
		more := int64(unlimited)
		for at := sink; at != source; at = n.edges[via[at]^1].to {
			more = min(more, n.edges[via[at]].capacity-flow[via[at]])
		}
		for at := sink; at != source; at = n.edges[via[at]^1].to {
			flow[via[at]] += more
			flow[via[at]^1] -= more
		}
	}
	for i := 0; i < len(n.edges); i += 2 {
		if e := n.edges[i]; via[n.edges[i+1].to] >= 0 && via[e.to] < 0 && !slices.Contains(arcs, e.arc) {
			arcs = append(arcs, e.arc)
			links = append(links, e.link)
			capacity += e.capacity
		}
	}
	return arcs, links, capacity
}

// reach searches breadth first until it finds the sink. It returns the edge with
// spare capacity by which each node is first reached, or -1.
func (n *network) reach(flow []int64, source, sink int) []int {
	via := slices.Repeat([]int{-1}, len(n.from))
	via[source] = len(n.edges)
	for queue := []int{source}; len(queue) > 0 && via[sink] < 0; queue = queue[1:] {
		for _, i := range n.from[queue[0]] {
			if e := &n.edges[i]; via[e.to] < 0 && flow[i] < e.capacity {
				via[e.to] = i
				queue = append(queue, e.to)
			}
		}
	}
	return via
}
