package view

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/plan"
)

// GPUPath is the way from a GPU to some GPUs of its host or, if it names none, to other hosts.
type GPUPath struct {
	GPU int   `json:"gpu"`
	To  []int `json:"to,omitempty"`
	plan.GPUPath
}

// Target says where the path leads.
func (p GPUPath) Target() string {
	switch {
	case len(p.To) == 0:
		return "other hosts"
	case len(p.To) == 1:
		return fmt.Sprint("GPU ", p.To[0])
	}
	return "GPUs " + human.Spans(p.To)
}

// GPUPaths lists paths.
type GPUPaths []GPUPath

// Add lists the path between two GPUs, in one entry with those that are alike.
func (l *GPUPaths) Add(from, to int, path plan.GPUPath) {
	if at := slices.IndexFunc(*l, func(p GPUPath) bool { return p.GPU == from && p.GPUPath == path }); at >= 0 {
		(*l)[at].To = append((*l)[at].To, to)
	} else {
		*l = append(*l, GPUPath{from, []int{to}, path})
	}
}

// AppendText writes a table, unless the list is empty.
func (l GPUPaths) AppendText(out *bytes.Buffer, heading string) {
	if len(l) == 0 {
		return
	}
	lines := []string{"from\tto\tpath\twhy"}
	for _, p := range l {
		lines = append(lines, fmt.Sprintf("GPU %d\t%s\t%s\t%s", p.GPU, p.Target(), p.Kind, human.Printable(p.Why)))
	}
	human.Section(out, heading, lines)
}

var namesAVendor = regexp.MustCompile(`^(gfx|[0-9a-f]{4}:)`)

// RunsCUDA reports whether a node is a GPU, and not known to be another vendor's than NVIDIA's.
func RunsCUDA(n graph.Node) bool {
	return n.Kind == graph.GPU && (strings.HasPrefix(n.Name, "10de:") || !namesAVendor.MatchString(n.Name))
}
