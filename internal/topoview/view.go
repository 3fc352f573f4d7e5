package topoview

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/weftccl/weft/graph"
)

// view is a graph with what all the formats want to know about it.
type view struct {
	*graph.Graph
	children [][]int   // in the PCI tree
	demand   []float64 // the most that the devices at and below a node can send up
	narrow   []bool    // by link: it is slower than one device behind it
}

func newView(g *graph.Graph) *view {
	v := &view{
		Graph: g, children: make([][]int, len(g.Nodes)),
		demand: make([]float64, len(g.Nodes)), narrow: make([]bool, len(g.Links)),
	}
	fastest := make([]float64, len(g.Nodes))
	for node, n := range slices.Backward(g.Nodes) {
		if n.Up < 0 {
			continue
		}
		up := g.Links[n.Up]
		v.children[up.From] = append(v.children[up.From], node)
		slices.Reverse(v.children[node])
		switch {
		case n.Standby != "":
			continue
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
		v.narrow[n.Up] = limit < 0.95*fastest[node]
		v.demand[up.From] += min(limit, v.demand[node])
		fastest[up.From] = max(fastest[up.From], min(limit, fastest[node]))
	}
	for node, n := range g.Nodes {
		if n.Up < 0 {
			slices.Reverse(v.children[node])
		}
	}
	return v
}

// isTree reports whether a link is the one that a node hangs from.
func (v *view) isTree(link int) bool { return v.Nodes[v.Links[link].To].Up == link }

// detail is what is worth saying of a node after its label.
func detail(n graph.Node) string {
	var parts []string
	switch n.Kind {
	case graph.CPU:
		parts = []string{n.Name}
		if len(n.CPUs) > 0 {
			parts = append(parts, "CPUs "+Spans(n.CPUs))
		}
	case graph.GPU, graph.NVSwitch:
		parts = []string{n.BusID, n.Name}
	case graph.Net:
		if n.RDMA {
			parts = []string{"RDMA"}
		}
		if n.Standby != "" {
			parts = append(parts, "unused: "+n.Standby)
		}
	default:
		parts = []string{n.Name}
	}
	return Printable(strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), ", "))
}

// Spans shortens numbers that count up or down, as in "0-3,8,7-5".
func Spans(numbers []int) string {
	var spans []string
	for i := 0; i < len(numbers); {
		end := i + 1
		if end < len(numbers) && (numbers[end] == numbers[i]+1 || numbers[end] == numbers[i]-1) {
			for step := numbers[end] - numbers[i]; end < len(numbers) && numbers[end] == numbers[end-1]+step; {
				end++
			}
			spans = append(spans, fmt.Sprintf("%d-%d", numbers[i], numbers[end-1]))
		} else {
			spans = append(spans, strconv.Itoa(numbers[i]))
		}
		i = end
	}
	const most = 8
	if len(spans) > most {
		return fmt.Sprintf("%s,... (%d)", strings.Join(spans[:most/2], ","), len(numbers))
	}
	return strings.Join(spans, ",")
}

// Number prints a bandwidth to five significant digits.
func Number(gbs float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(gbs, 'g', 5, 64), 64) // it reads its own output
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// Printable keeps text from a file from steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// Count writes a number with its noun, as in "1 GPU" and "8 GPUs".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func (v *view) summary() string {
	return strings.Join([]string{
		Count(len(v.Of(graph.CPU)), "NUMA node"), Count(len(v.Of(graph.GPU)), "GPU"),
		Count(len(v.Of(graph.NIC)), "NIC"), Count(len(v.Of(graph.Net)), "port"),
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
			speeds, assumed = append(speeds, link.GBs), assumed || link.Assumed
		}
	}
	if len(speeds) == 0 {
		return "", false
	}
	text = Number(slices.Min(speeds))
	if slices.Max(speeds) > slices.Min(speeds) {
		text += " to " + Number(slices.Max(speeds))
	}
	return text, assumed
}
