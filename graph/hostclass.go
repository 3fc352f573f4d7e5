package graph

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// hostClass stands for all the hosts with one graph and placement. It holds where
// their ranks are, and the paths that join them.
type hostClass struct {
	g         *Graph
	placement []int
	hosts     int // in the job

	nodes []int         // those that have ranks
	ranks map[int][]int // by node
	ports []int         // none in a job of one host
	rails []string

	hop     [][]Path // [from][to], as indexes into nodes
	in, out [][]Path // [port][node], as indexes into ports and nodes

	// What the search found.
	legs       []ratedLeg
	bound      int64
	boundLinks []int
}

// ratedLeg is a leg with the bandwidth that is set aside for it.
type ratedLeg struct {
	*Leg
	rate            int64
	inRail, outRail string
}

// maxPorts is how many of a host's fastest ports the search looks at.
const maxPorts = 64

func newHostClass(host Host, hosts int) (*hostClass, error) {
	g := host.Graph
	if g == nil || len(host.Seats) == 0 {
		return nil, errors.New("it needs a graph and at least one rank")
	}
	h := &hostClass{g: g, placement: host.Seats, hosts: hosts, ranks: map[int][]int{}}
	for rank, node := range host.Seats {
		if node < 0 || node >= len(g.Nodes) || g.Nodes[node].Kind != GPU && g.Nodes[node].Kind != CPU {
			return nil, fmt.Errorf("rank %d is at node %d, which is no GPU or NUMA node", rank, node)
		}
		if h.ranks[node] == nil {
			h.nodes = append(h.nodes, node)
		}
		h.ranks[node] = append(h.ranks[node], rank)
	}
	if hosts > 1 {
		h.ports = g.usablePorts()
		if len(h.ports) == 0 {
			return nil, errors.New("it has no NIC or network port, so it cannot reach other hosts")
		}
	}
	h.findPaths()
	return h, nil
}

// usablePorts falls back on the NICs of a skeleton, which names no ports.
func (g *Graph) usablePorts() []int {
	ports := slices.DeleteFunc(g.Of(Net), func(port int) bool { return g.Nodes[port].Standby != "" })
	if len(ports) == 0 {
		ports = g.Of(NIC)
	}
	speed := func(port int) float64 { return g.Links[g.Nodes[port].Up].GBs }
	slices.SortStableFunc(ports, func(a, b int) int { return cmp.Compare(speed(b), speed(a)) })
	ports = ports[:min(len(ports), maxPorts)]
	slices.SortFunc(ports, func(a, b int) int {
		return cmp.Or(cmp.Compare(g.Nodes[a].Index, g.Nodes[b].Index), cmp.Compare(a, b))
	})
	return ports
}

func (h *hostClass) findPaths() {
	pick := func(paths []Path, nodes []int) []Path {
		picked := make([]Path, len(nodes))
		for i, node := range nodes {
			picked[i] = paths[node]
		}
		return picked
	}
	h.out = make([][]Path, len(h.ports))
	for _, node := range h.nodes {
		paths := h.g.Paths(node)
		h.hop = append(h.hop, pick(paths, h.nodes))
		for p, port := range h.ports {
			h.out[p] = append(h.out[p], paths[port])
		}
	}
	fromCPU := map[int][]Path{}
	for p, port := range h.ports {
		fromPort := h.g.Paths(port)
		h.in = append(h.in, pick(fromPort, h.nodes))
		for i, node := range h.nodes {
			if h.out[p][i].Class >= PHB || h.directRDMA(node, port) {
				continue
			}
			// The data is staged in host memory.
			cpu := h.g.Home(node)
			if fromCPU[cpu] == nil {
				fromCPU[cpu] = h.g.Paths(cpu)
			}
			h.in[p][i] = fromPort[cpu].then(fromCPU[cpu][node])
			h.out[p][i] = fromPort[cpu].then(fromCPU[cpu][node])
			h.out[p][i].From = node
			slices.Reverse(h.out[p][i].Links)
		}
		h.relayThroughPeer(p)
	}
}

