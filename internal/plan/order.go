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
	locals := localRanks(ranks, onHost)
	launched := slices.Max(locals) + 1
	for i, rank := range onHost {
		r := &ranks[rank]
		switch h := r.Hardware; {
		case r.Pinned || h == nil || h.Graph == nil:
		case len(h.GPUs) > 0:
			r.Node = uint16(h.GPUs[locals[i]%len(h.GPUs)])
			r.AtGPU = true
		default:
			r.Node = uint16(locals[i] * min(launched, len(h.nodesOf(graph.CPU))) / launched)
		}
	}
}

// localRanks returns the launcher's numbers for a host's ranks, which hold for a job
// of only some of its processes too. If any two are equal, it counts the ranks.
func localRanks(ranks []RankInfo, onHost []int) []int {
	locals := make([]int, len(onHost))
	for i, rank := range onHost {
		locals[i] = int(ranks[rank].LocalRank)
	}
	if len(slices.Compact(slices.Sorted(slices.Values(locals)))) < len(locals) {
		for i := range locals {
			locals[i] = i
		}
	}
	return locals
}

// orderRanks sorts a host's ranks along the fastest ring through their NUMA nodes, which
// hold their buffers. Those of one node that are pinned to GPUs follow the fastest ring
// through those. If the ranks see different hardware, the first one's graph serves for all.
func orderRanks(ranks []RankInfo, onHost []int, severalHosts bool) {
	h := ranks[onHost[0]].Hardware
	if h == nil || h.Graph == nil {
		slices.SortStableFunc(onHost, func(a, b int) int { return cmp.Compare(ranks[a].Node, ranks[b].Node) })
		return
	}
	sortAlong := func(nodeOf func(*RankInfo) int) {
		var nodes []int
		for _, rank := range onHost {
			if node := nodeOf(&ranks[rank]); node >= 0 && !slices.Contains(nodes, node) {
				nodes = append(nodes, node)
			}
		}
		order := h.nodeOrder(nodes, severalHosts)
		place := func(rank int) int { return slices.Index(order, nodeOf(&ranks[rank])) }
		slices.SortStableFunc(onHost, func(a, b int) int { return cmp.Compare(place(a), place(b)) })
	}
	sortAlong(h.pinnedGPU)
	sortAlong(h.home)
}

// pinnedGPU returns the GPU that r was pinned to, or -1.
func (h *Hardware) pinnedGPU(r *RankInfo) int {
	if !r.Pinned || !r.AtGPU {
		return -1
	}
	return h.node(r)
}

// home returns r's NUMA node, or -1.
func (h *Hardware) home(r *RankInfo) int {
	if node := h.node(r); node >= 0 {
		return h.Graph.Home(node)
	}
	return -1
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
