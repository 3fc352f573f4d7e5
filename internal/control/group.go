package control

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/agree"
	"github.com/weftccl/weft/internal/control/overlay"
	"github.com/weftccl/weft/internal/host/secure"
)

// openGrace lets a child that all its members did reach open after its parent has failed.
const openGrace = time.Second

// Group is the control plane of one communicator. It numbers its members from
// 0. Its methods are safe for concurrent use.
type Group struct {
	job        *job
	id         uint64
	rank, size int
	members    []int // their ranks in the job; nil if those are the same
	neighbours []int

	err       atomic.Pointer[error]
	done      chan struct{}
	callbacks sync.WaitGroup

	// The rest is guarded by job.mu.
	parent   *Group // from Sub until Opened
	engine   Engine
	deferred []func(Engine) // callbacks from before Attach
	closed   bool
	failure  []byte        // err as a message
	news     chan struct{} // made by a waiter, and closed by the next event
	watched  map[int]bool
	gone     map[int]departure
	streams  map[streamKey]*stream
	exchange exchange
	inquiry  inquiry

	agreement         *agree.Machine
	shrinking, shrunk bool
}

// departure records that a member has closed.
type departure struct {
	when    time.Time
	cause   error
	orderly bool // it said so itself, and its last report is complete
}

// newGroup needs job.mu, as do all of Group's unexported methods that do not
// take it themselves.
func (j *job) newGroup(id uint64, rank, size int, members []int) *Group {
	g := &Group{
		job: j, id: id, rank: rank, size: size, members: members,
		done: make(chan struct{}), watched: map[int]bool{}, gone: map[int]departure{}, streams: map[streamKey]*stream{},
	}
	j.groups[id] = g
	delete(j.farewells, id)
	g.neighbours = overlay.Neighbours(rank, size)
	g.watch(g.neighbours...)
	g.watchHost()
	for _, l := range j.early[id] {
		j.earlyBytes -= cap(l.msg)
		j.route(l.from, l.msg)
	}
	delete(j.early, id)
	for lost, l := range j.losses {
		if peer := g.rankOf(lost); peer >= 0 {
			g.lose(peer, l)
		}
	}
	return g
}

// watchHost watches the next member on this host, so that each process there
// has a watcher that can see it exit.
func (g *Group) watchHost() {
	for i := 1; i < g.size; i++ {
		if peer := (g.rank + i) % g.size; g.job.table.SameHost(g.jobRank(peer), g.job.cfg.Rank) {
			g.watch(peer)
			return
		}
	}
}

func (g *Group) watch(peers ...int) {
	for _, peer := range peers {
		if _, left := g.gone[peer]; !left && !g.watched[peer] {
			g.watched[peer] = true
			g.job.node.Watch(g.jobRank(peer))
		}
	}
}

func (g *Group) unwatch(peer int) {
	if g.watched[peer] {
		delete(g.watched, peer)
		g.job.node.Unwatch(g.jobRank(peer))
	}
}

func (g *Group) jobRank(rank int) int {
	if g.members == nil {
		return rank
	}
	return g.members[rank]
}

// rankOf undoes jobRank. It returns -1 for a rank that is no member.
func (g *Group) rankOf(jobRank int) int {
	if g.members == nil {
		return jobRank
	}
	return slices.Index(g.members, jobRank)
}

// Rank returns this member's rank.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of members.
func (g *Group) Size() int { return g.size }

// Host returns the name of a member's host.
func (g *Group) Host(rank int) string { return g.job.table.Host(g.jobRank(rank)) }

// Facts is the old name of Info.
func (g *Group) Facts(rank int) []byte { return g.Info(rank) }

// Info returns a member's Config.Info. The caller must not change it.
func (g *Group) Info(rank int) []byte { return g.job.table.Facts(g.jobRank(rank)) }

// Key returns a secret for one purpose, the same on all members of this group.
func (g *Group) Key(label string) [32]byte { return secure.Derive(g.job.key, "group "+label, g.id) }

// Err returns why the group has failed, ErrClosed if it has only been closed, or nil.
func (g *Group) Err() error {
	if err := g.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Done is closed once Err is not nil.
func (g *Group) Done() <-chan struct{} { return g.done }

// Attach gives the group its engine, which first hears of what it has missed.
func (g *Group) Attach(e Engine) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.engine = e
	for _, f := range g.deferred {
		g.tell(f)
	}
	g.deferred = nil
}