// directRDMA reports whether a port can reach a GPU's memory. A skeleton does
// not say, and is assumed to allow it.
func (h *hostClass) directRDMA(gpu, port int) bool {
	net := h.g.Nodes[port].source
	return h.g.Nodes[gpu].source.child("gpu").number("gdr", 1) != 0 && net.number("gdr", net.number("rdma", 1)) != 0
}

// relayThroughPeer lets GPUs send to a port by way of the GPU beside it (PXN).
func (h *hostClass) relayThroughPeer(p int) {
	widestFirst := func(a, b Path) int { return cmp.Or(cmp.Compare(b.GBs, a.GBs), cmp.Compare(a.Class, b.Class)) }
	near := slices.DeleteFunc(slices.Clone(h.out[p]), func(path Path) bool { return path.Class > P2C })
	if len(near) == 0 {
		return
	}
	best := slices.MinFunc(near, widestFirst)
	near = slices.DeleteFunc(near, func(path Path) bool { return widestFirst(path, best) != 0 })
	peer := slices.Index(h.nodes, near[p%len(near)].From) // ports that share GPUs take different ones
	for i, path := range h.out[p] {
		if h.hop[i][peer].Class == NVL && (path.Class > PXN || path.GBs < h.out[p][peer].GBs) {
			h.out[p][i] = h.hop[i][peer].then(h.out[p][peer])
			h.out[p][i].Class = PXN
		}
	}
}

// An arc is one direction of a wire: twice its index, and one more against
// the direction of the link.
func (g *Graph) arc(link, from int) int {
	if g.Links[link].From == from {
		return 2 * g.Links[link].Wire
	}
	return 2*g.Links[link].Wire + 1
}

// capacities gives each arc the bandwidth of the widest link on its wire.
func (g *Graph) capacities() []int64 {
	capacity := make([]int64, 2*len(g.Links))
	for _, link := range g.Links {
		widest := max(capacity[2*link.Wire], toUnits(link.GBs))
		capacity[2*link.Wire], capacity[2*link.Wire+1] = widest, widest
	}
	return capacity
}

// crossings visits each link of a path with the node that it is entered from.
func (g *Graph) crossings(path Path) iter.Seq2[int, int] {
	return func(yield func(link, from int) bool) {
		at := path.From
		for _, link := range path.Links {
			if !yield(link, at) {
				return
			}
			at = g.Links[link].other(at)
		}
	}
}

// route gives the load of paths that each carry a channel's rate, times a factor.
func (g *Graph) route(times int64, paths ...Path) pack.Route {
	var route pack.Route
	for _, path := range paths {
		route.Penalty += int(path.Class) + len(path.Links)
		// Intel's root complex cuts a GPU's writes into small packets, which take 6/5 of the bandwidth.
		smallPackets := path.Class == PHB && g.Nodes[path.From].Kind == GPU && g.Nodes[g.Home(path.From)].source.get("vendor") == "GenuineIntel"
		for link, from := range g.crossings(path) {
			weight := times * pack.Full
			if smallPackets && g.Links[link].Kind == LinkPCI {
				weight = weight * 6 / 5
			}
			if !g.Links[link].Internal {
				route.Uses = append(route.Uses, pack.Use{Link: g.arc(link, from), Weight: weight})
			}
		}
	}
	return route
}

// nameRails decides which ports of different hosts share a rail: those that a
// file gives the same rail, else those of the same name if one host has every
// name, else those at the same place in the hosts' order.
func nameRails(classes []*hostClass) {
	names := map[string]bool{}
	most := 0
	for _, h := range classes {
		most = max(most, len(h.ports))
		for _, port := range h.ports {
			names[h.g.Nodes[port].ID] = true
		}
	}
	for _, h := range classes {
		for p, port := range h.ports {
			node := &h.g.Nodes[port]
			rail := fmt.Sprint("port ", p)
			if id := node.source.number("rail", -1); id >= 0 {
				rail = fmt.Sprint("rail ", id, " plane ", node.source.get("plane"))
			} else if len(names) == most {
				rail = node.ID
			}
			h.rails = append(h.rails, rail)
		}
	}
}
