// Package plan decides how a job runs each call: the order of its ranks, its channels
// with their ports and shares, the size of its shared regions, and an algorithm for
// each collective and size.
//
// Every rank, and `weft plan`, derives the same plan from the same list of [RankInfo]
// and the same [Fabric], with no I/O. New takes these steps:
//
//  1. Place the ranks that nobody pinned, and order each host's along the fastest
//     ring of its graph (order.go).
//  2. Find the rails, and which of them each rank is near (rails.go, reach.go).
//  3. Spread the rails over channels, and give each an owner on every host (channels.go).
//  4. Group the hosts by their locations (fabric.go).
//  5. Size the shared regions (geometry.go).
//
// Choose then prices the work that package sched counts for each algorithm, and
// Route gives each message its connection and ports.
package plan

import (
	"crypto/sha256"
	_ "embed" // for Digest
	"fmt"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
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

	Fabric Fabric

	// Parent is the planner of the communicator that was split or shrunk, whose
	// other ranks still take up cores. It has placed the ranks already.
	Parent *Planner
}

// Planner plans the calls of one communicator.
type Planner struct {
	Layout *sched.Layout

	ranks        []RankInfo
	access       []*access // by rank
	channels     []channel
	parted       bool
	fabric       Fabric
	load         load
	algo         string
	reproducible bool
}

// New plans for one or more ranks. It keeps the slice, and fills in the nodes that it guesses.
func New(ranks []RankInfo, o Options) *Planner {
	s := summarize(ranks, o.Parent)
	t := s.topology(o.Fabric)
	return &Planner{
		Layout: sched.NewLayout(t, s.machines(), geometry(s.shmGroups(), portShares(s.channels), s.load)),
		ranks:  ranks, access: s.access, channels: s.channels, parted: s.parted, fabric: o.Fabric,
		load: s.load, algo: o.Algo, reproducible: o.Reproducible,
	}
}

// Sum digests all that the plan's schedules and routes depend on.
func (p *Planner) Sum() []byte {
	t := &p.Layout.Topology
	sum := sha256.New()
	fmt.Fprint(sum, Digest, p.algo, p.reproducible, p.load, p.channels, p.Layout.Region, t.Levels, t.Network, t.RDMA)
	var m wire.Message
	for _, h := range t.Hosts {
		m = m[:0].Bool(h.Shared).Int(len(h.Ranks))
		for _, rank := range h.Ranks {
			m = m.Int(rank).Uint(uint64(p.access[rank].has)).Uint(uint64(p.access[rank].near))
		}
		for _, group := range h.Location {
			m = m.Int(group)
		}
		for _, owner := range h.Owners {
			m = m.Int(owner.Local).Uint(uint64(h.PortMBs[owner.Port]))
		}
		sum.Write(m)
	}
	return sum.Sum(nil)[:8]
}

// Build makes one rank's schedule. Ranks need not agree on inPlace.
func (p *Planner) Build(chosen sched.Plan, rank, root int, inPlace bool) *sched.Schedule {
	return p.Layout.Build(chosen, rank, root, inPlace)
}

// Algo returns Options.Algo.
func (p *Planner) Algo() string { return p.algo }

// Hosts counts the job's hosts.
func (p *Planner) Hosts() int { return p.Layout.Hosts }

// SameHost reports whether two ranks are on one host.
func (p *Planner) SameHost(a, b int) bool { return p.ranks[a].Host == p.ranks[b].Host }

// SlowHosts returns a rank of each host whose ports claim to be clearly slower than most.
func (p *Planner) SlowHosts() (ranks []int) {
	for host, h := range p.Layout.Topology.Hosts {
		if ports := p.access[h.Ranks[0]].ports; p.Layout.Slow(host) && slices.ContainsFunc(ports, Port.trusted) {
			ranks = append(ranks, h.Ranks[0])
		}
	}
	return ranks
}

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
