package planview

import (
	"fmt"
	"io"
	"strconv"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/svg"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/tools/topoview"
)

const (
	margin, gap        = view.Margin, view.Gap
	rowStep, boxHeight = view.RowStep, view.BoxHeight
	rankWidth          = 30
	drawnTreeHosts     = 32
)

type picture struct {
	*Report
	*view.Picture
}

// WriteSVG draws the job's plan; and then each packed ring and tree through the first
// hosts, and the trees of hosts.
func (r *Report) WriteSVG(w io.Writer) error {
	p := &picture{r, r.job.Draw(r.title())}
	p.Y += 2 * gap
	p.Row(r.capacityTitle(), svg.Style{Size: 16, Bold: true})
	p.drawChannels(r.rings, true, total(r.rings, "ring"), "The bound is set by "+r.bound(r.rings)+".")
	p.drawChannels(r.trees, false, total(r.trees, "tree"), r.treeShape())
	if len(r.hosts) > 1 {
		p.drawHostTrees()
	}
	p.Y += gap
	for _, note := range r.notes {
		p.Row(note, view.Faint)
	}
	_, err := w.Write(p.SVG())
	return err
}

func (p *picture) drawChannels(channels *graph.Plan, isRing bool, title, subtitle string) {
	p.Y += gap
	p.Row(title, view.Heading)
	p.Row(subtitle, view.Faint)
	p.Y += 6
	shown := p.shownHosts()
	for _, c := range channels.Channels {
		p.Text(margin, p.Y, human.GBs(c.GBs)+" GB/s", view.Plain)
		start := margin + 90
		x := start
		for host, leg := range c.Legs[:shown] {
			x = p.drawLeg(x, host, leg, isRing)
			if host < shown-1 && isRing {
				p.Arrow(x, 3*gap, true)
			}
			x += 3 * gap
		}
		switch end := x - 3*gap; {
		case isRing && shown < len(p.hosts):
			p.Arrow(end, 3*gap, true)
			p.Text(x+4, p.Y, human.Count(len(p.hosts)-shown, "more host"), view.Faint)
		case isRing:
			p.Line(svg.Grey, 1, len(p.hosts) > 1, "M%d %dh8v15H%dv-15", end, p.Y, start-gap)
			p.Arrow(start-gap, gap, false)
		}
		p.Y += rowStep
	}
}

// drawLeg returns where it ends.
func (p *picture) drawLeg(x, host int, leg *graph.Leg, isRing bool) int {
	g := p.hosts[host].Graph
	start := x
	box := func(node graph.Node, text string, width int) {
		if x > start {
			p.Arrow(x, gap, false)
			x += gap
		}
		p.Box(x, p.Y, width, boxHeight, topoview.Fill(node), text, "")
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
	if len(ranks) > view.ListedRanks {
		box(node, view.RankList(ranks), 300)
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

// drawHostTrees puts each host in its own column, at its depth in the tree.
func (p *picture) drawHostTrees() {
	hosts := min(len(p.hosts), drawnTreeHosts)
	p.Y += gap
	if hosts == len(p.hosts) {
		p.Row("The two trees of hosts", view.Heading)
	} else {
		p.Row(fmt.Sprintf("The two trees of hosts, as they would be for %d", hosts), view.Heading)
	}
	for tree := range 2 {
		top := p.Y + 6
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
			p.Y = max(p.Y, y+rowStep)
		}
	}
}
