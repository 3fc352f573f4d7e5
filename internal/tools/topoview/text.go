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
	human.Section(&out, "GPU and side links", v.otherLinkLines())
	human.Section(&out, "Nearest ports", v.nearestPorts())
	human.Section(&out, "Notes", v.noteLines())
	return out.Bytes()
}

func speed(link graph.Link) string {
	return human.GBs(link.GBs) + " GB/s" + when(link.Assumed, " (assumed)")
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
		fmt.Fprintf(out, "%s%s%s  %s", indent, branch, v.caption(node), speed(link))
		switch {
		case link.Internal:
			out.WriteString(", inside one switch")
		case v.bottleneck[up]:
			fmt.Fprintf(out, "  <- bottleneck: %s GB/s below it", human.GBs(v.demand[node]))
		case v.Nodes[node].Kind == graph.PCI && v.demand[node] > link.GBs:
			fmt.Fprintf(out, ", shared by %s GB/s of devices", human.GBs(v.demand[node]))
		}
		out.WriteByte('\n')
		v.writeBranches(out, node, indent+below)
	}
}

// groups collects names under headings, and keeps the headings in order.
type groups struct {
	headings []string
	names    map[string][]string
}

func (g *groups) add(heading, name string) {
	if g.names[heading] == nil {
		g.headings = append(g.headings, heading)
	}
	g.names[heading] = append(g.names[heading], name)
}

// otherLinkLines gives a line for each node, kind of link and speed, with all the far ends.
func (v *view) otherLinkLines() (lines []string) {
	ends := groups{names: map[string][]string{}}
	for _, link := range v.otherLinks {
		ends.add(fmt.Sprintf("%s\t%s\t%s", Label(v.Nodes[link.From]), KindName(link.Kind), speed(link)), Label(v.Nodes[link.To]))
	}
	for _, heading := range ends.headings {
		lines = append(lines, heading+"\tto "+strings.Join(ends.names[heading], ", "))
	}
	return lines
}

// nearestPorts gives the widest paths from each rank's node, and of those the best class.
func (v *view) nearestPorts() []string {
	ports := slices.DeleteFunc(v.Of(graph.Net), func(port int) bool { return v.Nodes[port].Standby != "" })
	if len(ports) == 0 {
		return nil
	}
	var lines []string
	for _, node := range v.Seats(0) {
		paths := v.PathsTo(node, ports)
		compare := func(a, b graph.Path) int { return cmp.Or(cmp.Compare(b.GBs, a.GBs), cmp.Compare(a.Class, b.Class)) }
		best := slices.MinFunc(paths, compare)
		var names []string
		for i, path := range paths {
			if path.Class != graph.DIS && compare(path, best) == 0 {
				names = append(names, Label(v.Nodes[ports[i]]))
			}
		}
		lines = append(lines, fmt.Sprintf("%s\t%v\t%s GB/s\t%s", Label(v.Nodes[node]), best.Class, human.GBs(best.GBs), strings.Join(names, ", ")))
	}
	return lines
}

// noteLines says each thing once, with all the nodes that it is true of.
func (v *view) noteLines() (lines []string) {
	labels := map[string]string{}
	for _, n := range v.Nodes {
		labels[n.ID] = Label(n)
	}
	subjects := groups{names: map[string][]string{}}
	for _, note := range v.Notes {
		subjects.add(when(note.Warning, "warning: ")+human.Printable(note.Text), labels[note.Node])
	}
	for _, text := range subjects.headings {
		const most = 4
		names := slices.Compact(subjects.names[text])
		if len(names) > most {
			names = append(names[:most-1], fmt.Sprintf("and %d more", len(names)-most+1))
		}
		lines = append(lines, when(names[0] != "", strings.Join(names, ", ")+": ")+text)
	}
	return lines
}
