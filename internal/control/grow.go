package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
	"github.com/weftccl/weft/internal/host/secure"
)

// A group grows in these steps:
//
//  1. Its rank 0 invites newcomers, and tells the members who they are.
//  2. All of them set up a tentative group. Whatever fails there leaves the old one
//     sound, and the members start over.
//  3. The members run the agreement of Shrink, which gives the old group its one
//     successor: the tentative group, or a smaller one if a member was lost.
//  4. The new group passes a barrier. Only then does a newcomer count itself in, so
//     newcomers never make a majority for members whom the rest have left behind.

const (
	// roundTime is how long rank 0 waits for newcomers before the members ask each
	// other whether to give up, and inviteTime how long it waits for their answers.
	roundTime  = 200 * time.Millisecond
	inviteTime = 1500 * time.Millisecond

	// giveUpTime lets the members give up together.
	giveUpTime = 2 * inviteTime
)

// ErrNoNewcomers says that the members of a group gave up growing, which left it sound.
var ErrNoNewcomers = errors.New("gave up waiting for newcomers")

// SetUp readies a tentative group for use, on a member or a newcomer, and takes it
// over. Unless that group is then the result, discard is called, and must close it.
type SetUp func(context.Context, *Group) (discard func(), err error)

// WithGrace returns a context for Grow that ends somewhat after wanted.
func WithGrace(wanted context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(wanted))
	stopWatching := context.AfterFunc(wanted, func() {
		secure.Sleep(ctx, giveUpTime)
		cancel(context.Cause(wanted))
	})
	return ctx, func() {
		stopWatching()
		cancel(nil)
	}
}

// CanGrow says why Grow would fail at once, if it would.
func (g *Group) CanGrow() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.job.Node == nil {
		return errors.New("this job of one rank does not listen for others; give Join a Config.Addr or a Config.Store or, if it had one, see why with WEFT_LOG=info")
	}
	return g.checkUnused()
}

// Grow returns a group of g's members and n newcomers, which has been set up. If
// that group fails at its last step, it comes with the error, and can be shrunk.
// If g fails because of another member, Grow does as Shrink, and grown is false.
//
// Once wanted ends on any member, all fail with ErrNoNewcomers. The end of ctx breaks g.
func (g *Group) Grow(ctx, wanted context.Context, n int, setUp SetUp) (next *Group, grown bool, err error) {
	wanted, cancel := context.WithTimeoutCause(wanted, g.timeout, fmt.Errorf("%w after %v (WEFT_TIMEOUT)", context.DeadlineExceeded, g.timeout))
	defer cancel()
	larger, discard, err := g.prepare(ctx, wanted, n, setUp)
	if lost, ok := errors.AsType[*errs.RankError](err); err != nil && (!ok || lost.Rank == g.rank || errors.Is(err, ErrNoNewcomers)) {
		return nil, false, err
	}

	g.mu.Lock()
	survivors, err := g.agree(ctx, nil, larger != nil)
	grown = err == nil && g.agreement.Grown()
	if grown {
		larger.tentative = false
		g.job.nextID = max(g.job.nextID, larger.ID(larger.size-1)+1)
	} else if err == nil {
		next = g.smaller(survivors)
	}
	g.mu.Unlock()
	if !grown {
		if larger != nil {
			discard()
		}
		return next, false, err
	}
	_, err = larger.Exchange(ctx, nil)
	return larger, true, err
}

// prepare returns a tentative group that every member has set up.
func (g *Group) prepare(ctx, wanted context.Context, n int, setUp SetUp) (_ *Group, discard func(), _ error) {
	var reminder rendezvous.Reminder
	for began := time.Now(); ; {
		larger, err := g.round(ctx, wanted, n)
		if err != nil {
			return nil, nil, err
		}
		if larger == nil {
			if waited := time.Since(began); g.rank == 0 && reminder.Due(waited, g.timeout) {
				g.log.Warn("Grow is waiting for newcomers", "want", n, "have", g.Waiting(), "waited", waited.Round(time.Second))
			}
			continue
		}
		closeLarger, err := setUp(wanted, larger)
		discard := func() { g.abandon(larger, closeLarger) }
		var objection []byte
		if err != nil {
			larger.Fail(err)
			objection = []byte(clip(err.Error()))
		}
		objections, err := g.Exchange(ctx, objection)
		if err == nil && len(objections) == 0 {
			return larger, discard, nil
		}
		discard()
		if err != nil {
			return nil, nil, err
		}
		if g.rank == 0 && wanted.Err() == nil {
			g.log.Warn("the newcomers could not be let in, so Grow starts over", "cause", string(objections[slices.Min(slices.Collect(maps.Keys(objections)))]))
		}
	}
}

