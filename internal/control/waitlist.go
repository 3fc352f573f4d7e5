package control

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

// The member that a newcomer has checked in with floods that to the whole job, and
// again before each lease ends. So any group can take the newcomer, and nothing is
// left of it if both die.

// MaxWaiting is how many newcomers can wait at once. Any more keep trying.
const MaxWaiting = 4096

// waiter is a newcomer. One that is Gone is kept for its lease, to outdate older news.
type waiter struct {
	rendezvous.Newcomer
	since, until time.Time
}

// Waiting returns how many newcomers this member knows to be waiting.
func (g *Group) Waiting() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return 0
	}
	return min(len(g.job.waiters()), MaxWaiting) // which Grow takes
}

// waiters returns those that wait, the earliest first.
func (j *job) waiters() []waiter {
	j.expire()
	all := slices.DeleteFunc(slices.Collect(maps.Values(j.waiting)), func(w waiter) bool { return w.Gone })
	slices.SortFunc(all, func(a, b waiter) int { return cmp.Or(a.since.Compare(b.since), cmp.Compare(a.Number, b.Number)) })
	return all
}

func (j *job) expire() {
	now := time.Now()
	maps.DeleteFunc(j.waiting, func(_ int, w waiter) bool { return now.After(w.until) })
}

// Update takes news of a newcomer that has checked in here.
func (j *job) Update(n rendezvous.Newcomer) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.update(n, -1)
}

// Members describes the largest group, of the sound ones if there are any.
func (j *job) Members() (sample [][]netip.AddrPort, sound bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	var best *Group
	for _, g := range j.groups {
		works := g.Fault() == nil
		if !g.tentative && (best == nil || works && !sound || works == sound && g.size > best.size) {
			best, sound = g, works
		}
	}
	if best == nil {
		return nil, false
	}
	return rendezvous.Sample(best.size, best.Addrs), sound
}

func (j *job) receiveNewcomer(from int, r *wire.Reader) {
	if n := rendezvous.ReadNewcomer(r); r.Err() == nil {
		j.update(n, from)
	}
}

// update keeps and floods what is new. It reports false if there is no room.
func (j *job) update(n rendezvous.Newcomer, from int) bool {
	w, known := j.waiting[n.Number]
	if !known {
		j.expire()
		w.since = time.Now()
	}
	switch {
	case known && n.Version <= w.Version:
		return true
	case !known && len(j.waiting) >= 2*MaxWaiting:
		return false
	}
	j.waiting[n.Number] = waiter{n, w.since, time.Now().Add(n.Lease)}
	told := map[int]bool{from: true}
	for _, g := range j.groups {
		g.tell(n, told)
		g.changed.Broadcast()
	}
	return true
}

// tellWaiting makes up for what a new group's neighbours have missed.
func (j *job) tellWaiting(g *Group) {
	for _, w := range j.waiters() {
		w.Lease = max(0, time.Until(w.until))
		g.tell(w.Newcomer, map[int]bool{})
	}
}

// tell passes news to the neighbours that have not been told.
func (g *Group) tell(n rendezvous.Newcomer, told map[int]bool) {
	for _, peer := range g.neighbours {
		if number := g.jobRank(peer); !told[number] && g.Fault() == nil && !g.left(peer) {
			told[number] = true
			g.send(peer, n.AppendTo(wire.Message{}.Uint(g.id).Int(kindNewcomer)))
		}
	}
}

// meet gets to know the members of a roster, of whom none is waiting any more.
func (j *job) meet(roster mesh.Roster) {
	defer j.Node.Learn(roster)
	for place := range roster.Len() {
		number := roster.Number(place)
		if _, known := j.waiting[number]; known || !j.Node.Knows(number) && roster.ID(place) != number && len(j.waiting) < MaxWaiting {
			gone := rendezvous.Newcomer{Number: number, Version: math.MaxUint64, Gone: true}
			j.waiting[number] = waiter{Newcomer: gone, until: time.Now().Add(j.cfg.PeerTimeout)}
		}
	}
}
