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
	return p.ChooseFor(c, class, Traits{})
}

// Traits is what, beside its size, bears on a call's plan.
type Traits struct {
	// OnePass is for an average, or a type that is accumulated in a wider one. To be
	// reproducible, those may not pass a partial result from host to host.
	OnePass bool

	// Skewed says that some segments are much longer than the mean, which gave the class.
	Skewed bool
}

// ChooseFor is Choose for a call with some traits.
func (p *Planner) ChooseFor(c sched.Collective, class int, traits Traits) sched.Plan {
	return p.Layout.Plan(p.ranked(c, class, traits)[0], c, 1<<class)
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
	for _, a := range p.ranked(c, SizeClass(bytes), Traits{}) {
		estimates = append(estimates, Estimate{a.Name, time.Duration(p.predict(a, c, int64(bytes)))})
	}
	return estimates
}

// mostPeers is the largest job in which speed alone may connect one rank to all
// the others. Past it, connections and their memory grow with log n.
const mostPeers = 16

// ranked lists the algorithms that the settings admit, the cheapest first.
func (p *Planner) ranked(c sched.Collective, class int, traits Traits) []*sched.Algorithm {
	var admitted []*sched.Algorithm
	for _, a := range sched.Algorithms[c] {
		if p.breaksOrder(a, c) || p.reproducible && traits.OnePass && a.RoundsEachHost || !p.Layout.Supports(a, c) {
			continue
		}
		if a.Name == p.algo {
			return []*sched.Algorithm{a}
		}
		if a.RoundsEachHost && !p.reproducible {
			continue
		}
		admitted = append(admitted, a)
	}
	if p.parted && p.Hosts() > 1 {
		admitted = only(admitted, hierarchical)
	}
	// Passing the blocks of a large gather on from host to host would only add bytes.
	straight := (c == sched.Gather || c == sched.Scatter) && p.Hosts() > 1 && p.allBytes(c, 1<<class) >= mediumCall
	if len(p.ranks) > mostPeers && !straight {
		admitted = only(admitted, func(a *sched.Algorithm) bool { return !a.ConnectsAll })
	}
	if traits.Skewed && p.Hosts() > 1 && p.allBytes(c, 1<<class) >= mediumCall {
		// Only in these may a long segment fill a tile.
		admitted = only(admitted, hierarchical)
		// In a tree, the host of a long segment would carry it log h times.
		admitted = only(admitted, func(a *sched.Algorithm) bool { return a.Steady && p.Hosts() <= mostHops })
	}
	admitted = p.thrifty(admitted, c, class)
	times := map[*sched.Algorithm]int64{}
	for _, a := range admitted {
		times[a] = p.predict(a, c, 1<<class)
	}
	slices.SortStableFunc(admitted, func(x, y *sched.Algorithm) int { return cmp.Compare(times[x], times[y]) })
	return admitted
}

// A link's rate is often unknown, or shared with other jobs. So a call that is not small keeps
// near the fewest bytes on every kind of link, whatever the model says of its time.
const (
	mediumCall, mediumExcess = 256 << 10, 15 // bytes in all, and percent
	largeCall, largeExcess   = 8 << 20, 2

	// mostHops is the longest path that is worth taking to save bytes.
	mostHops = 128

	// AlwaysMerged and mostMerged are the sizes between which the model decides whether to
	// merge an all-to-all's blocks.
	AlwaysMerged, mostMerged = 4 << 10, 64 << 10
)

func hierarchical(a *sched.Algorithm) bool { return a.Medium == sched.Hierarchical }

// only keeps the preferred algorithms, if there are any.
func only(all []*sched.Algorithm, preferred func(*sched.Algorithm) bool) []*sched.Algorithm {
	if !slices.ContainsFunc(all, preferred) {
		return all
	}
	return slices.DeleteFunc(all, func(a *sched.Algorithm) bool { return !preferred(a) })
}

// thrifty keeps the algorithms that load the network least.
func (p *Planner) thrifty(admitted []*sched.Algorithm, c sched.Collective, class int) []*sched.Algorithm {
	bytes := p.allBytes(c, 1<<class)
	switch {
	case c == sched.AllToAll: // its bytes are the same either way
		return only(admitted, func(a *sched.Algorithm) bool {
			return hierarchical(a) && 1<<class <= mostMerged || !hierarchical(a) && 1<<class > AlwaysMerged
		})
	case p.Hosts() == 1 || bytes < mediumCall || c == sched.Barrier:
		return admitted
	case (c == sched.Gather || c == sched.Scatter) && p.Layout.OnePort():
		return admitted
	case !p.Layout.Flat():
		admitted = only(admitted, hierarchical) // no others know of ports, levels and slow hosts
	}

	loads := map[*sched.Algorithm][]sched.Load{}
	var least []sched.Load
	for _, a := range admitted {
		w := p.Layout.Work(p.Layout.Plan(a, c, 1<<class), 1<<16)[0] // at any one size
		loads[a] = w.Links
		if w.Hops > mostHops {
			continue
		}
		if least == nil {
			least = slices.Clone(w.Links)
		}
		for i, load := range w.Links {
			least[i].Bytes = min(least[i].Bytes, load.Bytes)
		}
	}
	excess := func(a *sched.Algorithm) (percent int64) {
		for i, load := range least {
			percent = max(percent, 100*(loads[a][i].Bytes-load.Bytes)/max(load.Bytes, 1))
		}
		return percent
	}
	allowed := int64(mediumExcess)
	if bytes >= largeCall {
		allowed = largeExcess
	}
	best := slices.MinFunc(admitted, func(x, y *sched.Algorithm) int { return cmp.Compare(excess(x), excess(y)) })
	return slices.DeleteFunc(admitted, func(a *sched.Algorithm) bool { return excess(a) > max(allowed, excess(best)) })
}

func (p *Planner) breaksOrder(a *sched.Algorithm, c sched.Collective) bool {
	return p.reproducible && reorders(a, c)
}

func reorders(a *sched.Algorithm, c sched.Collective) bool { return c.Reduces() && !a.Ordered }

// Runs reports whether the named algorithm can be bound: some collective of this
// job can use it, and it does not break a reproducible job's order.
func (p *Planner) Runs(name string) bool {
	if len(p.ranks) == 1 {
		return true
	}
	return anyNamed(name, p.Layout.Supports) && (!p.reproducible || KeepsOrder(name))
}

// KeepsOrder reports whether a reproducible job may be bound to the named algorithm.
func KeepsOrder(name string) bool {
	return !anyNamed(name, reorders)
}

func anyNamed(name string, holds func(*sched.Algorithm, sched.Collective) bool) bool {
	for c := range sched.Collective(sched.Collectives) {
		if slices.ContainsFunc(sched.Algorithms[c], func(a *sched.Algorithm) bool { return a.Name == name && holds(a, c) }) {
			return true
		}
	}
	return false
}
