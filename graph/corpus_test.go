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

// madeUp gives what follows from the links of each file. rings is for one host, then two.
var madeUp = []struct {
	file                string
	cpus, gpus, nics    int
	narrowestGPULinkGBs float64
	rings               [2]float64
}{
	{"testdata/dgx.xml", 2, 8, 4, 12, [2]float64{6 * 20, 4 * 12}}, // a GPU's NVLinks; the NICs' PCI links
	{"testdata/pcie.xml", 2, 4, 1, 24, [2]float64{16, 50.0 / 8}},  // the link between NUMA nodes; the port
	{"testdata/amd.xml", 2, 4, 2, 24, [2]float64{2 * 36, 2 * 24}}, // the single xGMI links; the NICs' PCI links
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

func xmlRows(tb testing.TB) []row {
	rows := realRows(tb, "expected.tsv", "xml")
	for _, m := range madeUp {
		rows = append(rows, row{
			"file": m.file, "cpus": fmt.Sprint(m.cpus), "gpus": fmt.Sprint(m.gpus),
			"distinct_nics": fmt.Sprint(m.nics), "min_gpu_link_gbs": fmt.Sprint(m.narrowestGPULinkGBs),
		})
	}
	return rows
}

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

// Rings reach the bound on the made-up machines, and NCCL's total on the real ones.
func TestCorpusRings(t *testing.T) {
	wantAtLeast := func(file string, count int, want float64) {
		hosts := alike(parse(t, readFile(t, file)), count)
		equal := planWith(t, hosts, graph.PlanOptions{Equal: true})
		if plan := planAndCheck(t, hosts); want == 0 || min(plan.GBs(), equal.GBs()) < want-1e-9 {
			t.Errorf("%s on %d hosts: %g GB/s, and %g in equal rings; want %g", file, count, plan.GBs(), equal.GBs(), want)
		}
	}
	for _, m := range madeUp {
		wantAtLeast(m.file, 1, m.rings[0])
		wantAtLeast(m.file, 2, m.rings[1])
	}
	for _, r := range realRows(t, "nccl-search.tsv", "xml") {
		rings, _ := strconv.ParseFloat(r["rings"], 64)
		each, _ := strconv.ParseFloat(r["ring_gbs"], 64)
		want := rings * each
		if filepath.Base(r["file"]) == "pcie-4gpu-veths.xml" { // NCCL counts the containers' interfaces
			want = map[string]float64{"single": 24, "multi": 0.125}[r["scope"]]
		}
		for _, count := range map[string][]int{"single": {1}, "multi": {2, 3}}[r["scope"]] {
			wantAtLeast(r["file"], count, want)
		}
	}
}

// CI also runs this test on arm64.
func TestGoldenPlansAreTheSameEverywhere(t *testing.T) {
	var got strings.Builder
	for _, m := range madeUp {
		g := parse(t, readFile(t, m.file))
		name := func(node int) string {
			if n := g.Nodes[node]; n.Kind == graph.GPU {
				return fmt.Sprint("gpu", n.Index)
			}
			return g.Nodes[node].Name
		}
		paths := g.Paths(g.Of(graph.GPU)[0])
		fmt.Fprintf(&got, "# %s\npaths from gpu0:", m.file)
		for _, to := range slices.Concat(g.Of(graph.GPU)[1:], g.Of(graph.Net)) {
			fmt.Fprintf(&got, " %s=%v/%g", name(to), paths[to].Class, paths[to].GBs)
		}
		for hosts := 1; hosts <= 2; hosts++ {
			for i, plan := range ringsAndTrees(t, alike(g, hosts)) {
				fmt.Fprintf(&got, "\n%s, hosts=%d: %g GB/s of at most %g", []string{"rings", "trees"}[i], hosts, plan.GBs(), plan.BoundGBs)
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
