package planview

import (
	"fmt"
	"io"
	"strconv"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/tools/svg"
	"github.com/weftccl/weft/internal/tools/topoview"
)

const (
	margin             = 20
	rowStep, boxHeight = 30, 22
	rankWidth, gap     = 30, 14
	drawnTreeHosts     = 32
)

var (
	heading = svg.Style{Size: 14, Bold: true}
	plain   = svg.Style{Size: 11}
	faint   = svg.Style{Size: 11, Colour: svg.Grey}
)

type picture struct {
	*Report
	svg.Canvas
	y int // of the next row
}

// WriteSVG draws each channel through the first hosts, the trees of hosts, and
// the table of algorithms.
func (r *Report) WriteSVG(w io.Writer) error {
	p := &picture{Report: r, y: 28}
	p.line(r.title(), svg.Style{Size: 16, Bold: true})
	p.drawChannels(r.rings, true, total(r.rings, "ring"), "The bound is set by "+r.bound(r.rings)+".")
	p.drawChannels(r.trees, false, total(r.trees, "tree"), r.treeShape())
	if len(r.hosts) > 1 {
		p.drawHostTrees()
	}
	p.y += gap
	p.line("Allreduce on host memory (times are a model's)", heading)
	for _, c := range r.choices {
		for i, cell := range []string{human.Size(c.bytes).String(), c.estimates[0].Algo, human.Duration(c.estimates[0].Time)} {
			p.Text(margin+100*i, p.y, cell, plain)
		}
		p.Text(margin+300, p.y, c.why, faint)
		p.y += 18
	}
	p.y += gap
	for _, note := range r.notes {
		p.line(note, faint)
	}
	_, err := w.Write(p.SVG())
	return err
}

func (p *picture) line(text string, style svg.Style) {
	p.Text(margin, p.y, text, style)
	p.y += style.Size + 9
}

func (p *picture) drawChannels(channels *graph.Plan, isRing bool, title, subtitle string) {
	p.y += gap
	p.line(title, heading)
	p.line(subtitle, faint)
	p.y += 6
	shown := p.shownHosts()
	for _, c := range channels.Channels {
		p.Text(margin, p.y, human.GBs(c.GBs)+" GB/s", plain)
		start := margin + 90
		x := start
		for host, leg := range c.Legs[:shown] {
			x = p.drawLeg(x, host, leg, isRing)
			if host < shown-1 && isRing {
				p.arrow(x, 3*gap, true)
			}
			x += 3 * gap
		}
		switch end := x - 3*gap; {
		case isRing && shown < len(p.hosts):
			p.arrow(end, 3*gap, true)
			p.Text(x+4, p.y, human.Count(len(p.hosts)-shown, "more host"), faint)
		case isRing:
			p.Line(svg.Grey, 1, len(p.hosts) > 1, "M%d %dh8v15H%dv-15", end, p.y, start-gap)
			p.arrow(start-gap, gap, false)
		}
		p.y += rowStep
	}
}

// drawLeg returns where it ends.
func (p *picture) drawLeg(x, host int, leg *graph.Leg, isRing bool) int {
	g := p.hosts[host].Graph
	start := x
	box := func(node graph.Node, text string, width int) {
		if x > start {
			p.arrow(x, gap, false)
			x += gap
		}
		p.Box(x, p.y, width, boxHeight, topoview.Fill(node), text, "")
		x += width
	}
	portWidth := 0
	for _, c := range p.rings.Channels {
		if port := c.Legs[host].In; port >= 0 {
			portWidth = max(portWidth, min(140, svg.TextWidth(topoview.Label(g.Nodes[port]), 11)+16))
		}
	}
	if leg.In >= 0 {
		box(g.Nodes[leg.In], topoview.Label(g.Nodes[leg.In]), portWidth)
	}
	node := g.Nodes[p.hosts[host].Seats[0]]
	ranks := p.jobRanks(host, leg)
	if len(ranks) > longestLeg {
		box(node, rankList(ranks), 300)
	} else {
		for _, rank := range ranks {
			box(node, strconv.Itoa(rank), rankWidth)
		}
	}
	if leg.Out >= 0 && isRing {
		box(g.Nodes[leg.Out], topoview.Label(g.Nodes[leg.Out]), portWidth)
	}
	return x
}

func (p *picture) arrow(x, length int, overNetwork bool) {
	p.Line(svg.Grey, 1.2, overNetwork, "M%d %dh%d", x, p.y, length)
	p.Line(svg.Grey, 1.2, false, "M%d %dl-5 -3m5 3l-5 3", x+length, p.y)
}

// drawHostTrees puts each host in its own column, at its depth in the tree.
func (p *picture) drawHostTrees() {
	hosts := min(len(p.hosts), drawnTreeHosts)
	p.y += gap
	if hosts == len(p.hosts) {
		p.line("The two trees of hosts", heading)
	} else {
		p.line(fmt.Sprintf("The two trees of hosts, as they would be for %d", hosts), heading)
	}
	for tree := range 2 {
		top := p.y + 6
		at := func(host int) (x, y int) {
			x, y = margin+host*(rankWidth+4), top
			for ; sched.DoubleTree(hosts, host)[tree].Parent >= 0; y += rowStep + 4 {
				host = sched.DoubleTree(hosts, host)[tree].Parent
			}
			return x, y
		}
		for host := range hosts {
			x, y := at(host)
			if parent := sched.DoubleTree(hosts, host)[tree].Parent; parent >= 0 {
				toX, toY := at(parent)
				p.Line(svg.Grey, 1.2, false, "M%d %dV%dH%d", x+rankWidth/2, y-boxHeight/2, toY, toX+rankWidth*min(1, max(0, host-parent)))
			}
			p.Box(x, y, rankWidth, boxHeight, topoview.Fill(graph.Node{Kind: graph.CPU}), strconv.Itoa(host), "")
			p.y = max(p.y, y+rowStep)
		}
	}
}
