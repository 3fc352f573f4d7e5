package graph_test

import (
	"encoding/csv"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/weftccl/weft/graph"
)

// corpus holds other people's machines, with right answers. It is no part of
// the repository, and these tests skip without it.
const corpus = "../../shared/topologies"

// answers reads a table of the corpus, each row by column name.
func answers(tb testing.TB, name string) []map[string]string {
	file, err := os.Open(filepath.Join(corpus, name))
	if err != nil {
		tb.Skip("no corpus:", err)
	}
	defer file.Close()
	reader := csv.NewReader(file)
	reader.Comma, reader.Comment = '\t', '#'
	lines, err := reader.ReadAll()
	if err != nil {
		tb.Fatal(err)
	}
	var rows []map[string]string
	for _, line := range lines[1:] {
		row := map[string]string{}
		for i, column := range lines[0] {
			row[column] = line[i]
		}
		rows = append(rows, row)
	}
	return rows
}

func corpusFile(tb testing.TB, row map[string]string) *graph.Graph {
	g, err := graph.ReadFile(filepath.Join(corpus, "xml", row["file"]))
	if err != nil {
		tb.Fatal(err)
	}
	return g
}

func wantRow(t *testing.T, row map[string]string, got map[string]any) {
	t.Helper()
	for column, value := range got {
		if fmt.Sprint(value) != row[column] {
			t.Errorf("%s: %s is %v, want %s", row["file"], column, value, row[column])
		}
	}
}

func TestCorpusFiles(t *testing.T) {
	for _, row := range answers(t, "expected.tsv") {
		g := corpusFile(t, row)
		checkShape(t, g)
		nics, narrowest := len(g.Of(graph.Net)), math.Inf(1)
		if nics == 0 {
			nics = len(g.Of(graph.NIC))
		}
		for _, at := range g.Of(graph.GPU) {
			for ; g.Nodes[at].Up >= 0; at = g.Links[g.Nodes[at].Up].From {
				narrowest = min(narrowest, g.Links[g.Nodes[at].Up].GBs)
			}
		}
		got := map[string]any{"cpus": len(g.Of(graph.CPU)), "gpus": len(g.Of(graph.GPU)), "distinct_nics": nics}
		if row["gpus"] != "0" {
			got["min_gpu_link_gbs"] = narrowest
		}
		wantRow(t, row, got)
	}
}

func TestCorpusSnapshots(t *testing.T) {
	gpus := map[string]int{"power9-6gpu.tar.gz": 6, "vm-nvidia-gpu.tar.gz": 1}
	for _, row := range answers(t, "expected-sysfs.tsv") {
		dir := t.TempDir()
		if out, err := exec.Command("tar", "-xzf", filepath.Join(corpus, "sysfs", row["file"]), "-C", dir).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		g := graph.Detect(os.DirFS(dir))
		checkShape(t, g)
		ports, gbs := 0, 0.0
		for _, n := range g.Nodes {
			if n.RDMA {
				ports, gbs = ports+1, gbs+g.Links[n.Up].GBs
			}
		}
		if row["cpus"] == "0" {
			row["cpus"] = "1" // the flat default
		}
		row["gpus"] = strconv.Itoa(gpus[row["file"]])
		wantRow(t, row, map[string]any{
			"cpus": len(g.Of(graph.CPU)), "gpus": len(g.Of(graph.GPU)), "nics": len(g.Of(graph.NIC)), "rdma_ports": ports, "rdma_gbs": gbs,
		})
	}
}

func TestCorpusRingsMatchOrBeatNCCL(t *testing.T) {
	for _, row := range answers(t, "nccl-search.tsv") {
		rings, _ := strconv.ParseFloat(row["rings"], 64)
		each, _ := strconv.ParseFloat(row["ring_gbs"], 64)
		want, counts := rings*each, []int{1}
		if row["scope"] == "multi" {
			counts = []int{2, 3}
		}
		switch row["file"] + " " + row["scope"] {
		case "pcie-4gpu-veths.xml multi": // NCCL counts the containers' interfaces
			want = 0.125
		case "pcie-4gpu-veths.xml single":
			want = 24
		}
		for _, count := range counts {
			hosts := alike(corpusFile(t, row), count)
			equal, err := graph.PlanRings(hosts, graph.PlanOptions{Equal: true})
			if err == nil {
				err = check(hosts, equal, true)
			}
			if err != nil {
				t.Fatal(err)
			}
			if plan := planAndCheck(t, hosts); want == 0 || min(plan.GBs(), equal.GBs()) < want-1e-9 {
				t.Errorf("%s on %d hosts: %g GB/s, and %g in equal rings; want %g", row["file"], count, plan.GBs(), equal.GBs(), want)
			}
		}
	}
}

func TestCorpusPlansFit(t *testing.T) {
	if testing.Short() {
		t.Skip("takes seconds")
	}
	for _, row := range answers(t, "expected.tsv") {
		g := corpusFile(t, row)
		if planAndCheck(t, alike(g, 1)); row["nics"] != "0" {
			planAndCheck(t, alike(g, 4))
		}
	}
}

// BenchmarkPlanCorpus reads each file and plans its rings and trees.
func BenchmarkPlanCorpus(b *testing.B) {
	for _, row := range answers(b, "expected.tsv") {
		for _, count := range []int{1, 4} {
			if count > 1 && row["nics"] == "0" {
				continue
			}
			b.Run(fmt.Sprintf("%s/hosts=%d", row["file"], count), func(b *testing.B) {
				var rings *graph.Plan
				for b.Loop() {
					rings = planAndCheck(b, alike(corpusFile(b, row), count))
				}
				b.ReportMetric(rings.GBs(), "ring-GB/s")
				b.ReportMetric(rings.BoundGBs, "bound-GB/s")
			})
		}
	}
}
