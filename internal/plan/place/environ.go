package place

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/graph"
)

// localRankNames are the launchers' variables, inner launchers first.
var localRankNames = []string{
	"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
	"PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID",
}

// LocalRank returns this process's number on its host, or 0 if no launcher gives one.
func LocalRank(getenv func(string) string) uint16 {
	for _, name := range localRankNames {
		if n, err := strconv.ParseUint(strings.TrimSpace(getenv(name)), 10, 16); err == nil {
			return uint16(n)
		}
	}
	return 0
}

// AllGPUs returns every index into g.Of(graph.GPU).
func AllGPUs(g *graph.Graph) (gpus []int) {
	for gpu := range g.Of(graph.GPU) {
		gpus = append(gpus, gpu)
	}
	return gpus
}

// visibleGPUs reads a value of CUDA_VISIBLE_DEVICES, and returns indexes into
// g.Of(graph.GPU). Like CUDA, it stops at an entry that names no GPU.
func visibleGPUs(g *graph.Graph, visible string, root fs.FS) (gpus []int) {
	all := g.Of(graph.GPU)
	for entry := range strings.SplitSeq(visible, ",") {
		entry = strings.TrimSpace(entry)
		gpu := slices.IndexFunc(all, func(node int) bool { return names(entry, g.Nodes[node], root) })
		if gpu < 0 || slices.Contains(gpus, gpu) {
			break
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

// names reports whether entry is a GPU's index, or the start of the UUID that its driver shows.
func names(entry string, gpu graph.Node, root fs.FS) bool {
	if !strings.HasPrefix(entry, "GPU-") {
		index, err := strconv.Atoi(entry)
		return err == nil && index == gpu.Index
	}
	text, _ := fs.ReadFile(root, "proc/driver/nvidia/gpus/"+gpu.BusID+"/information") // no driver, no UUID
	return slices.ContainsFunc(strings.Fields(string(text)), func(word string) bool { return strings.HasPrefix(word, entry) })
}

// SlurmLocation returns the switches above this host, from Slurm's variables.
func SlurmLocation(getenv func(string) string) string {
	parts := strings.Split(getenv("SLURM_TOPOLOGY_ADDR"), ".")
	switches := len(parts) - 1
	// The rest is the node's name, which may hold dots itself.
	if pattern := getenv("SLURM_TOPOLOGY_ADDR_PATTERN"); pattern != "" {
		switches = min(switches, strings.Count(pattern, "."))
	}
	return strings.Join(parts[:switches], ".")
}
