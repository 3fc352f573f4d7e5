package graph_test

import (
	"cmp"
	"encoding/csv"
	"flag"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/testing/testenv"
)

// No test here skips: each checks the made-up machines of testdata, and adds
// other people's real ones if this folder, which is not in the repository, exists.
const realMachines = "../../shared/topologies"

var update = flag.Bool("update", false, "rewrite testdata/plans.golden")

// A row holds the right answers for one file, by column name.
type row map[string]string

// madeUp gives what follows from each file's links. The rings of one host are held
// by a GPU's NVLinks, the link between NUMA nodes, and the single xGMI links; those
// of two hosts by the NICs.
var madeUp = []row{
	{"file": "testdata/dgx.xml", "cpus": "2", "gpus": "8", "distinct_nics": "4", "min_gpu_link_gbs": "12", "rings1": "120", "rings2": "48"},
	{"file": "testdata/pcie.xml", "cpus": "2", "gpus": "4", "distinct_nics": "1", "min_gpu_link_gbs": "24", "rings1": "16", "rings2": "6.25"},
	{"file": "testdata/amd.xml", "cpus": "2", "gpus": "4", "distinct_nics": "2", "min_gpu_link_gbs": "24", "rings1": "72", "rings2": "48"},
}

// realRows reads a table of the real machines, whose files are in dir.
func realRows(tb testing.TB, table, dir string) (rows []row) {
	if _, err := os.Stat(realMachines); err != nil {
		return nil
	}
	reader := csv.NewReader(strings.NewReader(readFile(tb, filepath.Join(realMachines, table))))
	reader.Comma, reader.Comment = '\t', '#'
	lines, err := reader.ReadAll()
	if err != nil || len(lines) < 2 {
		tb.Fatalf("%s has %d lines: %v", table, len(lines), err)
	}
	for _, line := range lines[1:] {
		r := row{}
		for i, column := range lines[0] {
			r[column] = line[i]
		}
		r["file"] = filepath.Join(realMachines, dir, r["file"])
		rows = append(rows, r)
	}
	return rows
}

func xmlRows(tb testing.TB) []row { return append(realRows(tb, "expected.tsv", "xml"), madeUp...) }

func (r row) check(t *testing.T, got map[string]any) {
	t.Helper()
	for column, value := range got {
		if fmt.Sprint(value) != r[column] {
			t.Errorf("%s: %s is %v, want %s", r["file"], column, value, r[column])
		}
	}
}

func TestCorpusFiles(t *testing.T) {
	for _, r := range xmlRows(t) {
		g := parse(t, readFile(t, r["file"]))
		checkShape(t, g)
		narrowest := math.Inf(1)
		for _, at := range g.Of(graph.GPU) {
			for ; g.Nodes[at].Up >= 0; at = g.Links[g.Nodes[at].Up].From {
				narrowest = min(narrowest, g.Links[g.Nodes[at].Up].GBs)
			}
		}
		nics := cmp.Or(len(g.Of(graph.Net)), len(g.Of(graph.NIC)))
		got := map[string]any{"cpus": len(g.Of(graph.CPU)), "gpus": len(g.Of(graph.GPU)), "distinct_nics": nics}
		if r["gpus"] != "0" {
			got["min_gpu_link_gbs"] = narrowest
		}
		r.check(t, got)
		if testing.Short() {
			continue // planning them all takes seconds
		}
		planAndCheck(t, alike(g, 1))
		if nics > 0 {
			planAndCheck(t, alike(g, 4))
		}
	}
}

func TestCorpusSnapshots(t *testing.T) {
	checkSnapshot := func(dir string, r row) {
		g := graph.Detect(os.DirFS(dir))
		checkShape(t, g)
		ports, gbs := 0, 0.0
		for _, n := range g.Nodes {
			if n.RDMA {
				ports++
				gbs += g.Links[n.Up].GBs
			}
		}
		r.check(t, map[string]any{
			"cpus": len(g.Of(graph.CPU)), "gpus": len(g.Of(graph.GPU)), "nics": len(g.Of(graph.NIC)), "rdma_ports": ports, "rdma_gbs": gbs,
		})
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, fstest.MapFS(switchedMachine())); err != nil {
		t.Fatal(err)
	}
	checkSnapshot(dir, row{"file": "switchedMachine", "cpus": "2", "gpus": "1", "nics": "1", "rdma_ports": "2", "rdma_gbs": "50.3125"})

	gpus := map[string]int{"power9-6gpu.tar.gz": 6, "vm-nvidia-gpu.tar.gz": 1}
	for _, r := range realRows(t, "expected-sysfs.tsv", "sysfs") {
		dir := t.TempDir()
		if out, err := exec.Command(testenv.Program(t, "tar"), "-xzf", r["file"], "-C", dir).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		if r["cpus"] == "0" {
			r["cpus"] = "1" // the flat default
		}
		r["gpus"] = strconv.Itoa(gpus[filepath.Base(r["file"])])
		checkSnapshot(dir, r)
	}
}

