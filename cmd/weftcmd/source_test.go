package weftcmd

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

func TestReadMachine(t *testing.T) {
	const sample = "../../graph/testdata/eight-gpus.xml"
	t.Setenv("NCCL_TOPO_FILE", "/no/file")
	t.Setenv("WEFT_TOPO_FILE", sample)
	if g, err := readMachine("", t.TempDir()); err != nil || len(g.Nodes) != 1 {
		t.Errorf("--root is not read alone: %v", err)
	}
	g, err := readMachine("", "")
	if err != nil || len(g.Of(graph.CPU)) < 2 || slices.ContainsFunc(g.Nodes, func(n graph.Node) bool { return n.ID == "gpu:0000:d2:00.0" }) {
		t.Errorf("want the file's NUMA nodes without its made-up GPUs: %v", err)
	}
	t.Setenv("WEFT_TOPO_FILE", "")
	if _, err := readMachine("", ""); err != nil {
		t.Errorf("NCCL goes on without its topology file, but: %v", err)
	}
	t.Setenv("WEFT_TOPO_FILE", "/no/file")
	if g, err := readMachine(sample, ""); err != nil || len(g.Of(graph.GPU)) != 8 {
		t.Errorf("--xml is not read alone: %v", err)
	}

	sys := t.TempDir()
	if err := os.Mkdir(filepath.Join(sys, "class"), 0o700); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][2]string{
		"not both": {sample, sys}, "is a file": {"", sample}, "folder above": {"", sys}, "no such file": {"", "/no/folder"},
		`WEFT_TOPO_FILE="/no/file"`: {},
	} {
		if _, err := readMachine(args[0], args[1]); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}
