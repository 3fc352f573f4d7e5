package planview

import (
	"slices"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan/view"
)

// hostPaths are the paths out of the GPUs that a host's ranks are at.
type hostPaths struct {
	Host  int           `json:"host"`
	Paths view.GPUPaths `json:"paths"`
}

// findGPUPaths covers the first host of each sort.
func (r *Report) findGPUPaths(job Job) {
	seen := map[*graph.Graph]bool{}
	for index, host := range r.members {
		if seen[host.Graph] {
			continue
		}
		seen[host.Graph] = true
		if paths := gpuPaths(job, host, len(r.members) > 1); len(paths) > 0 {
			r.gpuPaths = append(r.gpuPaths, hostPaths{index, paths})
		}
	}
}

func gpuPaths(job Job, host graph.Host, network bool) (paths view.GPUPaths) {
	g, h := host.Graph, hardware(host.Graph, job.FromFile)
	ranksAt := map[int]int{}
	for _, seat := range host.Seats {
		ranksAt[seat]++
	}
	gpus := slices.DeleteFunc(g.Of(graph.GPU), func(node int) bool { return ranksAt[node] == 0 || !view.RunsCUDA(g.Nodes[node]) })
	for _, a := range gpus {
		from := g.Nodes[a]
		for _, b := range gpus {
			if to := g.Nodes[b]; a != b || ranksAt[a] > 1 {
				paths.Add(from.Index, to.Index, job.GPU.Between(g, from.ID, to.ID))
			}
		}
		if network {
			paths = append(paths, view.GPUPath{GPU: from.Index, GPUPath: job.GPU.ToNetwork(h, from.ID, nil)})
		}
	}
	return paths
}
