package plan

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/sched"
)

// SizeClasses is the number of classes. Sizes past the last one are planned alike.
const SizeClasses = 31

// SizeClass groups sizes by powers of two. Plans differ only between classes.
func SizeClass(bytes int) int { return min(bits.Len(uint(max(bytes, 1)-1)), SizeClasses-1) }

// Choose plans c for a class of segment sizes.
func (p *Planner) Choose(c sched.Collective, class int) sched.Plan {
	return p.Layout.Plan(p.ranked(c, class)[0], c, 1<<class)
}

// Mapped plans an allreduce on buffers that all the ranks have mapped.
func (p *Planner) Mapped() sched.Plan {
	return p.Layout.Plan(sched.Mapped, sched.AllReduce, 1<<(SizeClasses-1))
}

// Estimate is an algorithm's predicted time.
type Estimate struct {
	Algo string
	Time time.Duration
}

// Estimates predicts the time of each algorithm that may run c on segments of
// the given size, the chosen one first and the others from best to worst.
func (p *Planner) Estimates(c sched.Collective, bytes int) []Estimate {
	var estimates []Estimate
	for _, a := range p.ranked(c, SizeClass(bytes)) {
		estimates = append(estimates, Estimate{a.Name, time.Duration(p.predict(a, c, int64(bytes)))})
	}
	return estimates
}

// mostPeers is the largest job in which speed alone may connect one rank to all
// the others. Past it, connections and their memory grow with log n.
const mostPeers = 16

// ranked lists the algorithms that the settings admit, the cheapest first.
func (p *Planner) ranked(c sched.Collective, class int) []*sched.Algorithm {
	var admitted, sparse []*sched.Algorithm
	for _, a := range sched.Algorithms[c] {
		if p.breaksOrder(a, c) || !p.Layout.Supports(a, c) {
			continue
		}
		if a.Name == p.algo {
			return []*sched.Algorithm{a}
		}
		admitted = append(admitted, a)
		if !a.ConnectsAll {
			sparse = append(sparse, a)
		}
	}
	if len(p.ranks) > mostPeers && len(sparse) > 0 {
		admitted = sparse
	}
	slices.SortStableFunc(admitted, func(x, y *sched.Algorithm) int {
		return cmp.Compare(p.predict(x, c, 1<<class), p.predict(y, c, 1<<class))
	})
	return admitted
}

func (p *Planner) breaksOrder(a *sched.Algorithm, c sched.Collective) bool {
	return p.reproducible && c.Reduces() && !a.Ordered
}

// Runs reports whether the named algorithm can be bound: some collective of this
// job can use it, and it does not break a reproducible job's order.
func (p *Planner) Runs(name string) bool {
	if len(p.ranks) == 1 {
		return true
	}
	runs := false
	for c := range sched.Collective(sched.Collectives) {
		for _, a := range sched.Algorithms[c] {
			if a.Name == name && p.breaksOrder(a, c) {
				return false
			}
			runs = runs || a.Name == name && p.Layout.Supports(a, c)
		}
	}
	return runs
}
