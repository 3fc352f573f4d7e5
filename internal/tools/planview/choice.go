package planview

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// choice is the algorithm that a running job picks for one size.
type choice struct {
	bytes     int
	estimates []plan.Estimate // the chosen one first
	why       string
}

// choose plans for these hosts as a job on them would.
func choose(job Job, hosts []graph.Host) ([]choice, error) {
	planner := plan.New(describe(hosts), plan.Options{Algo: job.Algo, Reproducible: job.Reproducible})
	if job.Algo != "" && !planner.Runs(job.Algo) {
		return nil, fmt.Errorf("WEFT_ALGO=%q: this job cannot run it; the algorithms are %s", job.Algo, strings.Join(sched.Algos(), ", "))
	}
	sizes := job.Sizes
	if sizes == nil {
		for bytes := 1 << 3; bytes <= 1<<30; bytes <<= 3 {
			sizes = append(sizes, bytes)
		}
	}
	floor := map[string]time.Duration{}
	for _, e := range planner.Estimates(sched.AllReduce, 1) {
		floor[e.Algo] = e.Time
	}
	var choices []choice
	for _, bytes := range sizes {
		estimates := planner.Estimates(sched.AllReduce, bytes)
		best := estimates[0]
		why := "bound by bandwidth"
		if best.Time <= 2*floor[best.Algo] {
			why = "bound by latency"
		}
		switch {
		case best.Algo == job.Algo:
			why += "; WEFT_ALGO asks for it"
		case len(estimates) == 1:
			why += "; nothing else fits this job"
		default:
			why += fmt.Sprintf("; next is %s at %s", estimates[1].Algo, human.Duration(estimates[1].Time))
		}
		choices = append(choices, choice{bytes, estimates, why})
	}
	return choices, nil
}

// describe gives what unpinned ranks on these hosts would tell each other.
func describe(hosts []graph.Host) []plan.RankInfo {
	var ranks []plan.RankInfo
	kinds := map[*graph.Graph]plan.RankInfo{}
	for index, host := range hosts {
		r, known := kinds[host.Graph]
		if !known {
			cpus := 0
			for _, node := range host.Graph.Nodes {
				cpus += len(node.CPUs)
			}
			cpus = min(cmp.Or(cpus, len(host.Seats)), math.MaxUint16) // if it lists none, one for each rank
			r = plan.RankInfo{NetMBs: plan.NetMBs(ports(host.Graph)), LastCPU: uint16(cpus - 1), CPUs: uint16(cpus), Shm: true, Network: true}
			kinds[host.Graph] = r
		}
		r.Host, r.Machine = uint64(index), uint32(index)
		for range host.Seats {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

// ports rates a machine's ports as a job would.
func ports(g *graph.Graph) []transport.Device {
	nodes := g.Of(graph.Net)
	if len(nodes) == 0 {
		nodes = g.Of(graph.NIC)
	}
	devices := make([]transport.Device, len(nodes))
	for i, node := range nodes {
		n := g.Nodes[node]
		devices[i] = transport.Device{Used: n.Standby == "", PathGBs: place.PathGBs(g, node, g.Links[n.Up].GBs)}
	}
	return devices
}
