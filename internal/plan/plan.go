// Package plan decides how a job runs each call: the order of its ring, the size of
// its shared regions, and an algorithm for each collective and size.
//
// Every rank derives the same plan from the same list of [RankInfo], in integers and
// with no I/O. New takes three steps:
//
//  1. summarize finds the hosts, the slowest network and the heaviest load.
//  2. The summary orders the ranks into a ring of shm groups.
//  3. geometry sizes the groups' shared regions.
//
// Choose then prices the work that package sched counts for each algorithm.
package plan

import (
	_ "embed" // for Digest
	"slices"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// Digest identifies this build's plans, schedules and region sizes. Ranks that
// differ in it cannot work together. TestGolden fails until it is up to date.
//
//go:embed digest.txt
var Digest string

// Options are the same on every rank.
type Options struct {
	// Algo binds the collectives that have an algorithm of that name.
	Algo string

	// Reproducible admits only reductions that run left to right in rank order.
	Reproducible bool

	// Parent is the planner of the communicator that was split or shrunk, whose
	// other ranks still take up cores.
	Parent *Planner
}

// Planner plans the calls of one communicator.
type Planner struct {
	Layout *sched.Layout

	ranks        []RankInfo
	load         load
	netMBs       int64
	algo         string
	reproducible bool
}

// New plans for one or more ranks, and keeps the slice.
func New(ranks []RankInfo, o Options) *Planner {
	s := summarize(ranks)
	if o.Parent != nil {
		s.load = o.Parent.load
	}
	groups := s.shmGroups()
	return &Planner{
		Layout: sched.NewLayout(s.topology(), s.machines(), geometry(groups, s.load.oversubscribed())),
		ranks:  ranks, load: s.load, netMBs: int64(s.netMBs), algo: o.Algo, reproducible: o.Reproducible,
	}
}

// Build makes one rank's schedule. Ranks need not agree on inPlace.
func (p *Planner) Build(chosen sched.Plan, rank, root int, inPlace bool) *sched.Schedule {
	return p.Layout.Build(chosen, rank, root, inPlace)
}

// Hosts counts the job's hosts.
func (p *Planner) Hosts() int { return p.Layout.Hosts }

// SameHost reports whether two ranks are on one host.
func (p *Planner) SameHost(a, b int) bool { return p.ranks[a].Host == p.ranks[b].Host }

// WithoutNetwork returns a rank that has no transport but shared memory, or -1.
func (p *Planner) WithoutNetwork() int {
	return slices.IndexFunc(p.ranks, func(r RankInfo) bool { return !r.Network })
}

// ShmGroup returns the ranks that share a region with rank, by local rank, and its own.
func (p *Planner) ShmGroup(rank int) (ranks []int, localRank int) { return p.Layout.ShmGroup(rank) }

// OneRegion reports whether two or more ranks, and all of them, share a region.
func (p *Planner) OneRegion() bool { return p.Layout.OneRegion() }

// SharesMemory reports whether any ranks share a region.
func (p *Planner) SharesMemory() bool { return p.Layout.Region.Ranks > 1 }

// Geometry sizes the shared region of rank's shm group.
func (p *Planner) Geometry(rank int) hostshm.Geometry {
	group, _ := p.ShmGroup(rank)
	g := p.Layout.Region
	g.Ranks = len(group)
	return g
}
