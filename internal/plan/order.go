package plan

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/weftccl/weft/graph"
)

// maxSearchNodes keeps the search for a host's ring within a second.
const maxSearchNodes = 32

// guessNodes places a host's ranks that nobody pinned, as programs place themselves:
// local rank i takes the ith GPU that it sees. Without GPUs they are spread over
// the NUMA nodes.
func guessNodes(ranks []RankInfo, onHost []int) {
	for local, rank := range onHost {
		r := &ranks[rank]
		switch h := r.Hardware; {
		case r.Pinned || h == nil || h.Graph == nil:
		case len(h.GPUs) > 0:
			r.Node = uint16(h.GPUs[local%len(h.GPUs)])
			r.AtGPU = true
		default:
			r.Node = uint16(local * min(len(onHost), len(h.nodesOf(graph.CPU))) / len(onHost))
		}
	}
}

// orderRanks sorts a host's ranks along the fastest ring through their buffers. If
// they see different hardware, the first one's graph serves for all.
func orderRanks(ranks []RankInfo, onHost []int, severalHosts bool) {
	place := func(rank int) int { return int(ranks[rank].Node) }
	if h := ranks[onHost[0]].Hardware; h != nil && h.Graph != nil {
		var nodes []int
		for _, rank := range onHost {
			if node := h.buffers(&ranks[rank]); node >= 0 && !slices.Contains(nodes, node) {
				nodes = append(nodes, node)
			}
		}
		order := h.nodeOrder(nodes, severalHosts)
		place = func(rank int) int { return slices.Index(order, h.buffers(&ranks[rank])) }
	}
	slices.SortStableFunc(onHost, func(a, b int) int { return cmp.Compare(place(a), place(b)) })
}

// buffers returns the node that holds r's buffers, or -1. That is a GPU only for a
// rank that was pinned to one.
func (h *Hardware) buffers(r *RankInfo) int {
	node := h.node(r)
	if node >= 0 && !r.Pinned {
		return h.Graph.Home(node)
	}
	return node
}

// nodeOrder returns nodes in the order of the fastest ring through them, which between
// hosts enters by a port. Each list of nodes is searched once, for all the hosts and
// communicators that have it.
func (h *Hardware) nodeOrder(nodes []int, severalHosts bool) []int {
	if len(nodes) < 2 || len(nodes) > maxSearchNodes {
		return nodes
	}
	key := fmt.Sprint(nodes, severalHosts)
	if known, ok := h.orders.Load(key); ok {
		return known.([]int)
	}
	hosts := []graph.Host{{Graph: h.Graph, Seats: nodes}}
	if severalHosts {
		hosts = append(hosts, hosts[0])
	}
	order := slices.Clone(nodes)
	// It fails only for a graph with no port, and then any order is as good.
	if rings, err := graph.PlanRings(hosts, graph.PlanOptions{Channels: 1}); err == nil && len(rings.Channels) > 0 {
		for i, seat := range rings.Channels[0].Legs[0].Order {
			order[i] = nodes[seat]
		}
	}
	h.orders.Store(key, order)
	return order
}