// abandon closes a tentative group, and forgets its newcomers once they have heard.
func (g *Group) abandon(larger *Group, closeLarger func()) {
	larger.Abort(errors.New("it gave up this attempt to grow"))
	closeLarger()
	var newcomers []int
	for rank := g.size; rank < larger.size; rank++ {
		newcomers = append(newcomers, larger.jobRank(rank))
	}
	j := g.job
	time.AfterFunc(j.cfg.PeerTimeout, func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.forget(func(peer int) bool { return slices.Contains(newcomers, peer) })
	})
}

// round returns a tentative group, or nil if there are too few newcomers so far.
func (g *Group) round(ctx, wanted context.Context, n int) (*Group, error) {
	var invited []*rendezvous.Invitation
	if g.rank == 0 && wanted.Err() == nil {
		invited = g.invite(wanted, n)
	}
	defer func() {
		for _, i := range invited {
			i.Cancel()
		}
	}()
	payloads, err := g.Exchange(ctx, g.propose(wanted, invited).encode())
	if err != nil {
		return nil, err
	}

	g.mu.Lock()
	g.rounds++
	var all proposal
	for _, rank := range slices.Sorted(maps.Keys(payloads)) {
		if err := all.merge(rank, payloads[rank]); err != nil {
			g.blame(rank, fmt.Errorf("it sent a %w", err))
		}
	}
	var larger *Group
	var roster []byte
	if all.giveUp == "" && len(all.newcomers) == n && g.Err() == nil {
		larger, roster = g.enlarge(all)
	}
	g.mu.Unlock()

	switch {
	case all.giveUp != "":
		return nil, fmt.Errorf("%w, with %d of %d there: %w", ErrNoNewcomers, g.Waiting(), n, all.whyGivenUp(wanted))
	case larger == nil:
		return nil, g.Err()
	}
	var admitting sync.WaitGroup
	for i, invitation := range invited {
		admitting.Go(func() {
			if err := invitation.Admit(wanted, larger.id, roster); err != nil {
				larger.Fail(larger.rankError(g.size+i, fmt.Errorf("it did not take its admission: %w", err)))
			}
		})
	}
	admitting.Wait()
	return larger, nil
}

// invite returns n invitations or none. It prefers those who have waited longest.
func (g *Group) invite(ctx context.Context, n int) []*rendezvous.Invitation {
	j := g.job
	var candidates []waiter
	g.mu.Lock()
	g.await(ctx, roundTime, func() bool {
		candidates = j.waiters()
		return len(candidates) >= n || g.Fault() != nil
	})
	g.mu.Unlock()
	if len(candidates) < n || n == 0 || g.Fault() != nil {
		return nil
	}

	inviting, cancel := context.WithTimeout(ctx, inviteTime)
	defer cancel()
	var mu sync.Mutex
	var answered int
	var all sync.WaitGroup
	invited := make([]*rendezvous.Invitation, len(candidates))
	for i, w := range candidates {
		all.Go(func() {
			// Later ones are asked by turns, in case some of the first are frozen.
			if !secure.Sleep(inviting, min(time.Duration(i/n)*roundTime, inviteTime/2)) {
				return
			}
			var err error
			invited[i], err = j.Invite(inviting, w.Newcomer)
			if errors.Is(err, rendezvous.ErrGone) {
				w.Version++
				w.Gone = true
				j.Update(w.Newcomer)
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				g.log.Debug("a newcomer did not take its invitation", "err", err)
				return
			}
			answered++
			if answered == n {
				cancel()
			}
		})
	}
	all.Wait()
	invited = slices.DeleteFunc(invited, func(i *rendezvous.Invitation) bool { return i == nil })
	keep := n
	if len(invited) < n {
		keep = 0
	}
	for _, i := range invited[keep:] {
		i.Withdraw()
	}
	if keep == 0 {
		secure.Sleep(inviting, roundTime/10) // another group may hold them
	}
	return invited[:keep]
}

// proposal is what a member says in a round. Most have nothing to say.
type proposal struct {
	nextID    int    // if that is more than the roster shows
	giveUp    string // who does
	timedOut  bool
	newcomers []mesh.Member // from rank 0
}

