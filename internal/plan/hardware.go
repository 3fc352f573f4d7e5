package plan

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weftccl/weft/graph"
)

// Hardware is a kind of host, as a rank sees it. All the ranks that see the same
// share one value, which is read-only.
type Hardware struct {
	// Graph may be nil. Ranks are then ordered by the numbers of their nodes.
	Graph *graph.Graph `json:"-"`

	// GPUs are those that the rank may use, in its order, as indexes into Graph.Of(graph.GPU).
	GPUs []int

	// Transport is the best that reaches other hosts, and Ports are its devices in use.
	Transport string
	Ports     []Port
	RDMA      bool // the transport moves data without the processor

	listNodes sync.Once
	nodes     map[graph.Kind][]int
	orders    sync.Map // see nodeOrder
}

// Port is an interface, or a port of an RDMA adapter.
type Port struct {
	Name   string
	Number int    // on an RDMA adapter, from 1
	MBs    uint32 // that it can carry to its own NUMA node's memory, each way

	Placed  bool // a PCI function or a topology file says where it is
	Assumed bool // its speed is a default
}

func (p Port) String() string {
	if p.Number > 1 {
		return fmt.Sprint(p.Name, ":", p.Number)
	}
	return p.Name
}

// trusted reports whether shares can go by p's speed. A virtual interface claims
// one that has nothing to do with the network behind it.
func (p Port) trusted() bool { return p.Placed && !p.Assumed }

const (
	// MaxPorts is how many ports of a host a plan uses: one for each bit of a set.
	MaxPorts = 64

	// maxGraphBytes is ten times the XML of the largest real host.
	maxGraphBytes = 512 << 10
)

// ID is equal for hosts that are alike. It leaves out bus ids and serial numbers,
// which differ between the hosts of one cluster.
func (h *Hardware) ID() uint64 {
	sum := sha256.New()
	fmt.Fprintf(sum, "%v %q %v %#v", h.GPUs, h.Transport, h.RDMA, h.Ports)
	if h.Graph != nil {
		for _, n := range h.Graph.Nodes {
			fmt.Fprintln(sum, n.Kind, n.Index)
		}
		for _, l := range h.Graph.Links {
			fmt.Fprintln(sum, l.From, l.To, l.Kind, l.GBs)
		}
	}
	return binary.LittleEndian.Uint64(sum.Sum(nil))
}

// Encode returns what DecodeHardware reads: a line of JSON, and then the graph's XML
// if that is wanted and not too long.
func (h *Hardware) Encode(withGraph bool) []byte {
	line, _ := json.Marshal(h) // it holds only strings and integers
	var xml bytes.Buffer
	if withGraph && h.Graph != nil && (h.Graph.WriteXML(&xml) != nil || xml.Len() > maxGraphBytes) {
		xml.Reset()
	}
	return slices.Concat(line, []byte("\n"), xml.Bytes())
}

// DecodeHardware reads what a peer encoded.
func DecodeHardware(b []byte) (*Hardware, error) {
	line, xml, _ := bytes.Cut(b, []byte("\n"))
	if max(len(line), len(xml)) > maxGraphBytes {
		return nil, fmt.Errorf("the description of its host has %d bytes, which is too long", len(b))
	}
	h := new(Hardware)
	if err := json.Unmarshal(line, h); err != nil {
		return nil, fmt.Errorf("the description of its host: %w", err)
	}
	if len(h.Ports) > MaxPorts || slices.ContainsFunc(h.Ports, func(p Port) bool { return p.MBs == 0 }) {
		return nil, errors.New("the description of its host has too many ports, or one with no speed")
	}
	if len(xml) > 0 {
		// Every rank reads the same bytes, so all go without a graph that is unreadable.
		h.Graph, _ = graph.ReadXML("a peer's topology", bytes.NewReader(xml))
	}
	return h, nil
}

// Pin places r at some nodes of the graph: a GPU, any other device, or NUMA nodes.
func (h *Hardware) Pin(r *RankInfo, nodes []int) {
	g, node := h.Graph, nodes[0]
	if g.Nodes[node].Kind != graph.GPU {
		node = g.Home(node)
	}
	r.Pinned = true
	r.AtGPU = g.Nodes[node].Kind == graph.GPU
	r.Node = uint16(slices.Index(g.Of(g.Nodes[node].Kind), node))
	r.Near = h.nearPorts(nodes)
}

// node finds r's GPU or NUMA node in the graph, or returns -1.
func (h *Hardware) node(r *RankInfo) int {
	if h.Graph == nil {
		return -1
	}
	kind := graph.CPU
	if r.AtGPU {
		kind = graph.GPU
	}
	if nodes := h.nodesOf(kind); int(r.Node) < len(nodes) {
		return nodes[r.Node]
	}
	return -1
}

// nodesOf lists the GPUs or the NUMA nodes. It saves going through the graph for each rank.
func (h *Hardware) nodesOf(kind graph.Kind) []int {
	h.listNodes.Do(func() {
		h.nodes = map[graph.Kind][]int{graph.CPU: h.Graph.Of(graph.CPU), graph.GPU: h.Graph.Of(graph.GPU)}
	})
	return h.nodes[kind]
}

// PortNode finds a port in a graph, or returns -1. A skeleton names no ports, and
// its NICs stand for them.
func PortNode(g *graph.Graph, p Port) int { return portNodes(g, []Port{p})[0] }

// portNodes is PortNode for several ports, in one pass over the graph.
func portNodes(g *graph.Graph, ports []Port) []int {
	at := slices.Repeat([]int{-1}, len(ports))
	for node := range g.Nodes {
		n := &g.Nodes[node]
		if n.Kind != graph.Net && n.Kind != graph.NIC {
			continue
		}
		for i, p := range ports {
			if at[i] < 0 && (n.Kind == graph.Net && n.Name == p.Name && n.Port == p.Number || n.ID == p.Name) {
				at[i] = node
			}
		}
	}
	return at
}

// nearPorts returns the set of ports that ranks at the given nodes should use.
func (h *Hardware) nearPorts(nodes []int) (set uint64) {
	for i, r := range Reach(h.Graph, h.Ports, nodes) {
		if r.Near {
			set |= 1 << i
		}
	}
	return set
}
