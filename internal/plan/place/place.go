// Package place finds where a rank runs in its host's topology graph, and describes
// the rank and the host to the planner.
package place

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// Options are a rank's settings.
type Options struct {
	TopoFile string       // merged with what is detected
	Device   string       // a GPU index, a PCI bus id or numa:N; empty goes by CPU affinity
	Location string       // of the host, as a dotted path
	Log      *slog.Logger // nil discards
}

// Placement is where one rank runs.
type Placement struct {
	// CPUs is its affinity, or nil where the system does not tell.
	CPUs []int

	detected *graph.Graph
	file     *graph.Graph // nil without one
	nodeIDs  []string     // that it runs at
	pinned   bool
	location string
	log      *slog.Logger
}

var thisMachine = sync.OnceValue(func() *graph.Graph { return graph.Detect(os.DirFS("/")) })

// Find places this process. It fails only for a bad setting, with a
// *transport.SettingError.
func Find(o Options) (*Placement, error) {
	return find(o, thisMachine(), affinity())
}

func find(o Options, detected *graph.Graph, cpus []int) (*Placement, error) {
	p := &Placement{CPUs: cpus, detected: detected, log: o.Log}
	if p.log == nil {
		p.log = slog.New(slog.DiscardHandler)
	}
	var err error
	if p.location, err = plan.CleanLocation(o.Location); err != nil {
		return nil, &transport.SettingError{Name: "WEFT_LOCATION", Value: o.Location, Err: err}
	}
	if o.TopoFile != "" {
		if p.file, err = graph.ReadFile(o.TopoFile); err != nil {
			return nil, &transport.SettingError{Name: "WEFT_TOPO_FILE", Value: o.TopoFile, Err: err}
		}
	}
	g := p.merged(detected)
	g.Log(p.log)

	nodes, pinned := nodesByAffinity(g, cpus)
	if o.Device != "" {
		node, err := nodeAt(g, o.Device)
		if err != nil {
			return nil, &transport.SettingError{Name: "WEFT_DEVICE", Value: o.Device, Err: err}
		}
		nodes, pinned = []int{node}, true
	}
	for _, node := range nodes {
		p.nodeIDs = append(p.nodeIDs, g.Nodes[node].ID)
	}
	p.pinned = pinned
	p.log.Info("rank placed", "at", p.nodeIDs, "pinned", pinned)
	return p, nil
}

func (p *Placement) merged(detected *graph.Graph) *graph.Graph {
	if p.file == nil {
		return detected
	}
	return p.file.Merge(detected)
}

// nodesByAffinity returns the NUMA nodes that hold any of the CPUs. A rank that
// may run on all that have CPUs, or on none that is known, is not pinned.
func nodesByAffinity(g *graph.Graph, cpus []int) (nodes []int, pinned bool) {
	for _, node := range g.Of(graph.CPU) {
		if slices.ContainsFunc(g.Nodes[node].CPUs, func(cpu int) bool { return slices.Contains(cpus, cpu) }) {
			nodes = append(nodes, node)
		} else if len(g.Nodes[node].CPUs) > 0 {
			pinned = true
		}
	}
	if len(nodes) == 0 {
		return g.Of(graph.CPU), false
	}
	return nodes, pinned
}

func nodeAt(g *graph.Graph, device string) (int, error) {
	device = strings.ToLower(strings.TrimSpace(device))
	kind, what := graph.GPU, "GPU"
	device, numa := strings.CutPrefix(device, "numa:")
	if numa {
		kind, what = graph.CPU, "NUMA node"
	} else if strings.Contains(device, ".") && strings.Contains(device, ":") {
		return nodeAtBusID(g, device)
	}
	index, err := strconv.Atoi(device)
	if err != nil {
		return 0, errors.New("want a GPU index, a PCI bus id such as 0000:17:00.0, or numa:N")
	}
	var present []int
	for _, node := range g.Of(kind) {
		if g.Nodes[node].Index == index {
			return node, nil
		}
		present = append(present, g.Nodes[node].Index)
	}
	if len(present) == 0 {
		return 0, errors.New("this host has no GPU; use numa:N, or leave it unset to go by CPU affinity")
	}
	return 0, fmt.Errorf("this host has no such %s; it has %v", what, present)
}

// nodeAtBusID takes the domain as sysfs, nvidia-smi or lspci spells it.
func nodeAtBusID(g *graph.Graph, id string) (int, error) {
	for i, node := range g.Nodes {
		if node.BusID != "" && strings.TrimLeft(node.BusID, "0:") == strings.TrimLeft(id, "0:") {
			return i, nil
		}
	}
	return 0, errors.New("this host has no GPU, NIC or switch at that bus id; `weft topo` lists them")
}