func (g *Group) propose(wanted context.Context, invited []*rendezvous.Invitation) (p proposal) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.job.nextID > g.nextInRoster() {
		p.nextID = g.job.nextID
	}
	if wanted.Err() != nil {
		p.giveUp = fmt.Sprintf("rank %d%s stopped", g.rank, errs.Member(g.rank, g.ID(g.rank)))
		p.timedOut = errors.Is(wanted.Err(), context.DeadlineExceeded)
	}
	for _, i := range invited {
		p.newcomers = append(p.newcomers, i.Member)
	}
	return p
}

// nextInRoster needs no search, since the last newcomers have the highest IDs. A
// group that grew by none may not, but then its members' nextID says so.
func (g *Group) nextInRoster() int { return g.roster.ID(g.roster.Len()-1) + 1 }

// whyGivenUp prefers this member's own cause.
func (p proposal) whyGivenUp(wanted context.Context) error {
	switch {
	case wanted.Err() != nil:
		return context.Cause(wanted)
	case p.timedOut: // one member's deadline is every member's
		return fmt.Errorf("%s: %w", p.giveUp, context.DeadlineExceeded)
	default:
		return fmt.Errorf("%s: %w", p.giveUp, context.Canceled)
	}
}

func (p proposal) encode() []byte {
	if p.nextID == 0 && p.giveUp == "" && len(p.newcomers) == 0 {
		return nil
	}
	return wire.Message{}.Int(p.nextID).Text(p.giveUp).Bool(p.timedOut).Bytes(mesh.EncodeRoster(p.newcomers))
}

// merge adds what one member has said.
func (p *proposal) merge(rank int, payload []byte) error {
	r := wire.Read(payload)
	p.nextID = max(p.nextID, r.Below(1<<31-MaxWaiting))
	if who, timedOut := r.Text(), r.Bool(); p.giveUp == "" {
		p.giveUp, p.timedOut = who, timedOut
	}
	roster, err := mesh.ParseRoster(r.Bytes())
	for place := 0; err == nil && rank == 0 && place < roster.Len(); place++ {
		p.newcomers = append(p.newcomers, roster.Member(place))
	}
	return cmp.Or(r.Err(), err)
}

// enlarge makes the tentative group, and returns its roster for the newcomers. A
// member may have failed the round, so until Opened that group fails soon after g.
func (g *Group) enlarge(p proposal) (_ *Group, encoded []byte) {
	members := make([]mesh.Member, g.size, g.size+len(p.newcomers))
	for rank := range members {
		members[rank] = g.roster.Member(g.Place(rank))
	}
	for i, m := range p.newcomers {
		m.ID = max(p.nextID, g.nextInRoster()) + i
		members = append(members, m)
	}
	encoded = mesh.EncodeRoster(members)
	roster, err := mesh.ParseRoster(encoded)
	if err != nil {
		g.blame(0, fmt.Errorf("it sent a %w", err))
		return nil, nil
	}
	g.job.meet(roster)
	larger := g.job.newGroup(g.childID([]byte("larger group"), g.rounds), g.rank, len(members), roster, nil)
	larger.tentative = true
	larger.parent = g.member
	for rank := range members {
		larger.inParent = append(larger.inParent, rank)
	}
	g.start(larger).followParent()
	return larger, encoded
}

// JoinRunning waits until a group of a running job has let this process in, and
// returns that group, which has been set up.
func JoinRunning(ctx context.Context, cfg Config, setUp SetUp) (*Group, error) {
	cfg.Newcomer = true
	if err := complete(ctx, &cfg); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.Timeout, fmt.Errorf("%w after %v (WEFT_TIMEOUT)", context.DeadlineExceeded, cfg.Timeout))
	defer cancel()
	for applicant := rendezvous.Apply(cfg); ; {
		met, err := applicant.Await(ctx)
		if err != nil {
			return nil, err
		}
		g := startJob(cfg, met)
		discard, err := setUp(ctx, g)
		if err == nil {
			_, err = g.Exchange(ctx, nil)
		}
		if err == nil {
			return g, nil
		}
		g.Fail(err)
		discard()
		if lost, ok := errors.AsType[*errs.RankError](err); !ok || lost.Rank == g.rank {
			return nil, err
		}
		cfg.Log.Info("the members gave up letting this newcomer in, so it waits again", "cause", err)
	}
}
