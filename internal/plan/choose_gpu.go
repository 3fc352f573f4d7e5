package plan

import (
	"slices"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/sched"
)

// The bytes in a call's longer buffer from which the GPUs of one host run its schedule. A
// shorter call is copied to the host and run there.
const (
	// OnGPUsFrom holds at first, and where ranks share a GPU: their kernels take turns, which
	// costs as much as copying this.
	OnGPUsFrom = 2 << 20

	// OnOwnGPUsFrom holds once each rank is known to have a GPU of its own. The host sums
	// less than this in the time of the launches.
	OnOwnGPUsFrom = 64 << 10

	// oneStepTo is the longest reduction for which reading everything costs peers less than a second step.
	oneStepTo = 512 << 10
)

// GPUPlanner plans the calls that the GPUs of one host run by themselves.
type GPUPlanner struct {
	Layout *sched.Layout
	algo   string
}

// OnGPUs returns nil unless the ranks are few, and share one region.
func (p *Planner) OnGPUs() *GPUPlanner {
	if !p.OneRegion() || len(p.ranks) > ptx.MaxSources {
		return nil
	}
	return &GPUPlanner{p.Layout.OnGPUs(), p.algo}
}

// Runs reports whether GPUs can run c, unless the settings bind it to an algorithm that they cannot.
func (g *GPUPlanner) Runs(c sched.Collective) bool {
	return c < sched.Barrier && (g.bound(sched.GPUAlgorithms(c)) >= 0 || g.bound(sched.Algorithms[c]) < 0)
}

func (g *GPUPlanner) bound(among []*sched.Algorithm) int {
	return slices.IndexFunc(among, func(a *sched.Algorithm) bool { return a.Name == g.algo })
}

// Choose plans c for a class of sizes, with the staging buffers in the GPUs' own memory or else in the host's.
func (g *GPUPlanner) Choose(c sched.Collective, class int, peers bool) sched.Plan {
	all := sched.GPUAlgorithms(c)
	chosen := g.bound(all)
	switch {
	case chosen >= 0:
	case 1<<class <= oneStepTo, peers && g.Layout.Size() == 2: // two peers move the same bytes either way
		chosen = 0
	default:
		chosen = len(all) - 1
	}
	return g.Layout.Plan(all[chosen], c, 1<<class)
}
