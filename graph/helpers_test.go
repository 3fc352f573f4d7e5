package graph_test

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

func readFile(tb testing.TB, name string) string {
	tb.Helper()
	data, err := os.ReadFile(name)
	if err != nil {
		tb.Fatal(err)
	}
	return string(data)
}

func sample(tb testing.TB) string { return readFile(tb, "testdata/eight-gpus.xml") }

func parse(tb testing.TB, xml string) *graph.Graph {
	tb.Helper()
	g, err := graph.ReadXML("test.xml", strings.NewReader(xml))
	if err != nil {
		tb.Fatal(err)
	}
	return g
}

// oneCPU reads a machine with one NUMA node that holds the given elements.
func oneCPU(tb testing.TB, format string, args ...any) *graph.Graph {
	tb.Helper()
	return parse(tb, `<system version="1"><cpu numaid="0">`+fmt.Sprintf(format, args...)+`</cpu></system>`)
}

func node(tb testing.TB, g *graph.Graph, id string) int {
	tb.Helper()
	i := slices.IndexFunc(g.Nodes, func(n graph.Node) bool { return n.ID == id })
	if i < 0 {
		tb.Fatalf("no node %s in\n%s", id, dump(g))
	}
	return i
}

// dump lists the links, and the ports that stand by, as the tests spell them.
func dump(g *graph.Graph) string {
	var lines []string
	for _, l := range g.Links {
		line := fmt.Sprintf("%s %s %s %g", g.Nodes[l.From].ID, l.Kind, g.Nodes[l.To].ID, l.GBs)
		if l.Assumed {
			line += " assumed"
		}
		if g.Nodes[l.To].Standby != "" {
			line += " standby"
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

// wantLinks holds a graph to a list of all its links, in any order.
func wantLinks(tb testing.TB, g *graph.Graph, want ...string) {
	tb.Helper()
	checkShape(tb, g)
	if got := strings.Split(dump(g), "\n"); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		tb.Errorf("links:\n%s\nwant:\n%s", dump(g), strings.Join(want, "\n"))
	}
}

func wantNote(tb testing.TB, g *graph.Graph, id, text string, warning bool) {
	tb.Helper()
	if !slices.ContainsFunc(g.Notes, func(n graph.Note) bool {
		return n.Node == id && strings.Contains(n.Text, text) && n.Warning == warning
	}) {
		tb.Errorf("no note %q on %q in %+v", text, id, g.Notes)
	}
}

func wantNoWarning(tb testing.TB, g *graph.Graph) {
	tb.Helper()
	if slices.ContainsFunc(g.Notes, func(n graph.Note) bool { return n.Warning }) {
		tb.Errorf("a warning among %+v", g.Notes)
	}
}

// checkShape checks what every graph promises, and that it survives being written.
func checkShape(tb testing.TB, g *graph.Graph) {
	tb.Helper()
	ids, noted := map[string]bool{}, map[string]bool{}
	var paths [][]graph.Path // from each host
	for i, n := range g.Nodes {
		if n.Host == len(paths) {
			paths = append(paths, g.Paths(i))
		}
		if ids[n.ID] {
			tb.Errorf("two nodes are %s", n.ID)
		}
		ids[n.ID] = true
		if n.Kind != graph.NVSwitch && (paths[n.Host][i].Class == graph.DIS || paths[n.Host][i].GBs <= 0) {
			tb.Errorf("no path to %s", n.ID)
		}
	}
	for _, note := range g.Notes {
		noted[note.Node] = true
	}
	for _, l := range g.Links {
		if l.GBs <= 0 || l.From == l.To || l.Assumed && !noted[g.Nodes[l.From].ID] && !noted[g.Nodes[l.To].ID] {
			tb.Errorf("link %+v is empty, a loop, or assumed without a note", l)
		}
	}
	var written bytes.Buffer
	if err := g.WriteXML(&written); err != nil {
		tb.Fatal(err)
	}
	again := parse(tb, written.String())
	if !slices.ContainsFunc(g.Hosts(), func(host *graph.Graph) bool { return dump(host) == dump(again) }) {
		tb.Errorf("read back as\n%s\nwant\n%s", dump(again), dump(g))
	}
}
