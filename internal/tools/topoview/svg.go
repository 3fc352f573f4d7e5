package topoview

import (
	"fmt"
	"math"
	"slices"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/svg"
)

// The picture runs from NUMA nodes on the left, through switches and NICs, to
// one column of GPUs and ports. The links between GPUs are to the right of that.
const (
	left, top           = 64, 96
	boxWidth, boxHeight = 136, 32
	columnStep, rowStep = boxWidth + 76, boxHeight + 8
)

var fabricColours = []string{"#2e8b3d", "#7a4fc2", "#0e8a9b", "#b8860b", "#b03a86"}

const cpuLinkColour = "#3a76c4"

// Fill is the colour of a node's box.
func Fill(n graph.Node) string {
	if n.Standby != "" {
		return "#f7f7f7"
	}
	return map[graph.Kind]string{
		graph.CPU: "#d6e6fb", graph.PCI: "#eceff3", graph.GPU: "#d5efcf",
		graph.NVSwitch: "#b5e0aa", graph.NIC: "#fdebcf", graph.Net: "#fbd9a5",
	}[n.Kind]
}

func (v *view) stroke(link int) string {
	switch kind := v.Links[link].Kind; {
	case v.bottleneck[link]:
		return svg.Alarm
	case kind == graph.LinkSys:
		return cpuLinkColour
	case kind == graph.LinkPCI, kind == graph.LinkNet:
		return svg.Grey
	}
	return fabricColours[0]
}

func thickness(gbs float64) float64 { return min(4.5, 1+math.Log2(1+gbs/12)*0.6) }

type picture struct {
	*view
	svg.Canvas
	x, y []int // of the middle of each box's left edge
	last int   // x of the last column
	next int   // y of the next free row
}

// SVG draws the graph.
func SVG(g *graph.Graph) []byte {
	p := &picture{view: newView(g), x: make([]int, len(g.Nodes)), y: make([]int, len(g.Nodes)), next: top}
	for _, cpu := range p.Of(graph.CPU) {
		p.layOut(cpu, left)
		p.next += rowStep / 2
	}
	for node, n := range g.Nodes {
		switch {
		case n.Kind == graph.GPU, n.Kind == graph.Net:
			p.x[node] = p.last
		case n.Kind == graph.NIC && !slices.ContainsFunc(p.children[node], func(c int) bool { return g.Nodes[c].Kind != graph.Net }):
			p.x[node] = max(p.x[node], p.last-min(1, len(p.children[node]))*columnStep)
		}
	}

	p.Text(20, 26, p.summary(), svg.Style{Size: 16, Bold: true})
	p.drawCPULinks()
	p.drawLegend(p.drawOtherLinks())
	for _, bottlenecks := range []bool{false, true} { // bottlenecks go on top
		for i := range g.Links {
			if p.isTree(i) && p.bottleneck[i] == bottlenecks {
				p.drawBranch(i)
			}
		}
	}
	for node, n := range g.Nodes {
		if n.Kind == graph.CPU || n.Up >= 0 {
			p.Box(p.x[node], p.y[node], boxWidth, boxHeight, Fill(n), Label(n), boxDetail(n))
		}
	}
	return p.SVG()
}

func boxDetail(n graph.Node) string {
	switch {
	case len(n.CPUs) > 0:
		return "CPUs " + human.Spans(n.CPUs)
	case n.Standby != "":
		return "unused"
	}
	return detail(n)
}

// layOut gives each leaf a row, and puts a parent level with the middle of its children.
func (p *picture) layOut(node, x int) {
	p.x[node] = x
	p.last = max(p.last, x)
	children := p.children[node]
	if len(children) == 0 {
		p.y[node] = p.next
		p.next += rowStep
		return
	}
	for _, child := range children {
		p.layOut(child, x+columnStep)
	}
	p.y[node] = (p.y[children[0]] + p.y[children[len(children)-1]]) / 2
}

