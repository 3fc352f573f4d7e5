// Package topoview shows a topology graph as text, JSON, DOT and SVG.
package topoview

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
)

// view is a graph with what all the formats want to know about it.
type view struct {
	*graph.Graph
	children   [][]int      // in the PCI tree
	demand     []float64    // the most that the devices at and below a node can send up
	bottleneck []bool       // by link: it is slower than one device behind it
	otherLinks []graph.Link // those outside the PCI tree, less those between NUMA nodes
}

func newView(g *graph.Graph) *view {
	v := &view{
		Graph: g, children: make([][]int, len(g.Nodes)),
		demand: make([]float64, len(g.Nodes)), bottleneck: make([]bool, len(g.Links)),
	}
	for i, link := range g.Links {
		if v.isTree(i) {
			v.children[link.From] = append(v.children[link.From], link.To)
		} else if link.Kind != graph.LinkSys {
			v.otherLinks = append(v.otherLinks, link)
		}
	}
	fastest := make([]float64, len(g.Nodes)) // the most that one device at or below a node can send up
	for node, n := range slices.Backward(g.Nodes) {
		if n.Up < 0 || n.Standby != "" {
			continue
		}
		up := g.Links[n.Up]
		switch {
		case n.Kind == graph.NIC && v.demand[node] > 0:
			fastest[node] = v.demand[node] // a card's ports are meant to run together
		case n.Kind == graph.GPU, n.Kind == graph.NIC, n.Kind == graph.Net:
			v.demand[node], fastest[node] = up.GBs, up.GBs
		}
		limit := up.GBs
		if up.Internal {
			limit = v.demand[node]
		}
		// PCI figures are net of overhead and port speeds are not: 24 does carry 200 Gbit/s.
		v.bottleneck[n.Up] = limit < 0.95*fastest[node]
		v.demand[up.From] += min(limit, v.demand[node])
		fastest[up.From] = max(fastest[up.From], min(limit, fastest[node]))
	}
	return v
}

// isTree reports whether a link is the one that a node hangs from.
func (v *view) isTree(link int) bool { return v.Nodes[v.Links[link].To].Up == link }

// Label names a node for people, such as "GPU 3" or "mlx5_0". In an NVLink domain,
// that of host 1 is "GPU 3@1".
func Label(n graph.Node) string {
	return labelOnHost(n) + when(n.Host > 0 && n.Kind != graph.Net, fmt.Sprint("@", n.Host)) // a port's ID has it
}

func labelOnHost(n graph.Node) string {
	switch n.Kind {
	case graph.CPU:
		return fmt.Sprint("NUMA ", n.Index)
	case graph.GPU:
		return fmt.Sprint("GPU ", n.Index)
	case graph.NVSwitch:
		return "NVSwitch"
	case graph.NIC:
		return "NIC " + human.Printable(n.BusID)
	case graph.Net:
		return human.Printable(cmp.Or(n.ID[len("net:"):], fmt.Sprint("port ", n.Index)))
	default:
		return "PCI " + human.Printable(n.BusID)
	}
}

// detail is what is worth saying of a node after its label.
func detail(n graph.Node) string {
	parts := []string{
		when(n.Kind == graph.GPU || n.Kind == graph.NVSwitch, n.BusID),
		when(n.Kind != graph.Net, n.Name),
		when(len(n.CPUs) > 0, "CPUs "+human.Spans(n.CPUs)),
		when(n.RDMA, "RDMA"),
		when(n.Standby != "", "unused: "+n.Standby),
	}
	return human.Printable(strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), ", "))
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func (v *view) summary() string {
	hosts := 1 + slices.MaxFunc(v.Nodes, func(a, b graph.Node) int { return a.Host - b.Host }).Host
	return when(hosts > 1, fmt.Sprintf("An NVLink domain of %d hosts: ", hosts)) + strings.Join([]string{
		human.Count(len(v.Of(graph.CPU)), "NUMA node"), human.Count(len(v.Of(graph.GPU)), "GPU"),
		human.Count(len(v.Of(graph.NIC)), "NIC"), human.Count(len(v.Of(graph.Net)), "port"),
	}, ", ")
}

// KindName is how people write a kind of link.
func KindName(kind graph.LinkKind) string {
	return map[graph.LinkKind]string{
		graph.LinkPCI: "PCI", graph.LinkNet: "port", graph.LinkNVLink: "NVLink",
		graph.LinkXGMI: "xGMI", graph.LinkC2C: "C2C", graph.LinkSys: "CPU link",
	}[kind]
}

// cpuLinks describes the links between NUMA nodes, which are all alike on any
// real machine, or gives "" if there are none.
func (v *view) cpuLinks() (text string, assumed bool) {
	var speeds []float64
	for _, link := range v.Links {
		if link.Kind == graph.LinkSys {
			speeds = append(speeds, link.GBs)
			assumed = assumed || link.Assumed
		}
	}
	if len(speeds) == 0 {
		return "", false
	}
	text = human.GBs(slices.Min(speeds))
	if slices.Max(speeds) > slices.Min(speeds) {
		text += " to " + human.GBs(slices.Max(speeds))
	}
	return text, assumed
}
