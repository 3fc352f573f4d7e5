package place

import (
	"slices"

	"github.com/weftccl/weft/graph"
)

// position returns where a node stands in the host's ring.
func position(g *graph.Graph, seat int) int {
	if g.Nodes[seat].Kind != graph.GPU {
		seat = g.Home(seat)
	}
	return slices.Index(g.Of(g.Nodes[seat].Kind), seat)
}
