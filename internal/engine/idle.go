package engine

import (
	"slices"
	"sync"
	"time"
)

// A region's staging buffers are most of what a communicator costs. Getting them back takes
// milliseconds, so only a communicator that has been idle for a thousand times as long gives
// them up, and never one of the few that were used last.
const (
	idleTick    = 500 * time.Millisecond
	idleTicks   = 2
	keptRegions = 4
)

// regionUsers is the process's communicators that have a region.
type regionUsers struct {
	mu    sync.Mutex
	users []regionUser // the latest used first
	timer *time.Timer  // runs while there are more than keptRegions
}

type regionUser struct {
	comm      *Comm
	calls     uint64
	idleTicks int
}

var regions regionUsers

func (r *regionUsers) watch(c *Comm) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users = slices.Insert(r.users, 0, regionUser{comm: c})
	if r.timer == nil && len(r.users) > keptRegions {
		r.timer = time.AfterFunc(idleTick, r.tick)
	}
}

func (r *regionUsers) forget(c *Comm) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users = slices.DeleteFunc(r.users, func(u regionUser) bool { return u.comm == c })
	if r.timer != nil && len(r.users) <= keptRegions {
		r.timer.Stop()
		r.timer = nil
	}
}

func (r *regionUsers) tick() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timer == nil {
		return
	}
	for i := range r.users {
		u := &r.users[i]
		u.idleTicks = min(u.idleTicks+1, idleTicks)
		if calls := u.comm.executor.Journal.Started(); calls != u.calls {
			u.calls, u.idleTicks = calls, 0
		}
	}
	slices.SortStableFunc(r.users, func(a, b regionUser) int { return a.idleTicks - b.idleTicks })
	for _, u := range r.users[keptRegions:] {
		if c := u.comm; u.idleTicks == idleTicks && !c.region.Released() {
			c.collectives.borrow(c.executor.Rest)
		}
	}
	r.timer.Reset(idleTick)
}
