package control

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// openGrace lets a child that all its members did reach open after its parent has failed.
const openGrace = time.Second

// Group is the control plane of one communicator. It numbers its members from
// 0, and ties its parts to the job. Its methods are safe for concurrent use.
type Group struct {
	*member   // failures
	*barrier  // Exchange
	*streams  // Stream
	*reports  // Mismatch and Blame
	*stalls   // Stalled
	*shrinker // Shrink
	*closing  // Announce and Reconcile

	job     *job
	roster  mesh.Roster // that of Join, or of the latest Grow that it stems from
	members []int       // their places in it; nil if those are their ranks
	watched map[int]bool

	// tentative marks a larger group that the members have not agreed on. One who
	// leaves it may go on in another.
	tentative bool
	rounds    uint64 // of Grow
}

func (j *job) newGroup(id uint64, rank, size int, roster mesh.Roster, members []int) *Group {
	g := &Group{job: j, roster: roster, members: members, watched: map[int]bool{}}
	g.member = newMember(id, rank, size, j.cfg, &j.mu)
	g.host, g.memberID = g.Host, g.ID
	g.onEnd = g.ended
	g.transmit = func(peer int, msg []byte) error { return j.Node.Send(g.jobRank(peer), msg) }
	g.streams = newStreams(g.member)
	g.reports = newReports(g.member)
	g.started = func() uint64 { return g.describe(latest, 0).started }
	g.stalls = newStalls(g.reports, func(peer int) error { return j.Node.Unresponsive(g.jobRank(peer)) })
	g.refusing = func(peer int) error { return j.Node.Refusing(g.jobRank(peer)) }
	g.barrier = &barrier{member: g.member, onStall: g.stalled, gathered: map[int][]byte{}}
	g.closing = newClosing(g.reports, func(peer int) bool { return j.Node.Linked(g.jobRank(peer)) })
	g.shrinker = newShrinker(g.member, g.watch)
	return g
}

func (g *Group) watch(peers ...int) {
	for _, peer := range peers {
		if !g.left(peer) && !g.watched[peer] {
			g.watched[peer] = true
			g.job.Node.Watch(g.jobRank(peer))
		}
	}
}

func (g *Group) unwatch(peer int) {
	if g.watched[peer] {
		delete(g.watched, peer)
		g.job.Node.Unwatch(g.jobRank(peer))
	}
}

// jobRank returns a member's number in the mesh.
func (g *Group) jobRank(rank int) int { return g.roster.Number(g.Place(rank)) }

// rankOf undoes jobRank, or returns -1.
func (g *Group) rankOf(number int) int {
	if number < g.size && g.jobRank(number) == number {
		return number
	}
	for rank := range g.size {
		if g.jobRank(rank) == number {
			return rank
		}
	}
	return -1
}

// Place returns a member's rank in the group of the Join or Grow that this one stems from.
func (g *Group) Place(rank int) int {
	if g.members == nil {
		return rank
	}
	return g.members[rank]
}

// ID returns a member's rank at Join, or the number that it got as a newcomer.
func (g *Group) ID(rank int) int { return g.roster.ID(g.Place(rank)) }

// Name returns a number that all members of this group have, and no other group.
func (g *Group) Name() uint64 { return g.id }

// Addrs returns where a member listens.
func (g *Group) Addrs(rank int) []netip.AddrPort { return g.roster.Addrs(g.Place(rank)) }

// Host returns the name of a member's host.
func (g *Group) Host(rank int) string { return g.roster.Host(g.Place(rank)) }

// Info returns a member's Config.Info. The caller must not change it.
func (g *Group) Info(rank int) []byte { return g.roster.Info(g.Place(rank)) }

// Key returns a secret for one purpose, the same on all members of this group.
func (g *Group) Key(label string) [32]byte { return secure.Derive(g.job.Key, "group "+label, g.id) }

// Withdraw says that nothing sent to a member so far needs to arrive. If this rank has
// never reached it, that is then no failure.
func (g *Group) Withdraw(rank int) { g.job.Node.Withdraw(g.jobRank(rank)) }

// Attach gives the group its engine, which hears of the streams that it has missed.
func (g *Group) Attach(e Engine) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.engine = e
	g.announceTo(e.Incoming)
}

// Sub returns a child group with no traffic. Every rank in members, which lists
// ranks of g in their new order, calls it with the same arguments and an id not
// used before. It returns nil to a rank that is not listed.
//
// A member may give up after the others have made the child, and never come. So
// until Opened, the child fails soon after g does.
func (g *Group) Sub(id uint64, members []int) *Group {
	g.mu.Lock()
	defer g.mu.Unlock()
	child := g.child("split", id, members)
	if child != nil {
		child.parent = g.member
		child.followParent()
	}
	return child
}