// tell calls the engine, when there is one, with no lock held.
func (g *Group) tell(f func(Engine)) {
	if e := g.engine; e == nil {
		g.deferred = append(g.deferred, f)
	} else if !g.closed {
		g.callbacks.Go(func() { f(e) })
	}
}

// changes returns a channel that the next event closes.
func (g *Group) changes() <-chan struct{} {
	if g.news == nil {
		g.news = make(chan struct{})
	}
	return g.news
}

func (g *Group) wake() {
	if g.news != nil {
		close(g.news)
		g.news = nil
	}
}

// sleep releases job.mu until an event, or until either channel is ready.
func (g *Group) sleep(done <-chan struct{}, alarm <-chan time.Time) (rang bool) {
	news := g.changes()
	g.job.mu.Unlock()
	defer g.job.mu.Lock()
	select {
	case <-news:
	case <-done:
	case <-alarm:
		return true
	}
	return false
}

// Sub returns a child group with no traffic. Every rank in members, which lists
// ranks of g in their new order, calls it with the same arguments and an id not
// used before. It returns nil to a rank that is not listed.
//
// A member may give up after the others have made the child, and never come. So
// until Opened, the child fails soon after g does, and with g's error.
func (g *Group) Sub(id uint64, members []int) *Group {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	child := g.child("split", id, members)
	if child != nil && !child.closed {
		child.parent = g
		child.followParent()
	}
	return child
}

// Opened says that a group from Sub has been set up, and no longer depends on
// its parent. On any other group it does nothing.
func (g *Group) Opened() {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.parent = nil
}

// parentErr returns the failure of the parent of a group that has not opened.
func (g *Group) parentErr() error {
	if g.parent == nil || g.parent.failure == nil {
		return nil
	}
	return g.parent.Err()
}

// followParent fails g soon, if its parent has failed and it does not open meanwhile.
func (g *Group) followParent() {
	if g.parentErr() == nil {
		return
	}
	time.AfterFunc(openGrace, func() {
		g.job.mu.Lock()
		defer g.job.mu.Unlock()
		if err := g.parentErr(); err != nil {
			g.fail(g.rankError(g.rank, err), false)
		}
	})
}

func (g *Group) child(how string, id uint64, ranks []int) *Group {
	rank := slices.Index(ranks, g.rank)
	if rank < 0 {
		return nil
	}
	members := make([]int, len(ranks))
	name := wire.Message(how)
	for i, r := range ranks {
		members[i] = g.jobRank(r)
		name = name.Int(r)
	}
	sum := secure.Derive(g.job.key, string(name), g.id, id)
	id = binary.LittleEndian.Uint64(sum[:])
	if g.closed {
		// The node may be gone, so the child is born closed.
		child := &Group{job: g.job, id: id, rank: rank, size: len(members), members: members, done: g.done, closed: true}
		child.err.Store(&errs.ErrClosed)
		return child
	}
	return g.job.newGroup(id, rank, len(members), members)
}

// Close leaves the group, which harms only members that wait on this one. The
// last group of a job closes its connections too, once the peers have been told.
func (g *Group) Close() error {
	last := g.describe(latest, briefHistory)
	j := g.job
	j.mu.Lock()
	if g.closed {
		j.mu.Unlock()
		return nil
	}
	g.closed = true
	healthy := g.end(errs.ErrClosed)
	farewell := g.leaveMessage(last)
	for peer := range g.size {
		if peer != g.rank && j.node.Linked(g.jobRank(peer)) {
			g.send(peer, farewell)
			g.unwatch(peer)
		}
	}
	j.remove(g.id, farewell)
	lastGroup := len(j.groups) == 0
	g.wake()
	j.mu.Unlock()

	g.callbacks.Wait()
	if lastGroup && j.node != nil {
		// Long enough to find another rail, unless something is known to be wrong.
		linger := 5 * time.Second
		if !healthy {
			linger = 500 * time.Millisecond
		}
		j.node.Close(min(linger, j.cfg.PeerTimeout))
	}
	return nil
}
