package sched

import "slices"

// Medium is what an algorithm moves data through.
type Medium uint8

// The media.
const (
	Messages     Medium = iota
	Region              // the shared region, which must hold every rank
	Hierarchical        // a shared region inside each shm group, and messages between them
	Private             // a job of one rank
)

// Algorithm is a named way to run some collectives. Each is declared in the file
// of its builders, with its cost for n ranks and segments of S bytes.
type Algorithm struct {
	Name   string
	Medium Medium

	Ordered     bool // it reduces left to right in rank order, in one pass
	ConnectsAll bool // some rank has a number of peers that grows with n, not log n

	// Steady says that between hosts each rank sends to one neighbour, in every round.
	Steady bool

	// RoundsEachHost qualifies Ordered: the pass is cut at each host, which changes the bits
	// of an average, and of a type that is accumulated in a wider one.
	RoundsEachHost bool

	needs      func(*Layout) bool // beyond its medium; may be nil
	lastResort bool               // it stays available when its scratch outgrows ScratchBytes
	methods    methods
}

type methods [Collectives]method

// method is how an algorithm runs one collective.
type method struct {
	build func(*builder)
	shape func(l *Layout, bytes int) shape

	// A method has work, or stages if it is composed of others.
	work   workFunc
	stages func(l *Layout, p Plan, tile int64) []Work

	off bool // see package tuning
}

func (a *Algorithm) method(c Collective) *method {
	if c == Barrier {
		c = AllReduce // of nothing
	}
	return &a.methods[c]
}

// Algorithms lists the candidates for each collective. Of two that cost the same,
// the earlier is chosen.
var Algorithms = [Collectives][]*Algorithm{
	AllReduce: {
		shared, sharedStar, sharedSplit, sharedRing, hostDoubling, hostRing, hostHalving, hostTree, hostChain,
		doubling, ring, halving, tree, leaders, star, direct, copyOnly,
	},
	Reduce:        {shared, sharedSplit, sharedRing, hostTree, hostHalving, hostRing, hostChain, tree, ring, leaders, star, direct, copyOnly},
	ReduceScatter: {shared, sharedRing, hostHalving, hostRing, hostChain, ring, halving, direct, star, copyOnly},
	AllGather:     {shared, sharedSplit, hostDoubling, hostRing, ring, doubling, direct, star, copyOnly},
	AllToAll:      {shared, sharedSplit, hostDirect, direct, star, copyOnly},
	Broadcast:     {shared, hostTree, hostDoubling, hostRing, tree, ring, leaders, star, copyOnly},
	Gather:        {shared, hostTree, hostDirect, star, copyOnly},
	Scatter:       {shared, hostTree, hostDirect, star, copyOnly},
	Barrier:       {shared, sharedStar, hostDoubling, doubling, leaders, star, copyOnly},
}

// Algos lists the names that WEFT_ALGO may hold.
func Algos() []string {
	var names []string
	for _, a := range slices.Concat(Algorithms[:]...) {
		if a.Medium != Private {
			names = append(names, a.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// copyOnly serves a job of one rank: no steps, and S bytes copied.
var copyOnly = &Algorithm{Name: "copy", Medium: Private, Ordered: true, methods: func() (all methods) {
	for c := range all {
		all[c] = method{
			build: (*builder).alone,
			shape: inRounds(1),
			work:  func(_, tile, _ int64) Work { return Work{Bytes: tile}.onEach(1) },
		}
	}
	return all
}()}

func (b *builder) alone() {
	if b.plan.Collective != Broadcast {
		b.storeOwn(dst, src)
	}
}
