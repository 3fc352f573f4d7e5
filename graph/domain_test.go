package graph_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

// domain is NCCL's dump of Grace-Blackwell hosts, with two GPUs and a port at each
// NUMA node. The GPUs of the given ranks have no NVLink.
func domain(tb testing.TB, hosts, gpus int, broken ...int) *graph.Graph {
	var xml strings.Builder
	for rank := range hosts * gpus {
		host, dev := rank/gpus, rank%gpus
		if dev%2 == 0 {
			fmt.Fprintf(&xml, `<cpu host_hash="%#x" numaid="%d" arch="arm64">%s`, 999-host, dev/2, nic(fmt.Sprint("mlx5_", dev/2), 200))
		}
		fmt.Fprintf(&xml, `<pci busid="s%d" link_speed="16" link_width="1"><pci busid="g%[1]d" link_speed="64" link_width="16">`+
			`<gpu dev="%[1]d" sm="100" rank="%d"><c2c bw="45000" count="5"/>`, dev, rank)
		if !slices.Contains(broken, rank) {
			xml.WriteString(`<nvlink count="10" tclass="0x068000"/>`)
		}
		xml.WriteString("</gpu></pci></pci>" + strings.Repeat("</cpu>", dev%2))
	}
	return parse(tb, "<system>"+xml.String()+"</system>")
}

func TestOnlyNVLinksJoinTheHostsOfADomain(t *testing.T) {
	g := domain(t, 3, 4)
	checkShape(t, g)
	wantNoWarning(t, g)
	for _, link := range g.Links {
		if g.Nodes[link.From].Host != g.Nodes[link.To].Host && link.Kind != graph.LinkNVLink {
			t.Errorf("a %s link joins %s and %s", link.Kind, g.Nodes[link.From].ID, g.Nodes[link.To].ID)
		}
	}
	for rank, gpu := range g.Of(graph.GPU) {
		if n := g.Nodes[gpu]; n.Host != rank/4 || n.Index != rank%4 {
			t.Errorf("rank %d is at GPU %d of host %d", rank, n.Index, n.Host)
		}
	}
	if hosts := g.Hosts(); len(hosts) != 3 || dump(hosts[2]) != dump(domain(t, 1, 4)) {
		t.Errorf("split into %d hosts, the last with\n%s", len(hosts), dump(hosts[len(hosts)-1]))
	}
}

func TestAFileForOneHostTakesADomainsFullest(t *testing.T) {
	g, want := domain(t, 3, 4, 1, 9), dump(domain(t, 1, 4))
	var written bytes.Buffer
	if err := g.WriteXML(&written); err != nil {
		t.Fatal(err)
	}
	for name, got := range map[string]*graph.Graph{"written": parse(t, written.String()), "merged": g.Merge(oneCPU(t, ""))} {
		if dump(got) != want {
			t.Errorf("%s as\n%s\nwant\n%s", name, dump(got), want)
		}
	}
}

func TestDomainPlans(t *testing.T) {
	for name, c := range map[string]struct {
		g       *graph.Graph
		domains int
		gbs     float64
	}{
		"all of a GPU's NVLinks":       {domain(t, 2, 4), 1, 401},
		"every port of every host":     {domain(t, 2, 4), 2, 100},
		"round a GPU that has no link": {domain(t, 2, 4, 5), 1, 6},
		"too many to search":           {domain(t, 36, 4), 1, 401},
		"too many, on many ports":      {domain(t, 36, 4), 2, 401},
	} {
		if got := planAndCheck(t, alike(c.g, c.domains)).GBs(); got < c.gbs*0.999 {
			t.Errorf("%s: %g GB/s, want %g", name, got, c.gbs)
		}
	}
}

func TestDomainThatNoRingCanCross(t *testing.T) {
	g := domain(t, 2, 2, 3)
	wantNote(t, g, "gpu:g1@1", "no NVLink joins it", true)
	for _, g := range []*graph.Graph{g, domain(t, 64, 2, 3), parse(t, `<system><cpu host_hash="1"/><cpu host_hash="2"/></system>`)} {
		if _, err := graph.PlanRings(alike(g, 1), graph.PlanOptions{}); err == nil || !strings.Contains(err.Error(), "several hosts") {
			t.Errorf("got %v", err)
		}
	}
}

// largeMachine has NUMA nodes that each hold GPUs and a port, every one at the end of a chain of switches.
func largeMachine(tb testing.TB, cpus, gpus, depth int) *graph.Graph {
	var nodes []string
	for i := range cpus {
		gpu := strings.Repeat(`<pci link_speed="16">`, depth) + gen4GPU + strings.Repeat("</pci>", depth)
		nodes = append(nodes, strings.Repeat(gpu, gpus/cpus)+nic(fmt.Sprint("mlx5_", i), 100))
	}
	return numaMachine(tb, nodes...)
}

func TestLargeMachinesFillTheirGPUsLinks(t *testing.T) {
	for hosts := 1; hosts <= 2; hosts++ {
		// Two opposite rings share the links between NUMA nodes, which have 16 GB/s.
		if got := planAndCheck(t, alike(largeMachine(t, 16, 1024, 1), hosts)).GBs(); got < 23.99 {
			t.Errorf("%d hosts: %g GB/s, want 24", hosts, got)
		}
	}
}

func BenchmarkPlanAtTheLimits(b *testing.B) {
	for _, size := range [][3]int{{2, 100, 1}, {50, 100, 120}, {256, 0, 0}, {2, 1024, 1}, {256, 1024, 1}, {64, 1024, 95}} {
		b.Run(fmt.Sprintf("cpus=%d/gpus=%d/depth=%d", size[0], size[1], size[2]), func(b *testing.B) {
			hosts := alike(largeMachine(b, size[0], size[1], size[2]), 2)
			for b.Loop() {
				for _, plan := range []func([]graph.Host, graph.PlanOptions) (*graph.Plan, error){graph.PlanRings, graph.PlanTrees} {
					if _, err := plan(hosts, graph.PlanOptions{}); err != nil {
						b.Fatal(err)
					}
				}
			}
		})
	}
}

func TestSideLinksAreBounded(t *testing.T) {
	var switches string
	for i := range 40 {
		switches += fmt.Sprintf(`<pci busid="0000:%02x:00.0" class="0x060400"><pcilink target="0000:%02x:00.0"/></pci>`, i, i+1)
	}
	g := numaMachine(t, switches)
	wantNote(t, g, "pci:0000:20:00.0", "limit of 32", true)
	if got := len(g.Links) - len(g.Of(graph.PCI)); got != 32 {
		t.Errorf("got %d side links", got)
	}
}
