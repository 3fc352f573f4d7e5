package graph

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weftccl/weft/graph/internal/pack"
)

// site is one sort of host: where its ranks are, and the paths that join them.
type site struct {
	g     *Graph
	seats []int
	hosts int // in the job

	stops []int   // the nodes that have ranks
	ranks [][]int // at each stop
	ports []int   // none in a job of one host
	rails []string

	hop     [][]Path // from stop to stop
	in, out [][]Path // by port, then stop

	// What the search found.
	segments   []segment
	bound      int64
	boundLinks []int
}

// segment is a leg with the bandwidth that is set aside for it.
type segment struct {
	leg     *Leg
	rate    int64
	in, out string // rails
}

// maxPorts is how many of a host's fastest ports the search looks at.
const maxPorts = 64

func newSite(host Host, hosts int) (*site, error) {
	g := host.Graph
	if g == nil || len(host.Seats) == 0 {
		return nil, errors.New("it needs a graph and at least one rank")
	}
	s := &site{g: g, seats: host.Seats, hosts: hosts}
	for rank, seat := range host.Seats {
		if seat < 0 || seat >= len(g.Nodes) || g.Nodes[seat].Kind != GPU && g.Nodes[seat].Kind != CPU {
			return nil, fmt.Errorf("rank %d is at node %d, which is no GPU or NUMA node", rank, seat)
		}
		stop := slices.Index(s.stops, seat)
		if stop < 0 {
			stop, s.stops, s.ranks = len(s.stops), append(s.stops, seat), append(s.ranks, nil)
		}
		s.ranks[stop] = append(s.ranks[stop], rank)
	}
	if hosts > 1 {
		if s.ports = g.usablePorts(); len(s.ports) == 0 {
			return nil, errors.New("it has no NIC or network port, so it cannot reach other hosts")
		}
	}
	s.findPaths()
	return s, nil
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

func (s *site) findPaths() {
	pick := func(paths []Path, nodes []int) []Path {
		picked := make([]Path, len(nodes))
		for i, node := range nodes {
			picked[i] = paths[node]
		}
		return picked
	}
	s.out = make([][]Path, len(s.ports))
	for _, stop := range s.stops {
		paths := s.g.Paths(stop)
		s.hop = append(s.hop, pick(paths, s.stops))
		for p, port := range s.ports {
			s.out[p] = append(s.out[p], paths[port])
		}
	}
	fromCPU := map[int][]Path{}
	for p, port := range s.ports {
		fromPort := s.g.Paths(port)
		s.in = append(s.in, pick(fromPort, s.stops))
		for i, stop := range s.stops {
			if s.out[p][i].Class >= PHB || s.directRDMA(stop, port) {
				continue
			}
			// The data stops in host memory on its way.
			cpu := s.g.Home(stop)
			if fromCPU[cpu] == nil {
				fromCPU[cpu] = s.g.Paths(cpu)
			}
			s.in[p][i] = fromPort[cpu].then(fromCPU[cpu][stop])
			s.out[p][i] = s.in[p][i].reversed(stop)
		}
		s.relayThroughPeer(p)
	}
}

// directRDMA reports whether a port can reach a GPU's memory. A skeleton does
// not say, and is given the benefit of the doubt.
func (s *site) directRDMA(gpu, port int) bool {
	net := s.g.Nodes[port].source
	return s.g.Nodes[gpu].source.child("gpu").number("gdr", 1) != 0 && net.number("gdr", net.number("rdma", 1)) != 0
}

// relayThroughPeer lets GPUs send to a port by way of the GPU beside it (PXN).
func (s *site) relayThroughPeer(p int) {
	var beside []int
	for i, path := range s.out[p] {
		if path.Class > P2C {
			continue
		}
		if len(beside) > 0 {
			best := s.out[p][beside[0]]
			switch cmp.Or(cmp.Compare(best.GBs, path.GBs), cmp.Compare(path.Class, best.Class)) {
			case 1:
				continue
			case -1:
				beside = nil
			}
		}
		beside = append(beside, i)
	}
	if len(beside) == 0 {
		return
	}
	peer := beside[p%len(beside)]
	for i, path := range s.out[p] {
		if s.hop[i][peer].Class == NVL && (path.Class > PXN || path.GBs < s.out[p][peer].GBs) {
			s.out[p][i] = s.hop[i][peer].then(s.out[p][peer])
			s.out[p][i].Class = PXN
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
func (g *Graph) crossings(path Path) func(func(link, from int) bool) {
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
		// Intel's root complex cuts a GPU's writes into small packets.
		taxed := path.Class == PHB && g.Nodes[path.From].Kind == GPU && isIntel(g.Nodes[g.Home(path.From)].source)
		for link, from := range g.crossings(path) {
			weight := times * pack.Full
			if taxed && g.Links[link].Kind == LinkPCI {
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
func nameRails(sites []*site) {
	names, most := map[string]bool{}, 0
	for _, s := range sites {
		most = max(most, len(s.ports))
		for _, port := range s.ports {
			names[s.g.Nodes[port].ID] = true
		}
	}
	for _, s := range sites {
		for p, port := range s.ports {
			node, rail := &s.g.Nodes[port], fmt.Sprint("port ", p)
			if id := node.source.number("rail", -1); id >= 0 {
				rail = fmt.Sprint("rail ", id, " plane ", node.source.get("plane"))
			} else if len(names) == most {
				rail = node.ID
			}
			s.rails = append(s.rails, rail)
		}
	}
}
