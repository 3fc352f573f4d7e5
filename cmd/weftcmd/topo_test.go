package weftcmd

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestTopoAndPlan(t *testing.T) {
	const machine = " --xml ../../graph/testdata/eight-gpus.xml"
	for _, c := range []struct {
		env, args string
		status    int
		want      string // on standard output, or on standard error with a status
	}{
		{"", "topo", 0, "NUMA "},
		{"", "topo" + machine, 0, "<- bottleneck: 50 GB/s below it"},
		{"", "topo --format json" + machine, 0, `"kind": "nvswitch"`},
		{"", "topo --format xml" + machine, 0, `<system version="1">`},
		{"", "topo --format dot" + machine, 0, "graph topology {"},
		{"", "topo --format SVG" + machine, 0, "<svg "},
		{"", "topo --format png", 1, "want text, json, xml, dot or svg"},
		{"", "topo --xml topo.go", 1, "topo.go: line "},
		{"WEFT_TOPO_FILE=/no/file", "topo", 1, `WEFT_TOPO_FILE="/no/file"`},
		{"", "plan --hosts 3 --ranks-per-host 2", 0, "6 ranks"},
		{"", "plan --hosts 2 --format json" + machine, 0, `"bound_gbs":168`},
		{"", "plan --hosts 2 --format svg" + machine, 0, "<svg "},
		{"", "plan --hosts 2 --format nccl-graph" + machine, 0, `<graphs version="1">`},
		{"WEFT_ALGO=Ring", "plan --hosts 4 --bytes 25M", 0, "WEFT_ALGO asks for it"},
		{"", "plan --ranks-per-host 0", 1, "want at least 1"},
		{"", "topo --xml=", 1, "--xml is empty"},
		{"", "plan --xml=" + machine, 1, "--xml is empty"},
		{"", "devices --root=", 1, "--root is empty"},
		{"", "doctor --root=", 1, "--root is empty"},
		{"", "devices --format JSON" + machine, 0, `"transport": "ib"`},
		{"", "plan --format dot", 1, "want text, json, svg or nccl-graph"},
	} {
		out, stderr, status := runWeft(t, strings.Fields(c.env), strings.Fields(c.args)...)
		if c.status != 0 {
			out = stderr
		}
		if status != c.status || !strings.Contains(out, c.want) {
			t.Errorf("%s weft %s: status %d, want %d and %q in\n%s%s", c.env, c.args, status, c.status, c.want, out, stderr)
		}
	}
}

func TestTopoLogsWhatItAssumes(t *testing.T) {
	_, stderr, _ := runWeft(t, []string{"WEFT_LOG=info"}, "topo", "--format", "json", "--root", t.TempDir())
	if strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, "assuming a flat machine") {
		t.Errorf("want one notice, got %q", stderr)
	}
}

func TestAPipeInASnapshotHangsNothing(t *testing.T) {
	root := t.TempDir()
	port := filepath.Join(root, "sys/class/infiniband/mlx5_0/ports/1")
	if err := os.MkdirAll(port, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Mkfifo(filepath.Join(port, "state"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, command := range []string{"devices", "doctor"} {
		if out, stderr, _ := runWeft(t, nil, command, "--root", root); !strings.Contains(out, "state unknown") {
			t.Errorf("%s printed %s%s", command, out, stderr)
		}
	}
}
