package sched

import (
	"slices"

	"github.com/weftccl/weft/internal/sched/ringtree"
)

// Job is what the ranks know about each other. It is the same on every rank.
type Job struct {
	// Seats places each rank on a host.
	Seats []ringtree.Seat

	// NoShm holds the hosts whose ranks cannot share memory.
	NoShm map[int]bool

	// Ranks compete for Cores on the most crowded machine. Zero means that every
	// rank has a core.
	Ranks, Cores int

	// NetMBs is the slowest host's network bandwidth, in MB/s each way.
	// Zero means unknown.
	NetMBs int

	// Algo binds the collectives that have an algorithm of that name.
	Algo string

	// Reproducible admits only reductions that run left to right in rank order.
	Reproducible bool
}

// Layout arranges a job's ranks for the algorithms.
type Layout struct {
	job   Job
	n     int
	order []int // ranks in ring order
	place []int // each rank's index in order

	// An island is a run of order whose ranks share a board, or a lone rank.
	// ShmGroup i is order[starts[i]:starts[i+1]].
	starts   []int
	islandOf []int

	hosts      int
	mostOnHost int
	mostSeats  int // the ranks of the largest island
}

// NewLayout derives the ring order and the islands.
func NewLayout(job Job) *Layout {
	n := len(job.Seats)
	l := &Layout{job: job, n: n, order: ringtree.RingOrder(job.Seats), place: make([]int, n), islandOf: make([]int, n)}
	l.groupByCore()
	onHost := 0
	for i, rank := range l.order {
		host := job.Seats[rank].Host
		newHost := i == 0 || host != job.Seats[l.order[i-1]].Host
		if newHost {
			l.hosts++
			onHost = 0
		}
		if newHost || job.NoShm[host] {
			l.starts = append(l.starts, i)
		}
		onHost++
		l.place[rank], l.islandOf[rank] = i, len(l.starts)-1
		l.mostOnHost = max(l.mostOnHost, onHost)
		l.mostSeats = max(l.mostSeats, i+1-l.starts[len(l.starts)-1])
	}
	l.starts = append(l.starts, n)
	return l
}

// groupByCore puts the ranks that share a core side by side, where a crowded host
// has one board, so that most of a ring's hops stay in one cache. Ranks are dealt
// to cores in turn.
func (l *Layout) groupByCore() {
	job := &l.job
	if !l.Oversubscribed() || job.Ranks != l.n || job.Cores < 2 || job.NoShm[job.Seats[0].Host] ||
		slices.ContainsFunc(job.Seats, func(s ringtree.Seat) bool { return s != job.Seats[0] }) {
		return
	}
	slices.SortStableFunc(l.order, func(a, b int) int { return a%job.Cores - b%job.Cores })
}

// ShmGroup returns the ranks that share rank's board, by seat, and rank's seat.
func (l *Layout) ShmGroup(rank int) (ranks []int, seat int) {
	i := l.islandOf[rank]
	return l.island(i), l.place[rank] - l.starts[i]
}

func (l *Layout) island(i int) []int { return l.order[l.starts[i]:l.starts[i+1]] }

func (l *Layout) islands() int { return len(l.starts) - 1 }

// OneRegion reports whether two or more ranks, and all of them, share a board.
func (l *Layout) OneRegion() bool { return l.n > 1 && l.islands() == 1 }

// SharesMemory reports whether any ranks share a board.
func (l *Layout) SharesMemory() bool { return l.mostSeats > 1 }

func (l *Layout) hierarchical() bool { return l.islands() > 1 && l.mostSeats > 1 }

// Room is the size of a board's areas.
type Room struct {
	Slots, SlotBytes       int // each seat has Slots notes, of SlotBytes of payload
	Stagings, StagingBytes int
	LockstepStagings       int // of Stagings, which only plans in lockstep use
}

// Room sizes every board of the job, within about 20 MiB whatever the seats.
func (l *Layout) Room() Room {
	const header = 16 // the flag and the tag, which share a cache line with the payload
	room := Room{Slots: 64, SlotBytes: 4096 + 64 - header, Stagings: 10, LockstepStagings: 2, StagingBytes: min(l.mostSeats*256<<10, 3<<19)}
	if l.hierarchical() {
		// A bank holds a whole tile, which the network then cuts into many messages.
		room.Stagings, room.LockstepStagings, room.StagingBytes = 6, 0, 3<<20
	}
	switch {
	case l.mostSeats > 64:
		room.Slots, room.SlotBytes = 16, 320-header
	case l.mostSeats > 16:
		room.Slots, room.SlotBytes = 32, 1024+64-header
	case l.OneRegion() && l.Oversubscribed():
		// A root that runs further ahead gives up its core less often.
		room.Slots = min(256, 1024/l.mostSeats)
	}
	return room
}

// team is the ranks that run one algorithm together.
type team struct {
	n, me int
	rank  func(member int) int

	// before counts the ranks whose input is held by members below the given one.
	before func(member int) int
}

func identity(i int) int { return i }

// inRankOrder is the team of all ranks, as they are numbered.
func (l *Layout) inRankOrder(rank int) team {
	return team{n: l.n, me: rank, rank: identity, before: identity}
}

// inRingOrder is the team of all ranks, with those of a host side by side.
func (l *Layout) inRingOrder(rank int) team {
	return team{n: l.n, me: l.place[rank], rank: func(i int) int { return l.order[i] }, before: identity}
}

// onLane is the team of one rank from each island, each holding its island's sum.
func (l *Layout) onLane(rank, lane int) team {
	return team{
		n: l.islands(), me: l.islandOf[rank],
		rank:   func(i int) int { seats := l.island(i); return seats[lane%len(seats)] },
		before: func(i int) int { return l.starts[i] },
	}
}

// wrap brings a member's number into range.
func (t team) wrap(member int) int { return (member%t.n + t.n) % t.n }

// peer returns the rank of a member, counting round the team.
func (t team) peer(member int) int { return t.rank(t.wrap(member)) }

// weight counts the ranks behind count members from first on, round the team.
func (t team) weight(first, count int) int {
	first = t.wrap(first)
	if over := first + count - t.n; over > 0 {
		return t.before(t.n) - t.before(first) + t.before(over)
	}
	return t.before(first+count) - t.before(first)
}
