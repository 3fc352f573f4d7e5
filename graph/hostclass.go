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

	hop     [][]Path // from each node to those around it
	in, out [][]Path // [port][node], as indexes into ports and nodes
	starts  []int    // where the order is kept, the first node for each port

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
	if h.keepsOrder() {
		slices.Sort(h.nodes)
		h.starts = make([]int, max(1, len(h.ports)))
		for p := range h.ports {
			h.starts[p] = h.start(p)
		}
	}
	h.findHops()
	h.findPortPaths()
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
		return cmp.Or(cmp.Compare(g.Nodes[a].Host, g.Nodes[b].Host), cmp.Compare(g.Nodes[a].Index, g.Nodes[b].Index), cmp.Compare(a, b))
	})
	return ports
}

func (h *hostClass) findHops() {
	for i, node := range h.nodes {
		h.hop = append(h.hop, h.g.PathsTo(node, pick(h.nodes, h.around(i))))
	}
}

func pick(from, indexes []int) []int {
	picked := make([]int, len(indexes))
	for i, index := range indexes {
		picked[i] = from[index]
	}
	return picked
}

// between returns the path from one of nodes to another.
func (h *hostClass) between(i, j int) Path {
	if !h.keepsOrder() {
		return h.hop[i][j]
	}
	if at := slices.Index(h.around(i), j); at >= 0 {
		return h.hop[i][at]
	}
	return Path{From: h.nodes[i], Class: DIS}
}

// findPortPaths joins each port to the nodes at which its channels can start or end.
func (h *hostClass) findPortPaths() {
	served := make([][]int, len(h.nodes)) // the ports of each node
	for p, port := range h.ports {
		ends := count(len(h.nodes))
		if h.keepsOrder() {
			ends = h.around(h.starts[p])
		}
		h.in = append(h.in, slices.Repeat([]Path{{From: port, Class: DIS}}, len(h.nodes)))
		h.out = append(h.out, slices.Repeat([]Path{{From: port, Class: DIS}}, len(h.nodes)))
		for k, path := range h.g.PathsTo(port, pick(h.nodes, ends)) {
			h.in[p][ends[k]] = path
			served[ends[k]] = append(served[ends[k]], p)
		}
	}
	for i, node := range h.nodes {
		for k, path := range h.g.PathsTo(node, pick(h.ports, served[i])) {
			p := served[i][k]
			h.out[p][i] = path
			if path.Class < PHB && !h.directRDMA(node, h.ports[p]) {
				h.stageInMemory(p, i)
			}
		}
	}
	for p := range h.ports {
		h.relayThroughPeer(p)
	}
}

// stageInMemory sends what passes between a port and a GPU by way of the GPU's NUMA node.
func (h *hostClass) stageInMemory(p, i int) {
	cpu := h.g.Home(h.nodes[i])
	in := h.g.PathsTo(h.ports[p], []int{cpu})[0].then(h.g.PathsTo(cpu, h.nodes[i:i+1])[0])
	out := Path{From: h.nodes[i], Links: slices.Clone(in.Links), Class: in.Class, GBs: in.GBs}
	slices.Reverse(out.Links)
	h.in[p][i], h.out[p][i] = in, out
}

// directRDMA reports whether a port can reach a GPU's memory. A skeleton does
// not say, and is assumed to allow it.
func (h *hostClass) directRDMA(gpu, port int) bool {
	net := h.g.Nodes[port].source
	return h.g.Nodes[gpu].source.child("gpu").number("gdr", 1) != 0 && net.number("gdr", net.number("rdma", 1)) != 0
}

// relayThroughPeer lets GPUs send to a port by way of the GPU beside it (PXN).
func (h *hostClass) relayThroughPeer(p int) {
	near := slices.DeleteFunc(slices.Clone(h.out[p]), func(path Path) bool { return path.Class > P2C })
	if len(near) == 0 {
		return
	}
	best := slices.MinFunc(near, widestFirst)
	near = slices.DeleteFunc(near, func(path Path) bool { return widestFirst(path, best) != 0 })
	peer := slices.Index(h.nodes, near[p%len(near)].From) // ports that share GPUs take different ones
	if h.keepsOrder() && h.out[p][h.starts[p]].Class <= P2C {
		peer = h.starts[p]
	}
	for i, path := range h.out[p] {
		sameHost := h.g.Nodes[h.nodes[i]].Host == h.g.Nodes[h.nodes[peer]].Host
		if hop := h.between(i, peer); sameHost && hop.Class == NVL && (path.Class > PXN || path.GBs < h.out[p][peer].GBs) {
			h.out[p][i] = hop.then(h.out[p][peer])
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

// noPath is the arc that stands for every missing path. It has the least capacity
// there is, so the search keeps off it wherever it can.
func (g *Graph) noPath() int { return 2 * len(g.Links) }

// capacities gives each arc the bandwidth of the widest link on its wire.
func (g *Graph) capacities() []int64 {
	capacity := make([]int64, g.noPath()+1)
	capacity[g.noPath()] = 1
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
	return pack.Route{Uses: slices.Collect(g.uses(times, paths)), Penalty: penalty(paths)}
}

func penalty(paths []Path) (sum int) {
	for _, path := range paths {
		sum += int(path.Class) + len(path.Links)
		if path.Class == DIS {
			sum += 100
		}
	}
	return sum
}

func (g *Graph) uses(times int64, paths []Path) iter.Seq[pack.Use] {
	return func(yield func(pack.Use) bool) {
		for _, path := range paths {
			if path.Class == DIS && !yield(pack.Use{Link: g.noPath(), Weight: pack.Full}) {
				return
			}
			// Intel's root complex cuts a GPU's writes into small packets, which take 6/5 of the bandwidth.
			smallPackets := path.Class == PHB && g.Nodes[path.From].Kind == GPU && g.Nodes[g.Home(path.From)].source.get("vendor") == "GenuineIntel"
			for link, from := range g.crossings(path) {
				weight := times * pack.Full
				if smallPackets && g.Links[link].Kind == LinkPCI {
					weight = weight * 6 / 5
				}
				if !g.Links[link].Internal && !yield(pack.Use{Link: g.arc(link, from), Weight: weight}) {
					return
				}
			}
		}
	}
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
