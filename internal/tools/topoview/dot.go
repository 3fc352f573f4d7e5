package topoview

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
)

var dotEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;", "<", "&lt;", ">", "&gt;")

// DOT describes the graph for Graphviz.
func DOT(g *graph.Graph) []byte {
	v := newView(g)
	var out bytes.Buffer
	out.WriteString("graph topology {\n  rankdir=LR;\n  node [shape=box, style=\"rounded,filled\", fontname=Helvetica];\n" +
		"  edge [fontname=Helvetica, fontsize=11];\n")
	for i, n := range g.Nodes {
		fmt.Fprintf(&out, "  n%d [label=\"%s\\n%s\", fillcolor=%q];\n", i, dotEscaper.Replace(Label(n)), dotEscaper.Replace(detail(n)), Fill(n))
	}
	for i, link := range g.Links {
		fmt.Fprintf(&out, "  n%d -- n%d [label=\"%s GB/s%s%s\", color=%q%s%s];\n", link.From, link.To,
			human.GBs(link.GBs), when(link.Assumed, ", assumed"), when(v.bottleneck[i], ", bottleneck"), v.stroke(i),
			when(link.Assumed, ", style=dashed"), when(!v.isTree(i) && g.Nodes[link.To].Kind != graph.NVSwitch, ", constraint=false"))
	}
	out.WriteString("}\n")
	return out.Bytes()
}
