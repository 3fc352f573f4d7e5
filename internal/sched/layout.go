package sched

import (
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/host/hostshm"
)

// Layout is how the planner has arranged a job's ranks. An shm group is a run of
// the ring whose ranks share a region, or a lone rank. A rank's index in its group
// is its local rank.
type Layout struct {
	Machines
	Topology Topology // with its hosts in ring order

	// Region sizes the largest group's shared region. The others differ only in Ranks.
	Region hostshm.Geometry

	onGPUs bool // see OnGPUs

	n        int
	order    []int // ranks in ring order
	position []int // each rank's index in order
	starts   []int // group i is order[starts[i]:starts[i+1]]
	groupOf  []int // by rank
	hostOf   []int // by rank

	mostGroups int   // on a host
	someAlone  bool  // a group has one rank
	inBlocks   []int // the groups in rank order, if each is a run of ranks

	slow  []bool // by host
	links []Link // the worst of each kind

	portChannels int     // so many channels use every port
	mostOwned    []owned // by any rank, of the first so many channels

	// nested has no slow children, and sparing has the slow hosts as such.
	nested, sparing *hierarchy
	segmentRow      func() []int
	censuses        sync.Map // by censusKey
}

// Machines is what algorithms know of the hardware.
type Machines struct {
	Hosts          int
	MostOnHost     int // ranks
	Oversubscribed bool
	SpareCores     int // that each rank has for workers

	// CoreGroups parts the ranks by the core that they get, for "leaders". The first
	// group is the largest.
	CoreGroups [][]int
}

// hasLanes reports whether workers carry the TCP messages. A single one would only take the rank's own work.
func (m Machines) hasLanes() bool { return m.SpareCores > 1 }

// NewLayout arranges the ranks in a ring that enters each host, rack and site once.
func NewLayout(t Topology, m Machines, region hostshm.Geometry) *Layout {
	t.Hosts = slices.Clone(t.Hosts)
	slices.SortStableFunc(t.Hosts, func(a, b Host) int { return slices.Compare(a.Location, b.Location) })
	var groups [][]int
	for i := range t.Hosts {
		groups = append(groups, t.Hosts[i].shmGroups()...)
	}
	order := slices.Concat(groups...)
	n := len(order)
	l := &Layout{Machines: m, Topology: t, Region: region, n: n, order: order, position: make([]int, n), starts: []int{0}, groupOf: make([]int, n)}
	for i, group := range groups {
		for local, rank := range group {
			l.position[rank] = l.starts[i] + local
			l.groupOf[rank] = i
		}
		l.starts = append(l.starts, l.starts[i]+len(group))
	}
	l.hostOf = make([]int, n)
	for i, h := range t.Hosts {
		for _, rank := range h.Ranks {
			l.hostOf[rank] = i
		}
		l.mostGroups = max(l.mostGroups, len(h.shmGroups()))
	}
	l.someAlone = slices.ContainsFunc(groups, func(group []int) bool { return len(group) == 1 })
	l.findLinks()
	if l.Hosts > 1 {
		l.findBlocks()
		l.findChannels()
		l.nested = l.newHierarchy(func(int) bool { return false })
		l.sparing = l.nested
		if l.SomeSlow() {
			l.sparing = l.newHierarchy(func(group int) bool {
				// Ranks that share a slow link but no memory still pass data among themselves.
				host := l.hostOfGroup(group)
				return l.slow[host] && len(l.group(group)) == len(t.Hosts[host].Ranks)
			})
		}
		l.segmentRow = sync.OnceValue(l.orderSegments)
	}
	return l
}

// HostOf returns the index of rank's host in l.Topology.Hosts.
func (l *Layout) HostOf(rank int) int { return l.hostOf[rank] }

// Size returns the number of ranks.
func (l *Layout) Size() int { return l.n }

// ShmGroup returns the ranks of rank's group, by local rank, and its own.
func (l *Layout) ShmGroup(rank int) (ranks []int, localRank int) {
	i := l.groupOf[rank]
	return l.group(i), l.position[rank] - l.starts[i]
}

func (l *Layout) group(i int) []int { return l.order[l.starts[i]:l.starts[i+1]] }

func (l *Layout) hostOfGroup(i int) int { return l.hostOf[l.order[l.starts[i]]] }

func (l *Layout) groups() int { return len(l.starts) - 1 }

// OneRegion reports whether two or more ranks, and all of them, share a region.
func (l *Layout) OneRegion() bool { return l.n > 1 && l.groups() == 1 }

// Hierarchical reports whether some ranks share a region, but not all the same one.
func (l *Layout) Hierarchical() bool { return l.groups() > 1 && l.groups() < l.n }
