package planview

import (
	"bytes"
	"fmt"
	"io"
	"math/bits"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/tools/topoview"
)

// WriteText shows the plan to people. A large job shows its first hosts.
func (r *Report) WriteText(w io.Writer) error {
	var out bytes.Buffer
	fmt.Fprintf(&out, "%s. Bandwidth is in GB/s each way.\n", r.title())
	r.job.AppendText(&out)
	for _, host := range r.gpuPaths[:min(len(r.gpuPaths), r.shownHosts())] {
		host.Paths.AppendText(&out, fmt.Sprintf("Paths that GPU buffers would try on host %d", host.Host))
	}
	fmt.Fprintf(&out, "\n%s:\n", r.capacityTitle())
	human.Section(&out, total(r.rings, "ring")+"\nThe bound is set by "+r.bound(r.rings)+".", r.channelLines(r.rings, true))
	human.Section(&out, total(r.trees, "tree")+"\n"+r.treeShape(), r.channelLines(r.trees, false))
	human.Section(&out, "Notes", r.notes)
	_, err := out.WriteTo(w)
	return err
}

func (r *Report) treeShape() string {
	if len(r.hosts) == 1 {
		return "Each is a chain that sums towards its first rank."
	}
	return fmt.Sprintf("Each is a chain inside a host, whose first rank joins two binary trees of hosts, %d deep.", bits.Len(uint(len(r.hosts)-1)))
}

func (r *Report) channelLines(p *graph.Plan, isRing bool) []string {
	shown := r.shownHosts()
	heading := "#\tGB/s\tpaths"
	for host := range shown {
		heading += fmt.Sprint("\tranks on host ", host)
	}
	lines := []string{heading}
	for i, c := range p.Channels {
		line := fmt.Sprintf("%d\t%s\t%v", i, human.GBs(c.GBs), worstClass(c.Legs[:shown]))
		for host, leg := range c.Legs[:shown] {
			parts := []string{view.RankList(r.jobRanks(host, leg))}
			nodes := r.hosts[host].Graph.Nodes
			if leg.In >= 0 {
				parts = slices.Insert(parts, 0, topoview.Label(nodes[leg.In]))
			}
			if leg.Out >= 0 && isRing {
				parts = append(parts, topoview.Label(nodes[leg.Out]))
			}
			line += "\t" + strings.Join(parts, " > ")
		}
		lines = append(lines, line)
	}
	return lines
}