func TestRingsReachTheBoundOrNCCLsTotal(t *testing.T) {
	totals := func(r row, count int) (free, equal float64) {
		hosts := alike(parse(t, readFile(t, r["file"])), count)
		return planAndCheck(t, hosts).GBs(), checkedPlan(t, hosts, true, graph.PlanOptions{Equal: true}).GBs()
	}
	for _, r := range madeUp {
		r.check(t, map[string]any{"rings1": min(totals(r, 1)), "rings2": min(totals(r, 2))})
	}
	for _, r := range realRows(t, "nccl-search.tsv", "xml") {
		rings, _ := strconv.ParseFloat(r["rings"], 64)
		each, _ := strconv.ParseFloat(r["ring_gbs"], 64)
		want := rings * each
		if filepath.Base(r["file"]) == "pcie-4gpu-veths.xml" { // NCCL counts the containers' interfaces
			want = map[string]float64{"single": 24, "multi": 0.125}[r["scope"]]
		}
		for _, count := range map[string][]int{"single": {1}, "multi": {2, 3}}[r["scope"]] {
			if free, equal := totals(r, count); want == 0 || min(free, equal) < want-1e-9 {
				t.Errorf("%s on %d hosts: %g GB/s, and %g in equal rings; want %g", r["file"], count, free, equal, want)
			}
		}
	}
}

// CI also runs this test on arm64.
func TestGoldenPlansAreTheSameEverywhere(t *testing.T) {
	var got strings.Builder
	for _, m := range madeUp {
		g := parse(t, readFile(t, m["file"]))
		name := func(node int) string {
			if n := g.Nodes[node]; n.Kind == graph.GPU {
				return fmt.Sprint("gpu", n.Index)
			}
			return g.Nodes[node].Name
		}
		paths := g.Paths(g.Of(graph.GPU)[0])
		fmt.Fprintf(&got, "# %s\npaths from gpu0:", m["file"])
		for _, to := range slices.Concat(g.Of(graph.GPU)[1:], g.Of(graph.Net)) {
			fmt.Fprintf(&got, " %s=%v/%g", name(to), paths[to].Class, paths[to].GBs)
		}
		for hosts := 1; hosts <= 2; hosts++ {
			for _, kind := range []string{"rings", "trees"} {
				plan := checkedPlan(t, alike(g, hosts), kind == "rings", graph.PlanOptions{})
				fmt.Fprintf(&got, "\n%s, hosts=%d: %g GB/s of at most %g", kind, hosts, plan.GBs(), plan.BoundGBs)
				for _, c := range plan.Channels {
					fmt.Fprintf(&got, "\n  %g %v", c.GBs, c.Ranks())
					if leg := c.Legs[0]; leg.In >= 0 {
						fmt.Fprintf(&got, " in %s, out %s", name(leg.In), name(leg.Out))
					}
				}
			}
		}
		got.WriteByte('\n')
	}
	const golden = "testdata/plans.golden"
	if *update {
		if err := os.WriteFile(golden, []byte(got.String()), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	if got.String() != readFile(t, golden) {
		t.Errorf("the plans differ from %s; if that is meant, run with -update:\n%s", golden, &got)
	}
}

// BenchmarkPlanCorpus reads each file and plans its rings and trees.
func BenchmarkPlanCorpus(b *testing.B) {
	for _, r := range xmlRows(b) {
		for _, count := range []int{1, 4} {
			if count > 1 && r["distinct_nics"] == "0" {
				continue
			}
			b.Run(fmt.Sprintf("%s/hosts=%d", filepath.Base(r["file"]), count), func(b *testing.B) {
				var rings *graph.Plan
				for b.Loop() {
					rings = planAndCheck(b, alike(parse(b, readFile(b, r["file"])), count))
				}
				b.ReportMetric(rings.GBs(), "ring-GB/s")
				b.ReportMetric(rings.BoundGBs, "bound-GB/s")
			})
		}
	}
}
