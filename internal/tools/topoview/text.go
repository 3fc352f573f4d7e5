package topoview

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
)

// Text shows the PCI tree, the other links, each rank's nearest ports and the notes.
func Text(g *graph.Graph) []byte {
	v := newView(g)
	var out bytes.Buffer
	fmt.Fprintf(&out, "%s. Bandwidth is in GB/s each way.\n\n", v.summary())
	for _, cpu := range v.Of(graph.CPU) {
		fmt.Fprintln(&out, v.caption(cpu))
		v.writeBranches(&out, cpu, "")
	}
	if speed, assumed := v.cpuLinks(); speed != "" {
		fmt.Fprintf(&out, "\nBetween NUMA nodes: %s GB/s%s\n", speed, when(assumed, " (assumed)"))
	}
	human.Section(&out, "GPU and side links", v.otherLinks())
	human.Section(&out, "Nearest ports", v.nearestPorts())
	human.Section(&out, "Notes", v.noteLines())
	return out.Bytes()
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func (v *view) caption(node int) string {
	more := detail(v.Nodes[node])
	return Label(v.Nodes[node]) + when(more != "", " ("+more+")")
}

func (v *view) writeBranches(out *bytes.Buffer, parent int, indent string) {
	for i, node := range v.children[parent] {
		branch, below := "├─ ", "│  "
		if i == len(v.children[parent])-1 {
			branch, below = "└─ ", "   "
		}
		up := v.Nodes[node].Up
		link := v.Links[up]
		fmt.Fprintf(out, "%s%s%s  %s GB/s%s", indent, branch, v.caption(node), human.GBs(link.GBs), when(link.Assumed, " (assumed)"))
		switch {
		case link.Internal:
			out.WriteString(", inside one switch")
		case v.narrow[up]:
			fmt.Fprintf(out, "  <- bottleneck: %s GB/s below it", human.GBs(v.demand[node]))
		case v.Nodes[node].Kind == graph.PCI && v.demand[node] > link.GBs:
			fmt.Fprintf(out, ", shared by %s GB/s of devices", human.GBs(v.demand[node]))
		}
		out.WriteByte('\n')
		v.writeBranches(out, node, indent+below)
	}
}

// otherLinks gives a line for each node and sort of link, with all its far ends.
func (v *view) otherLinks() []string {
	type sort struct {
		from int
		what string
	}
	var sorts []sort
	ends := map[sort][]string{}
	for i, link := range v.Links {
		if v.isTree(i) || link.Kind == graph.LinkSys {
			continue
		}
		key := sort{link.From, fmt.Sprintf("%s\t%s GB/s%s", KindName(link.Kind), human.GBs(link.GBs), when(link.Assumed, " (assumed)"))}
		if ends[key] == nil {
			sorts = append(sorts, key)
		}
		ends[key] = append(ends[key], Label(v.Nodes[link.To]))
	}
	var lines []string
	for _, key := range sorts {
		lines = append(lines, fmt.Sprintf("%s\t%s\tto %s", Label(v.Nodes[key.from]), key.what, strings.Join(ends[key], ", ")))
	}
	return lines
}

// nearestPorts gives the widest paths from each seat, and of those the best class.
func (v *view) nearestPorts() []string {
	ports := slices.DeleteFunc(v.Of(graph.Net), func(port int) bool { return v.Nodes[port].Standby != "" })
	if len(ports) == 0 {
		return nil
	}
	var lines []string
	for _, seat := range v.Seats(0) {
		paths := v.Paths(seat)
		compare := func(a, b int) int {
			return cmp.Or(cmp.Compare(paths[b].GBs, paths[a].GBs), cmp.Compare(paths[a].Class, paths[b].Class))
		}
		best := slices.MinFunc(ports, compare)
		var names []string
		for _, port := range ports {
			if compare(port, best) == 0 {
				names = append(names, Label(v.Nodes[port]))
			}
		}
		lines = append(lines, fmt.Sprintf("%s\t%v\t%s GB/s\t%s",
			Label(v.Nodes[seat]), paths[best].Class, human.GBs(paths[best].GBs), strings.Join(names, ", ")))
	}
	return lines
}

// noteLines says each thing once, with all the nodes that it is true of.
func (v *view) noteLines() []string {
	labels := map[string]string{}
	for _, n := range v.Nodes {
		labels[n.ID] = Label(n)
	}
	var texts, lines []string
	subjects := map[string][]string{}
	for _, note := range v.Notes {
		text := when(note.Warning, "warning: ") + human.Printable(note.Text)
		if subjects[text] == nil {
			texts = append(texts, text)
		}
		subjects[text] = append(subjects[text], labels[note.Node])
	}
	for _, text := range texts {
		const most = 4
		names := slices.Compact(subjects[text])
		if len(names) > most {
			names = append(names[:most-1], fmt.Sprintf("and %d more", len(names)-most+1))
		}
		lines = append(lines, when(names[0] != "", strings.Join(names, ", ")+": ")+text)
	}
	return lines
}
