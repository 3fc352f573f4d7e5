package sched

import "cmp"

// Plan says how to run one collective on one class of sizes.
type Plan struct {
	Collective Collective
	Algo       string

	Tile  int // the most bytes of each segment that one tile holds
	Parts int // of a tile
	Depth int // tiles in the pipeline

	Shared bool // each tile takes an epoch of the shared region
	Inline bool // and its data fits in the slots, so that it needs no staging buffer

	// Lockstep says that no rank finishes a tile before all of its shm group have
	// begun it, so that a few slots and staging buffers are enough.
	Lockstep bool

	// Uneven says that the segments have lengths of their own. Only Build depends on it.
	Uneven bool

	algorithm *Algorithm
	rounds    int
	meets     bool // a barrier is added, to bring it into lockstep
	acrossHostsPlan
}

// Hierarchical reports whether p's algorithm has that medium.
func (p *Plan) Hierarchical() bool { return p.algorithm.Medium == Hierarchical }

// acrossHostsPlan is what the hierarchical algorithms add to a plan.
type acrossHostsPlan struct {
	channels int   // the rings or trees that run side by side between hosts
	units    int   // of each channel
	slack    []int // the rounds whose messages stay in flight for a whole iteration, in rising order

	publishes bool // local ranks hand their inputs to the owners in one hop
	packed    bool // blocks lie as close in the staging buffer as in scratch, to go in one message
}

const (
	// PartAlign is what the length of a part is a multiple of: a cache line, so
	// that two ranks never write to the same one.
	PartAlign = 64

	// ScratchBytes bounds a rank's scratch.
	ScratchBytes = 6 << 20

	// messagePart is the best length for a message: long enough to hide the cost
	// of a system call, short enough to stay in cache until it is reduced.
	messagePart = 1 << 20

	// regionPart is the best length for one thread's share of a block in a shared region:
	// several fit in a core's own cache, and each is worth the flag that announces it.
	// Other lengths, and two interleaved rings, are no faster.
	regionPart = 128 << 10

	// mostPhases bounds the rounds that a flag can count.
	mostPhases = 1<<16 - 1
)

// shape is what a method needs on a layout.
type shape struct {
	rounds int
	parts  int // of a tile; 1 by default

	partBytes int // memory permitting; messagePart or regionPart by default
	depth     int // tiles worth pipelining; Layout.depth(2) by default

	scratch int // blocks for each open tile, at the rank that needs most
	frames  int // open tiles, where that is fewer than depth
	staging int // blocks in a staging buffer

	inline, lockstep, meets bool // see Plan
	acrossHostsPlan
}

// inRounds is the shape of a method that needs no memory.
func inRounds(rounds int) func(*Layout, int) shape {
	return func(*Layout, int) shape { return shape{rounds: rounds} }
}

// depth returns the tiles to keep in flight. Inside a host there is no wire to
// keep busy, and finishing one tile before the next keeps it in cache, unless TCP's
// workers would then wait for each other.
func (l *Layout) depth(acrossHosts int) int {
	if l.Hosts == 1 && (!l.hasLanes() || l.OneRegion()) {
		return 1
	}
	return acrossHosts
}

// shape fills in a method's defaults, and shrinks its parts to fit in memory.
func (l *Layout) shape(a *Algorithm, c Collective, bytes int) shape {
	s := a.method(c).shape(l, bytes)
	s.parts = max(s.parts, 1)
	s.depth = min(cmp.Or(s.depth, l.depth(2)), s.rounds)
	if a.Medium == Region {
		// Workers need longer blocks, but a call that is one tile would overlap nothing.
		s.partBytes = regionPart * min(1+l.SpareCores, max(1, bytes/(4*regionPart)))
	}
	if l.onGPUs {
		s.partBytes = l.Region.StagingBytes
		if !s.lockstep {
			s.lockstep, s.meets = true, true
			s.rounds += 2
		}
	}
	s.partBytes = cmp.Or(s.partBytes, messagePart)
	if a.Medium == Messages {
		_, open := l.Window()
		s.partBytes = min(s.partBytes, max(PartAlign, open/(s.parts*c.rowSegments(l.n)*cmp.Or(s.frames, s.depth))))
	}
	if s.scratch > 0 {
		s.partBytes = min(s.partBytes, ScratchBytes/(s.scratch*cmp.Or(s.frames, s.depth)))
	}
	if s.staging > 0 {
		s.partBytes = min(s.partBytes, l.Region.StagingBytes/s.staging)
	}
	s.partBytes &^= PartAlign - 1
	return s
}

// Supports reports whether the layout has a's medium, and the memory that a needs
// to run c at any size.
func (l *Layout) Supports(a *Algorithm, c Collective) bool {
	switch {
	case l.n == 1 || a.Medium == Private:
		return l.n == 1 && a.Medium == Private
	case a.method(c).off, a.Medium == Region && !l.OneRegion(), a.Medium == Hierarchical && l.Hosts == 1:
		return false
	case a.Medium == Hierarchical && c.rowSegments(l.n)*PartAlign > stagedTile:
		return false // as its shape would say, but only after a census
	case a.needs != nil && !a.needs(l):
		return false
	}
	s := l.shape(a, c, 1<<30)
	return a.lastResort || s.partBytes > 0 && (s.staging == 0 || s.rounds < mostPhases)
}

// Plan sizes the tiles and the pipeline with which a runs c, on segments of up to
// the given size.
func (l *Layout) Plan(a *Algorithm, c Collective, bytes int) Plan {
	s := l.shape(a, c, bytes)
	p := Plan{
		Collective: c, Algo: a.Name,
		Tile: max(s.partBytes, PartAlign) * s.parts, Parts: s.parts, Depth: 1,
		Shared: s.staging > 0, Inline: s.inline, Lockstep: s.lockstep,
		algorithm: a, rounds: s.rounds, meets: s.meets, acrossHostsPlan: s.acrossHostsPlan,
	}
	if s.inline {
		p.Tile = bytes
	} else if bytes > p.Tile {
		p.Depth = s.depth
	}
	return p
}

// Build makes one rank's schedule. Ranks need not agree on inPlace.
func (l *Layout) Build(p Plan, rank, root int, inPlace bool) *Schedule {
	b := builder{Layout: l, plan: p, rank: rank, root: root, inPlace: inPlace, channel: NoChannel}
	p.algorithm.method(p.Collective).build(&b)
	if p.meets {
		b.meet()
	}
	return b.finish()
}
