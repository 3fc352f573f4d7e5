package place

import (
	"slices"

	"github.com/weftccl/weft/graph"
)

// position returns where a node stands in the host's fastest ring through all
// its GPUs, or all its NUMA nodes. The order matters most between hosts, so the
// ring is one that enters by a port, if the host has any.
func position(g *graph.Graph, node int) int {
	if g.Nodes[node].Kind != graph.GPU {
		node = g.Home(node)
	}
	host := graph.Host{Graph: g, Seats: g.Of(g.Nodes[node].Kind)}
	if len(host.Seats) == 1 {
		return 0
	}
	local := slices.Index(host.Seats, node)
	for _, hosts := range [][]graph.Host{{host, host}, {host}} {
		if plan, err := graph.PlanRings(hosts, graph.PlanOptions{}); err == nil {
			return slices.Index(plan.Channels[0].Legs[0].Order, local)
		}
	}
	return local
}