func (p *picture) drawBranch(i int) {
	link := p.Links[i]
	from := p.x[link.From] + boxWidth
	p.Line(svg.Grey, 1.2, false, "M%d %dh14V%d", from, p.y[link.From], p.y[link.To])
	p.Line(p.stroke(i), thickness(link.GBs), link.Assumed, "M%d %dH%d", from+14, p.y[link.To], p.x[link.To])
	p.Text(p.x[link.To]-6, p.y[link.To]-10, human.GBs(link.GBs)+when(link.Assumed, "?"),
		svg.Style{Size: 11, Colour: when(p.bottleneck[i], svg.Alarm), Anchor: "end", Bold: p.bottleneck[i]})
}

func (p *picture) drawCPULinks() {
	speed, assumed := p.cpuLinks()
	if speed == "" {
		return
	}
	const bus = left - 40
	cpus := p.Of(graph.CPU)
	for i := 1; i < len(cpus); i++ {
		if p.Nodes[cpus[i-1]].Host != p.Nodes[cpus[i]].Host {
			continue
		}
		p.Line(cpuLinkColour, 2, assumed, "M%d %dH%dV%dH%d", left, p.y[cpus[i-1]], bus, p.y[cpus[i]], left)
		if speed != "" {
			p.Text(bus+6, (p.y[cpus[i-1]]+p.y[cpus[i]])/2, speed+when(assumed, "?"), svg.Style{Size: 11, Colour: cpuLinkColour})
			speed = ""
		}
	}
}

// drawOtherLinks draws the links outside the tree. There is no room to label
// each, so every kind and speed has a colour; it returns them in order.
func (p *picture) drawOtherLinks() (legend []string) {
	bar := p.last + boxWidth + 110 // x of the NVSwitch
	var onBar []int
	for _, link := range p.otherLinks {
		entry := fmt.Sprintf("%s, %s", KindName(link.Kind), human.GBs(link.GBs))
		if !slices.Contains(legend, entry) {
			legend = append(legend, entry)
		}
		colour := fabricColours[slices.Index(legend, entry)%len(fabricColours)]
		line := func(format string, args ...any) {
			p.Line(colour, thickness(link.GBs)*0.7, link.Assumed, format, args...)
		}
		x, y := p.x[link.From]+boxWidth, p.y[link.From]
		toX, toY := p.x[link.To]+boxWidth, p.y[link.To]
		switch p.Nodes[link.To].Kind {
		case graph.NVSwitch:
			line("M%d %dH%d", x, y, bar)
			p.Text(bar-6, y-10, human.GBs(link.GBs)+when(link.Assumed, "?"), svg.Style{Size: 11, Colour: colour, Anchor: "end"})
			onBar = append(onBar, y)
		case graph.CPU:
			line("M%d %dH%dV%dH%d", p.x[link.From], y+9, toX+7, toY+9, toX)
		default:
			bulge := max(x, toX) + 30 + int(math.Sqrt(math.Abs(float64(toY-y)))*9)
			line("M%d %dC%d %d %d %d %d %d", x, y, bulge, y, bulge, toY, toX, toY)
			p.Reach(max(x, toX)+(bulge-max(x, toX))*3/4, y)
		}
	}
	if len(onBar) > 0 {
		first, last := slices.Min(onBar), slices.Max(onBar)
		p.Box(bar, (first+last)/2, 76, last-first+boxHeight, Fill(graph.Node{Kind: graph.NVSwitch}), "NVSwitch", "")
	}
	return legend
}

func (p *picture) drawLegend(legend []string) {
	const y = 54
	x := 20
	entry := func(colour string, dashed bool, text string) {
		if colour != "" {
			p.Line(colour, 2.5, dashed, "M%d %dh22", x, y)
			x += 28
		}
		p.Text(x, y, text, svg.Style{Size: 11})
		x += svg.TextWidth(text, 11) + 12
	}
	entry("", false, "GB/s each way")
	entry(svg.Grey, false, "PCI or port")
	if len(p.Of(graph.CPU)) > 1 {
		entry(cpuLinkColour, false, "each pair of NUMA nodes")
	}
	for i, text := range legend {
		entry(fabricColours[i%len(fabricColours)], false, text)
	}
	if slices.Contains(p.bottleneck, true) {
		entry(svg.Alarm, false, "bottleneck")
	}
	if slices.ContainsFunc(p.Links, func(l graph.Link) bool { return l.Assumed }) {
		entry(svg.Grey, true, "assumed (?)")
	}
}
