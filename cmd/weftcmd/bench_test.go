package weftcmd

import (
	"encoding/json"
	"encoding/xml"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/tools/bench"
)

func benchRows(t *testing.T, env []string, args string) (rows []bench.Row) {
	t.Helper()
	stdout, stderr, status := runWeft(t, env, strings.Fields(args+" --loops 1 --loop-time 0s --format json")...)
	if err := json.Unmarshal([]byte(stdout), &rows); err != nil || status != 0 {
		t.Fatalf("%s: status %d, %v\n%s%s", args, status, err, stdout, stderr)
	}
	for _, row := range rows {
		if row.Wrong != 0 || row.Time <= 0 {
			t.Errorf("%s: %+v", args, row)
		}
	}
	return rows
}

func TestBenchEverything(t *testing.T) {
	if testing.Short() {
		t.Skip("measures several hundred rows")
	}
	const reductions = 12*4 + 4 // avg is for the four float types
	for _, transport := range []string{"shm", "socket"} {
		for flags, want := range map[string]int{
			"-d all -o all --sizes 20000":           3*reductions + 7*12 + 1,
			"--sizes 0,4,300K --in-place --root 2":  9*3 + 1,
			"--sizes 300K --alloc":                  11,
			"--sizes 1K --rewrite -d bf16 --root 1": 11,
		} {
			rows := benchRows(t, []string{"WEFT_TRANSPORT=" + transport}, "bench -n 3 -c all "+flags)
			if len(rows) != want || rows[len(rows)-1].Transport != transport {
				t.Errorf("%s gave %d rows over %q, want %d over %s", flags, len(rows), rows[len(rows)-1].Transport, want, transport)
			}
		}
	}
}

func TestBenchColumns(t *testing.T) {
	rows := benchRows(t, nil, "run -n 4 --no-prefix weft bench -c all_reduce,all_gather,broadcast --sizes 1000")
	var got []string
	for _, row := range rows {
		got = append(got, fmt.Sprintf("%s %d %d %d %.2f", row.Collective, row.Ranks, row.Size, row.Count, row.BusBW/row.AlgBW))
		if want := float64(row.Size) / row.Time / 1e3; math.Abs(row.AlgBW-want) > want*1e-9 {
			t.Errorf("algbw = %v, want %v", row.AlgBW, want)
		}
	}
	if want := []string{"allreduce 4 1000 250 1.50", "allgather 4 992 62 0.75", "broadcast 4 1000 250 1.00"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBenchTableAndPlot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "bench.svg")
	stdout, stderr, status := runWeft(t, nil, "bench", "-n", "2", "-b", "1", "-e", "1K", "-f", "4", "--loop-time", "1ms", "--plot", path)
	var sizes []string
	for line := range strings.Lines(stdout) {
		if fields := strings.Fields(line); line[0] != '#' && len(fields) == 8 && fields[7] == "0" {
			sizes = append(sizes, fields[0])
		}
	}
	if want := []string{"4", "16", "64", "256", "1024"}; status != 0 || !slices.Equal(sizes, want) {
		t.Fatalf("status %d and sizes %q, want 0 and %q:\n%s%s", status, sizes, want, stdout, stderr)
	}
	var svg struct {
		Points []struct{} `xml:"g>circle"`
	}
	text, _ := os.ReadFile(path)
	if err := xml.Unmarshal(text, &svg); err != nil || len(svg.Points) != 2*len(sizes) {
		t.Errorf("the plot has %d points, want %d; error: %v", len(svg.Points), 2*len(sizes), err)
	}
}

func TestBadSettingIsReportedOnce(t *testing.T) {
	_, stderr, status := runWeft(t, []string{"WEFT_TIMEOUT=soon"}, "bench", "-n", "4")
	if status != 1 || !strings.HasPrefix(stderr, `weft: WEFT_TIMEOUT="soon"`) || strings.Count(stderr, "\n") != 1 {
		t.Errorf("got status %d and %q", status, stderr)
	}
}

func TestBenchAlone(t *testing.T) {
	if rows := benchRows(t, nil, "bench -e 8"); len(rows) != 1 || rows[0].Ranks != 1 {
		t.Errorf("got %+v, want one row of one rank", rows)
	}
}

func TestBenchBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"-n 2 -c allreduse":       `--collective "allreduse": want allreduce, `,
		"-n 2 -d float8":          `--type "float8"`,
		"-n 2 -d int32 -o avg":    "floating-point",
		"-n 2 -b 1M -e 1K":        "above --max-bytes",
		"-n 2 -f 1":               "--factor 1",
		"-n 2 -b 12X":             "not a size",
		"-n 2 --root 2":           "--root 2",
		"-n 2 --format xml":       "text or json",
		"-n 2 --plot a.png":       ".svg",
		"-n 2 --plot /none/a.svg": "/none",
		"-n 2 --sizes 8 -e 1K":    "sizes",
		"-n 2 --sizes 100000G":    "no room",
		"-n 0":                    "cannot start 0 ranks",
		"-c pingpong":             "at least 2 ranks",
	} {
		stdout, stderr, status := runWeft(t, nil, strings.Fields("bench "+args)...)
		if status != 1 || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s gave status %d, %q and %q; want 1 and an error with %q", args, status, stdout, stderr, want)
		}
	}
}
