package main

import (
	"bytes"
	"encoding/xml"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
)

func TestBestRival(t *testing.T) {
	c := cell{Weft: []float64{1, 2, 4}, Rivals: map[string][]float64{
		"near":    {2, 6, 8},
		"far":     {3, 6, 12},
		"crashed": {1},
	}}
	if name, ratio := c.best(); name != "near" || ratio != 2 {
		t.Errorf("best = %s, %v; want near, 2", name, ratio)
	}
}

func TestOnlyRunsAtOneDistanceAreCompared(t *testing.T) {
	for at, want := range map[distance]float64{near: 2, far: 1.5} {
		c := &cell{Weft: []float64{1, 1, 4, 4}, Rivals: map[string][]float64{"peer": {2, 6, 6, 2}}}
		table := table{Cells: []*cell{c}}
		for round, pair := range [][2]distance{{near, near}, {near, far}, {far, far}, {unknown, near}} {
			table.mark("weft", round, pair[0])
			table.mark("peer", round, pair[1])
			table.Rounds = round
			if table.atNewDistance() != (round == 2) {
				t.Errorf("round %d is wrongly taken for the first at its distance, or not", round)
			}
		}
		table.keepAt(at)
		if c.ratio() != want {
			t.Errorf("%s: the ratio is %v, want %v", at, c.ratio(), want)
		}
	}
}

// The loop checks its own sums, in every variant.
func TestBareAllReduce(t *testing.T) {
	for _, size := range []int{4, 1000, 5000, 1<<20 + 12} {
		if micros, err := bareAllReduce(3, size, size == 5000, 0); micros <= 0 || err != nil {
			t.Errorf("%d bytes: %v µs, %v", size, micros, err)
		}
	}
}

func TestRetire(t *testing.T) {
	c := cell{Size: 8, retired: map[string]bool{}, Rivals: map[string][]float64{
		"leader": {10, 10}, "once close": {30, 11}, "far": {20, 20},
	}}
	c.retire(1)
	if got := slices.Collect(maps.Keys(c.retired)); !slices.Equal(got, []string{"far"}) {
		t.Errorf("retired %q, want far", got)
	}
}

func TestBudgetIsSharedByCost(t *testing.T) {
	tables := suites(2)[1].tables(transports)
	left, last := time.Minute, time.Duration(0)
	for i := range tables {
		last = share(left, tables[i:])
		left -= last
	}
	if left.Abs() > time.Microsecond || last < 2*share(time.Minute, tables) {
		t.Errorf("%v is left over, and the costliest table got %v", left, last)
	}
}

func compare(t *testing.T, args string) (string, error) {
	t.Helper()
	var out, log bytes.Buffer
	cmd := newCommand()
	cmd.SetArgs(strings.Fields(args))
	cmd.SetOut(&out)
	cmd.SetErr(&log)
	err := cmd.ExecuteContext(t.Context())
	t.Log(log.String())
	return out.String(), err
}

func TestBadFlags(t *testing.T) {
	for args, want := range map[string]string{
		"--suite fast": `--suite "fast"`, "-t ib": `--transport "ib"`, "--peers nccl": `--peers "nccl"`,
		"--distance near": "--from", "-d int8": `--type "int8"`, "-r 0": "1 round", "-n 1": "2 ranks", "-s alloc -t socket": "nothing to measure",
		"--revision no-such-commit --weft weft": `--revision "no-such-commit"`,
	} {
		if _, err := compare(t, args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %s", args, err, want)
		}
	}
}

func TestRevision(t *testing.T) {
	if testing.Short() {
		t.Skip("builds weft twice")
	}
	if err := build(t.Context(), "git", "rev-parse", "HEAD"); err != nil {
		testenv.Missing(t, "%v", err)
	}
	printed, err := compare(t, "--revision HEAD -r 1 --loop-time 0s --sizes 8")
	if err != nil || strings.Count(printed, "\n| revision ") != len(transports) {
		t.Errorf("%v\n%s", err, printed)
	}
}

func TestTrainingInputs(t *testing.T) {
	if testing.Short() {
		t.Skip("runs a real peer")
	}
	printed, err := compare(t, "-t shm -r 1 --loop-time 0s --sizes 5000 --peers intelmpi -c allreduce,allgather,reducescatter -d bfloat16 --rewrite")
	if err != nil && strings.Contains(err.Error(), "not on the PATH") {
		testenv.Missing(t, "%v", err)
	}
	if err != nil || !strings.Contains(printed, "of bfloat16, inputs rewritten") || strings.Contains(printed, "none") {
		t.Fatalf("%v\n%s", err, printed)
	}
}

// TestEveryPeerRuns judges no time: each peer's program checks its own results.
func TestEveryPeerRuns(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the real peers")
	}
	dir := t.TempDir()
	saved, chart := filepath.Join(dir, "all.json"), filepath.Join(dir, "chart.svg")
	printed, err := compare(t, "-r 1 --loop-time 0s --sizes 5000 --peers "+strings.Join(peerNames, ",")+
		" -c "+strings.Join(collectives, ",")+" --json "+saved)
	if err != nil && strings.Contains(err.Error(), "not on the PATH") {
		testenv.Missing(t, "%v", err)
	}
	if err != nil || strings.Contains(printed, "failed") {
		t.Fatalf("%v\n%s", err, printed)
	}
	var again bytes.Buffer
	all, err := readResults([]string{saved}, unknown, &again)
	if err != nil || len(all.Tables) != 2 || !strings.HasPrefix(printed, again.String()) {
		t.Fatalf("the saved results print as\n%s\nand not as\n%s\nerror: %v", &again, printed, err)
	}
	absent := map[string]string{"shm": "gloo", "socket": "intelmpi"}
	for _, table := range all.Tables {
		for _, c := range table.Cells {
			for _, peer := range peerNames {
				if peer != absent[table.Transport] && (c.fastest(peer) <= 0 || c.ratio() <= 0) {
					t.Errorf("%s over %s has no time for %s", c.Collective, table.Transport, peer)
				}
			}
		}
	}
	if _, err := compare(t, "--from "+saved+" --chart "+chart); err != nil {
		t.Fatal(err)
	}
	var svg struct {
		Bars []struct{} `xml:"g>rect"`
	}
	text, _ := os.ReadFile(chart)
	if err := xml.Unmarshal(text, &svg); err != nil || len(svg.Bars) != 2 {
		t.Errorf("the chart has %d bars, want 2; error: %v", len(svg.Bars), err)
	}
}
