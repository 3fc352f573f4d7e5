package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
)

// GPUOptions are a rank's settings for the ways out of its GPU.
type GPUOptions struct {
	P2PDisable bool
	GDRLevel   string // the name of a [graph.Class]; empty for the default
}

// PathKind is a way for data to leave a GPU.
type PathKind string

// The first two are within a host, and the others between hosts.
const (
	Peer      PathKind = "peer"      // one GPU reaches the other's memory
	Pinned    PathKind = "pinned"    // copies through pinned shared memory
	GPUDirect PathKind = "gpudirect" // the adapter reaches the GPU's memory
	Staged    PathKind = "staged"    // copies between the GPU and the transport's host memory
)

// GPUPath is the path to try. Where a trial of Peer or GPUDirect fails, Pinned or Staged is left.
type GPUPath struct {
	Kind PathKind `json:"path"`
	Why  string   `json:"why"`

	Assumed bool `json:"assumed,omitempty"` // the graph lacks a GPU or an adapter, which is worth logging
}

// gpuNode finds a GPU by its bus id or its node's ID, or returns -1. The graph may be nil.
func gpuNode(g *graph.Graph, id string) int {
	if g == nil {
		return -1
	}
	return slices.IndexFunc(g.Nodes, func(n graph.Node) bool {
		return n.Kind == graph.GPU && (n.ID == id || n.BusID != "" && strings.EqualFold(n.BusID, id))
	})
}

// Between gives the path between two GPUs of one host, named by their bus ids.
func (o GPUOptions) Between(g *graph.Graph, a, b string) GPUPath {
	from, to := gpuNode(g, a), gpuNode(g, b)
	switch {
	case o.P2PDisable:
		return GPUPath{Kind: Pinned, Why: "WEFT_P2P_DISABLE is set"}
	case a == b:
		return GPUPath{Kind: Peer, Why: "the ranks share one GPU"}
	case from < 0 || to < 0:
		return GPUPath{Kind: Peer, Why: "the topology lacks a GPU, so a trial decides", Assumed: true}
	}
	// Peer access between NUMA nodes is slow. But sysfs shows no NVLinks, and it would
	// cost far more to pass one over.
	class := g.PathsTo(from, []int{to})[0].Class
	switch showsNVLinks := slices.ContainsFunc(g.Links, func(l graph.Link) bool { return l.Kind == graph.LinkNVLink }); {
	case class < graph.SYS:
		return GPUPath{Kind: Peer, Why: fmt.Sprintf("the GPUs are %v apart", class)}
	case showsNVLinks:
		return GPUPath{Kind: Pinned, Why: "the GPUs are SYS apart, and no NVLink joins them"}
	}
	return GPUPath{Kind: Peer, Why: "the GPUs are SYS apart, but may have NVLinks that the topology does not show"}
}

// ToNetwork gives the path between a GPU and some of its host's ports, of which the
// furthest decides. Without ports it takes those near the GPU.
func (o GPUOptions) ToNetwork(h *Hardware, busID string, ports []Port) GPUPath {
	if h == nil || !h.RDMA || len(h.Ports) == 0 {
		return GPUPath{Kind: Staged, Why: "the network has no RDMA"}
	}
	gpu := gpuNode(h.Graph, busID)
	if len(ports) == 0 {
		ports = h.portsNear(gpu)
	}
	distance, why, assumed := furthest(h.Graph, gpu, ports)
	path := GPUPath{Kind: GPUDirect, Assumed: assumed}
	level, relation := o.gdrLevel(), "within"
	if distance > level {
		path.Kind, relation = Staged, "beyond"
	}
	path.Why = fmt.Sprintf("%s, %s WEFT_NET_GDR_LEVEL=%v", why, relation, level)
	return path
}

// gdrLevel has NCCL's default: no further than PCI switches, unless the CPU is on C2C.
func (o GPUOptions) gdrLevel() graph.Class {
	for class := range graph.DIS {
		if class.String() == o.GDRLevel {
			return class
		}
	}
	return graph.P2C
}

func (h *Hardware) portsNear(node int) (ports []Port) {
	if node < 0 {
		return h.Ports
	}
	for i, reach := range Reach(h.Graph, h.Ports, []int{node}) {
		if reach.Near {
			ports = append(ports, h.Ports[i])
		}
	}
	return ports
}

// furthest returns the greatest distance from a GPU to any of some ports, and says it in words.
func furthest(g *graph.Graph, gpu int, ports []Port) (distance graph.Class, why string, assumed bool) {
	if gpu < 0 {
		return graph.SYS, "the topology lacks the GPU, which counts as SYS", true
	}
	at := portNodes(g, ports)
	for i, way := range approaches(g, gpu, at) {
		if at[i] < 0 || !ports[i].Placed {
			return graph.SYS, fmt.Sprintf("the topology does not place %v, which counts as SYS", ports[i]), true
		}
		if way.class > distance {
			distance, why = way.class, fmt.Sprintf("%v is %v away", ports[i], way.class)
		}
	}
	return distance, why, false
}
