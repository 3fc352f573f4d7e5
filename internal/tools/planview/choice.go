package planview

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/sched/ringtree"
)

// choice is the algorithm that a running job picks for one size.
type choice struct {
	bytes     int
	estimates []sched.Estimate // the chosen one first
	why       string
}

// choose asks the scheduler what it would do with these hosts.
func choose(job Job, hosts []graph.Host) ([]choice, error) {
	layout := sched.NewLayout(describe(job, hosts))
	if job.Algo != "" && !layout.Runs(job.Algo) {
		return nil, fmt.Errorf("WEFT_ALGO=%q: this job cannot run it; the algorithms are %s", job.Algo, strings.Join(sched.Algos(), ", "))
	}
	sizes := job.Sizes
	if sizes == nil {
		for bytes := 1 << 3; bytes <= 1<<30; bytes <<= 3 {
			sizes = append(sizes, bytes)
		}
	}
	floor := map[string]time.Duration{}
	for _, e := range layout.Estimates(sched.AllReduce, 1) {
		floor[e.Algo] = e.Time
	}
	var choices []choice
	for _, bytes := range sizes {
		estimates := layout.Estimates(sched.AllReduce, bytes)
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

// describe gives the facts that unpinned ranks on these hosts would gather.
func describe(job Job, hosts []graph.Host) sched.Job {
	facts := sched.Job{Algo: job.Algo, Reproducible: job.Reproducible, Cores: 1}
	seen := map[*graph.Graph]bool{}
	for index, host := range hosts {
		for range host.Seats {
			facts.Seats = append(facts.Seats, ringtree.Seat{Host: index})
		}
		if seen[host.Graph] {
			continue
		}
		seen[host.Graph] = true
		mbs := networkMBs(host.Graph)
		facts.NetMBs = min(cmp.Or(facts.NetMBs, mbs), mbs)
		ranks, cpus := len(host.Seats), 0
		for _, node := range host.Graph.Nodes {
			cpus += len(node.CPUs)
		}
		if cores := cmp.Or(cpus, ranks); ranks*facts.Cores > facts.Ranks*cores {
			facts.Ranks, facts.Cores = ranks, cores
		}
	}
	return facts
}

// networkMBs adds up what each port can carry to and from host memory.
func networkMBs(g *graph.Graph) int {
	ports := g.Of(graph.Net)
	if len(ports) == 0 {
		ports = g.Of(graph.NIC)
	}
	fromCPU := map[int][]graph.Path{}
	total := 0
	for _, port := range ports {
		home := g.Home(port)
		if fromCPU[home] == nil {
			fromCPU[home] = g.Paths(home)
		}
		if g.Nodes[port].Standby == "" {
			total += int(1000 * fromCPU[home][port].GBs)
		}
	}
	return total
}