// Opened says that a group from Sub has been set up, and no longer depends on
// its parent. On any other group it does nothing.
func (g *Group) Opened() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.parent = nil
}

// Renumber turns an error from setting up a child of g into an error of g, for a
// caller who will never have that child, which may be nil.
func (g *Group) Renumber(child *Group, err error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var rankErr *errs.RankError
	var mismatch *errs.MismatchError
	switch {
	case child == nil || !errors.As(err, &rankErr) && !errors.As(err, &mismatch):
		return err
	case g.account() != nil && (rankErr == nil || rankErr.Rank != child.rank):
		return g.Fault()
	case rankErr == nil:
		return g.identify(errs.Mismatch(child.inParent[mismatch.Ranks[0]], mismatch.Calls[0], child.inParent[mismatch.Ranks[1]], mismatch.Calls[1]))
	}
	if inherited, ok := errors.AsType[parentError](rankErr.Cause); ok {
		return inherited.error
	}
	return g.rankError(child.inParent[rankErr.Rank], rankErr.Cause)
}

// parentError is the failure of a child's parent, in the parent's numbering.
type parentError struct{ error }

func (e parentError) Unwrap() error { return e.error }

// followParent fails g soon, if its parent has failed and it does not open meanwhile.
func (g *Group) followParent() {
	if g.parentErr() == nil {
		return
	}
	time.AfterFunc(openGrace, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if err := g.parentErr(); err != nil {
			g.blame(g.rank, parentError{err})
		}
	})
}

func (g *Group) ended() {
	g.wakeReaders(func(int) bool { return true })
	for _, child := range g.job.groups {
		if child.parent == g.member {
			child.followParent()
		}
	}
}

// Shrink returns a group of the members that are left, in their old order. It
// leaves out those that have died or closed, those that any caller lists, and,
// if the rest are a majority of g, those that do not answer. All others must call
// it. It works on a failed group, and leaves g as it is, to be closed. After an
// error it may be called again. exclude holds only ranks of g.
func (g *Group) Shrink(ctx context.Context, exclude []int) (*Group, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	survivors, err := g.agree(ctx, exclude, false)
	if err != nil {
		return nil, err
	}
	return g.smaller(survivors), nil
}

// smaller returns the group that was agreed on.
func (g *Group) smaller(survivors []int) *Group {
	for _, peer := range g.agreement.MayLive() {
		g.job.Node.LeaveOut(g.jobRank(peer))
	}
	return g.child("shrink", 0, survivors)
}

func (g *Group) child(how string, id uint64, ranks []int) *Group {
	rank := slices.Index(ranks, g.rank)
	if rank < 0 {
		return nil
	}
	members := make([]int, len(ranks))
	name := wire.Message(how)
	for i, r := range ranks {
		members[i] = g.Place(r)
		name = name.Int(r)
	}
	child := g.job.newGroup(g.childID(name, id), rank, len(members), g.roster, members)
	child.inParent = slices.Clone(ranks)
	return g.start(child)
}

func (g *Group) childID(name []byte, id uint64) uint64 {
	sum := secure.Derive(g.job.Key, string(name), g.id, id)
	return binary.LittleEndian.Uint64(sum[:])
}

func (g *Group) start(child *Group) *Group {
	if g.closed { // the node may be gone
		child.closed = true
		child.end(errs.ErrClosed)
	} else {
		g.job.add(child)
	}
	return child
}

// Close leaves the group, which harms only members that wait on this one. The
// last group of a job closes its connections too, once the peers have been told.
func (g *Group) Close() error {
	j := g.job
	g.mu.Lock()
	if g.closed {
		g.mu.Unlock()
		return nil
	}
	g.closed = true
	linger := 500 * time.Millisecond
	if g.Fault() == nil {
		linger = 5 * time.Second // long enough to find another rail
	}
	g.end(errs.ErrClosed)
	leave := g.leaveMessage()
	for peer := range g.size {
		if peer != g.rank && j.Node.Linked(g.jobRank(peer)) {
			g.send(peer, leave)
			g.unwatch(peer)
		}
	}
	j.remove(g.id, leave)
	last := len(j.groups) == 0
	g.changed.Broadcast()
	g.mu.Unlock()

	g.announcing.Wait()
	if last && j.Node != nil {
		j.Node.Close(min(linger, j.cfg.PeerTimeout))
	}
	return nil
}
