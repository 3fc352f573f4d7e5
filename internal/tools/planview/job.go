package planview

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/sched"
)

// planJob plans for these hosts as a job on them would.
func planJob(job Job, hosts []graph.Host) (*view.Plan, error) {
	ranks, fabric, err := describe(job, hosts)
	if err != nil {
		return nil, err
	}
	planner := plan.New(ranks, plan.Options{Algo: job.Algo, Reproducible: job.Reproducible, Fabric: fabric})
	if job.Algo != "" && !planner.Runs(job.Algo) {
		return nil, fmt.Errorf("WEFT_ALGO=%q: this job cannot run it; the algorithms are %s", job.Algo, strings.Join(sched.Algos(), ", "))
	}
	return view.New(planner, func(rank int) string { return fmt.Sprint("host", ranks[rank].Host) }, job.Sizes), nil
}

// describe gives what ranks on these hosts would tell each other.
func describe(job Job, hosts []graph.Host) ([]plan.RankInfo, plan.Fabric, error) {
	var ranks []plan.RankInfo
	fabric := plan.Fabric{Hosts: map[uint64]plan.FabricHost{}}
	kinds := map[*graph.Graph][]plan.RankInfo{}
	for index, host := range hosts {
		if kinds[host.Graph] == nil {
			kinds[host.Graph] = describeHost(job, host)
		}
		for _, r := range kinds[host.Graph] {
			r.Host, r.Machine = uint64(index), uint32(index)
			ranks = append(ranks, r)
		}
		if len(job.Locations) > 0 {
			given := job.Locations[index%len(job.Locations)]
			location, err := plan.CleanLocation(given)
			if err != nil {
				return nil, fabric, fmt.Errorf("--location %q: %w", given, err)
			}
			fabric.Hosts[uint64(index)] = plan.FabricHost{Location: location}
		}
	}
	return ranks, fabric, nil
}

func describeHost(job Job, host graph.Host) []plan.RankInfo {
	h := hardware(host.Graph, job.FromFile)
	cpus := 0
	for _, node := range host.Graph.Nodes {
		cpus += len(node.CPUs)
	}
	cpus = min(cmp.Or(job.Cores, cpus, len(host.Seats)), math.MaxUint16)
	ranks := make([]plan.RankInfo, len(host.Seats))
	for i, seat := range host.Seats {
		ranks[i] = plan.RankInfo{Hardware: h, LastCPU: uint16(cpus - 1), CPUs: uint16(cpus), Shm: true, Network: true}
		if i > 0 && seat == host.Seats[i-1] {
			ranks[i] = ranks[i-1]
		} else if job.Pinned {
			h.Pin(&ranks[i], []int{seat})
		}
	}
	return ranks
}

// hardware takes the ports that a job would use. The NICs of a skeleton stand for its ports.
func hardware(g *graph.Graph, fromFile bool) *plan.Hardware {
	h := &plan.Hardware{Graph: g, GPUs: place.AllGPUs(g), Transport: "socket"}
	nodes := slices.DeleteFunc(g.Of(graph.Net), func(node int) bool { return g.Nodes[node].Standby != "" })
	if len(nodes) == 0 {
		nodes = g.Of(graph.NIC)
	}
	for _, node := range nodes[:min(len(nodes), plan.MaxPorts)] {
		n := g.Nodes[node]
		link := g.Links[n.Up]
		port := plan.Port{
			Name: n.Name, Number: n.Port, MBs: plan.MBs(plan.PathGBs(g, node, link.GBs)),
			Placed: fromFile || n.Kind == graph.NIC || g.Nodes[link.From].Kind != graph.CPU, Assumed: link.Assumed,
		}
		if n.Kind == graph.NIC || n.Name == "" {
			port.Name = n.ID
		}
		h.Ports = append(h.Ports, port)
		if n.RDMA {
			h.Transport, h.RDMA = "ib", true
		}
	}
	return h
}
