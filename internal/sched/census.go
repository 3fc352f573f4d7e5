package sched

import (
	"maps"
	"slices"
)

// census counts what a forest asks of the links and of the hosts, in units.
type census struct {
	units, rounds int
	hops          int

	links []Load // see Work.Links

	path            int64 // summed over the rounds, the most that any group sends in each
	messages, moved int64 // sent and received by the busiest group

	// farRounds are those in which units cross a link above the hosts, or a slow host's.
	farRounds []int
}

type censusKey struct {
	pattern    pattern
	collective Collective
	pieces     int
}

// censusEdges is about how many edges a census looks at. In a larger job the first
// hosts stand for all.
const censusEdges = 1 << 14

// census counts one pass over a forest, or for an allreduce, one up and one down.
func (l *Layout) census(p pattern, c Collective, pieces int) *census {
	switch c { // a sum has the same trees, backwards
	case Reduce:
		c = Broadcast
	case ReduceScatter:
		c = AllGather
	default:
	}
	key := censusKey{p, c, pieces}
	if known, ok := l.censuses.Load(key); ok {
		return known.(*census)
	}
	counted := l.newForest(p, c, l.order[0], pieces).census(c == AllReduce)
	if c.Rooted() {
		l.allowForOtherRoots(counted, p, pieces)
	}
	l.censuses.Store(key, counted)
	return counted
}

// allowForOtherRoots raises the loads of a census to those that other roots cause: one in a
// rack of each size, and a slow one.
func (l *Layout) allowForOtherRoots(c *census, p pattern, pieces int) {
	const mostRoots = 4
	racks := l.nested.nodes[len(l.Topology.Levels)]
	sizes := []int{racks[0].hi}
	for group := 0; group < l.groups() && len(sizes) < mostRoots; group = racks[group].hi {
		if size := racks[group].hi - group; !slices.Contains(sizes, size) {
			sizes = append(sizes, size)
			for i, load := range l.newForest(p, Broadcast, l.group(group)[0], pieces).census(false).links {
				c.links[i].Bytes = max(c.links[i].Bytes, load.Bytes)
			}
		}
	}
	if l.SomeSlow() {
		c.links[slowLink].Bytes = max(c.links[slowLink].Bytes, c.links[hostLink].Bytes)
		c.links[hostLink].Bytes = c.links[slowLink].Bytes
	}
}

func (f *forest) census(bothWays bool) *census {
	l := f.layout
	c := &census{units: f.units, rounds: f.rounds, hops: f.rounds, links: l.noLoads()}
	if f.pattern == chains {
		c.hops -= f.delay(f.units - 1)
	}
	sampled := min(l.groups(), max(2, censusEdges/f.units))
	crossing := map[*node][2]int64{} // by way
	busiest := make([]int64, f.rounds)
	far := map[int]bool{}
	for group := range sampled {
		edges := f.edges(group)
		count := int64(0)
		for m := range f.messages(edges) {
			count++
			for level := 1; level < f.levels(); level++ {
				if n := f.nodes[level][group]; n != f.nodes[level][m[0].peer] {
					units := crossing[n]
					units[m[0].way()] += int64(len(m))
					crossing[n] = units
					far[m[0].round] = far[m[0].round] || level < f.levels()-1 || n.isSlow
				}
			}
		}
		for round := range runs(edges, func(a, b edge) bool { return a.round == b.round }) {
			var units [2]int64
			for _, e := range round {
				units[e.way()]++
			}
			busiest[round[0].round] = max(busiest[round[0].round], units[0], units[1])
		}
		c.messages = max(c.messages, count)
		c.moved = max(c.moved, int64(len(edges)))
	}

	for level := 1; level < f.levels(); level++ {
		for group := 0; group < sampled; group = f.nodes[level][group].hi {
			n := f.nodes[level][group]
			units := max(crossing[n][0], crossing[n][1])
			if bothWays {
				units = crossing[n][0] + crossing[n][1]
			}
			if n.hi > sampled && group > 0 {
				continue
			}
			load := &c.links[l.linkOf(level, group)]
			load.Bytes = max(load.Bytes, units*int64(n.hi-n.lo)/int64(min(n.hi, sampled)-n.lo))
		}
	}
	for level := range l.Topology.Levels {
		load := &c.links[firstLevelLink+level]
		load.Hops = int64(f.width(level+1) - 1)
		if f.pattern != chains {
			load.Hops = log2Ceil(load.Hops + 1)
		}
	}
	for _, units := range busiest {
		c.path += max(units, 1)
	}
	maps.DeleteFunc(far, func(_ int, is bool) bool { return !is })
	c.farRounds = slices.Sorted(maps.Keys(far))
	if bothWays {
		c.double()
	}
	return c
}

// double puts a pass up the trees before the one down. The links have both already.
func (c *census) double() {
	down := c.farRounds
	c.farRounds = mirrored(down, c.rounds)
	for _, round := range down {
		c.farRounds = append(c.farRounds, c.rounds+round)
	}
	for i := range c.links {
		c.links[i].Hops *= 2
	}
	c.rounds *= 2
	c.hops *= 2
	c.path *= 2
	c.messages *= 2
	c.moved *= 2
}

// mirrored returns where some of so many rounds fall when they are run backwards.
func mirrored(some []int, rounds int) []int {
	var turned []int
	for _, round := range slices.Backward(some) {
		turned = append(turned, rounds-1-round)
	}
	return turned
}
