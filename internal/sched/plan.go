package sched

import (
	"math/bits"
	"slices"
	"time"
)

// Version must change with any schedule, cost or board size, since ranks that
// differ in these cannot work together.
const Version = 6

// Plan says how to run one collective on one class of sizes. Every rank derives
// the same one, in integers, from the Job alone.
type Plan struct {
	Collective Collective
	Algo       string

	Tile  int // the most bytes of each segment that one tile holds
	Parts int // of a tile
	Depth int // tiles in the pipeline

	Shared bool // each tile takes a turn on the board
	Inline bool // and its data fits in the notes, so that it needs no bank

	// Lockstep says that no rank finishes a tile before all on its board have
	// begun it, so that a few notes and banks are enough.
	Lockstep bool

	build  func(*builder)
	rounds int
	lanes  int // across hosts: the lanes, and the round that has the island's sums
	summed int
}

// PartAlign is what the length of a part is a multiple of: a cache line, so
// that two ranks never write to the same one.
const PartAlign = 64

// SizeClass groups sizes by powers of two. Plans differ only between classes.
func SizeClass(bytes int) int { return min(bits.Len(uint(max(bytes, 1)-1)), SizeClasses-1) }

// SizeClasses is the number of classes. Sizes past the last one are planned alike.
const SizeClasses = 31

// Estimate is an algorithm's predicted time.
type Estimate struct {
	Algo string
	Time time.Duration
}

// Estimates predicts the time of each algorithm that may run c on segments of
// the given size, the chosen one first and the others from best to worst.
func (l *Layout) Estimates(c Collective, bytes int) []Estimate {
	var estimates []Estimate
	for _, a := range l.ranked(c, SizeClass(bytes)) {
		estimates = append(estimates, Estimate{a.name, time.Duration(l.predict(a, int64(bytes)))})
	}
	return estimates
}

// Choose plans c for a class of segment sizes.
func (l *Layout) Choose(c Collective, class int) Plan {
	return l.plan(l.ranked(c, class)[0], 1<<class)
}

// Mapped plans an allreduce on buffers that all the ranks have mapped.
func (l *Layout) Mapped() Plan { return l.plan(&mapped, 1<<(SizeClasses-1)) }

// mostPeers is the largest job in which speed alone may connect one rank to all
// the others. Past it, connections and their memory grow with log n.
const mostPeers = 16

// ranked lists the algorithms that the settings admit, the cheapest first.
func (l *Layout) ranked(c Collective, class int) []*algorithm {
	var admitted, bound []*algorithm
	for i := range algorithms {
		a := &algorithms[i]
		if a.collective != c || !l.admits(a) {
			continue
		}
		admitted = append(admitted, a)
		if a.name == l.job.Algo {
			bound = append(bound, a)
		}
	}
	if len(bound) > 0 {
		return bound
	}
	if sparing := slices.DeleteFunc(slices.Clone(admitted), (*algorithm).connectsAll); l.n > mostPeers && len(sparing) > 0 {
		admitted = sparing
	}
	limit := int64(1) << class
	slices.SortStableFunc(admitted, func(x, y *algorithm) int {
		return int(l.predict(x, limit) - l.predict(y, limit))
	})
	return admitted
}

func (l *Layout) admits(a *algorithm) bool {
	if l.job.Reproducible && a.collective.Reduces() && !a.ordered {
		return false
	}
	switch {
	case l.n == 1 || a.medium == nothing:
		return l.n == 1 && a.medium == nothing
	case a.medium == board && !l.OneRegion(), a.medium == boardAndMessages && !l.hierarchical():
		return false
	}
	s := a.shape(l, 1<<(SizeClasses-1))
	return s.chunk(l) >= PartAlign || a.lastResort
}

func (l *Layout) plan(a *algorithm, bytes int) Plan {
	s := a.shape(l, bytes)
	p := Plan{
		Collective: a.collective, Algo: a.name, build: a.build,
		Parts: s.parts, rounds: s.rounds, lanes: s.lanes, summed: s.summed,
		Shared: a.medium == board || a.medium == boardAndMessages, Inline: s.small, Lockstep: s.lockstep,
		Tile: max(s.chunk(l), PartAlign) * s.parts, Depth: 1,
	}
	if s.small {
		p.Tile = bytes
	} else if bytes > p.Tile {
		p.Depth = max(1, min(s.depth, s.rounds))
	}
	return p
}

// Build makes one rank's schedule. Ranks need not agree on inPlace.
func (l *Layout) Build(p Plan, rank, root int, inPlace bool) *Schedule {
	b := builder{Layout: l, plan: p, rank: rank, root: root, inPlace: inPlace}
	p.build(&b)
	return b.finish()
}

// Algos lists the names that Job.Algo may hold.
func Algos() []string {
	var names []string
	for _, a := range algorithms {
		if a.medium != nothing {
			names = append(names, a.name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Runs reports whether the named algorithm can be bound: some collective of this
// job can use it, and it does not break a reproducible job's order.
func (l *Layout) Runs(name string) bool {
	runs := l.n == 1
	for i := range algorithms {
		if a := &algorithms[i]; a.name == name && l.n > 1 {
			if l.job.Reproducible && a.collective.Reduces() && !a.ordered {
				return false
			}
			runs = runs || l.admits(a)
		}
	}
	return runs
}

// shape is the geometry of an algorithm on a layout.
type shape struct {
	parts, rounds int
	depth         int // tiles worth pipelining
	want          int // bytes in a part, memory permitting

	scratch int // blocks for each open tile, at the rank that needs most
	frames  int // open tiles, where that is fewer than depth

	bank     int // blocks in a bank
	small    bool
	lockstep bool

	lanes, summed int
}

// ScratchBytes bounds a rank's scratch.
const ScratchBytes = 6 << 20

// chunk returns the bytes in a part of a full tile.
func (s shape) chunk(l *Layout) int {
	chunk := s.want
	if s.scratch > 0 {
		frames := s.frames
		if frames == 0 {
			frames = max(1, min(s.depth, s.rounds))
		}
		chunk = min(chunk, ScratchBytes/(s.scratch*frames))
	}
	if s.bank > 0 {
		chunk = min(chunk, l.Room().StagingBytes/s.bank)
	}
	return chunk &^ (PartAlign - 1)
}
