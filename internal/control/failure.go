package control

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// maxText bounds the text of a cause or a call on the wire.
const maxText = 4096

var errLeft = errors.New("it has closed the communicator")

func (g *Group) rankError(rank int, cause error) *errs.RankError {
	return &errs.RankError{Rank: rank, Host: g.Host(rank), Cause: cause}
}

// Abort fails the group everywhere, naming this rank and the cause. It does not block.
func (g *Group) Abort(cause error) { g.Fail(g.rankError(g.rank, cmp.Or(cause, errors.New("aborted")))) }

// Fail fails the group everywhere with a *MismatchError or a *RankError. Any
// other error is put down to this rank. The first failure stands.
func (g *Group) Fail(err error) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.fail(err, false)
}

// end sets the group's error, unless it has one.
func (g *Group) end(err error) (first bool) {
	if !g.err.CompareAndSwap(nil, &err) {
		return false
	}
	close(g.done)
	for _, s := range g.streams {
		s.ready.Broadcast()
	}
	g.wake()
	return true
}

// fail ends the group and floods the reason. With dead, the rank at fault is
// known to have died, which concerns the receivers' other groups too.
func (g *Group) fail(err error, dead bool) {
	if g.Err() != nil || g.failure != nil {
		return
	}
	var failure wire.Message
	// Only the outermost error counts: a cause may be another group's failure.
	if e, ok := err.(*errs.MismatchError); ok { //nolint:errorlint // see above
		failure = failure.Bool(true).Int(e.Ranks[0]).Int(e.Ranks[1]).Text(clip(e.Calls[0])).Text(clip(e.Calls[1]))
	} else {
		e, ok := err.(*errs.RankError) //nolint:errorlint // see above
		if !ok || e.Rank < 0 || e.Rank >= g.size {
			e = g.rankError(g.rank, err)
		}
		err = e
		failure = failure.Bool(false).Int(e.Rank).Bool(dead).Text(clip(fmt.Sprint(e.Cause)))
	}
	// The neighbours hear first, since the caller may exit on seeing the error.
	g.failure = failure
	for _, peer := range g.neighbours {
		g.sendFailure(peer)
	}
	g.end(cmp.Or(g.parentErr(), err))
	for _, child := range g.job.groups {
		if child.parent == g {
			child.followParent()
		}
	}
	g.job.cfg.Log.Debug("the communicator has failed", "err", err)
}

func (g *Group) sendFailure(peer int) { g.send(peer, append(g.message(kindFailure), g.failure...)) }

func clip(text string) string { return text[:min(len(text), maxText)] }

func (g *Group) receiveFailure(r *wire.Reader) {
	if r.Bool() {
		e := &errs.MismatchError{Ranks: [2]int{r.Below(g.size), r.Below(g.size)}, Calls: [2]string{r.Text(), r.Text()}}
		if r.Err() == nil {
			g.fail(e, false)
		}
		return
	}
	rank, dead, cause := r.Below(g.size), r.Bool(), errors.New(r.Text())
	if r.Err() != nil {
		return
	}
	g.fail(g.rankError(rank, cause), dead)
	if dead && rank != g.rank {
		g.job.node.Forget(g.jobRank(rank))
		g.job.change(g.jobRank(rank), loss{mesh.Dead, cause})
	}
}

// Blame says that a data connection to peer has failed for good. That is often
// only an effect, so it first asks peer, and waits briefly for the real cause.
// It returns the group's error.
func (g *Group) Blame(peer int, cause error) error {
	if errors.Is(cause, syscall.EMFILE) {
		g.Abort(mesh.ExplainLimit(cause))
		return g.Err()
	}
	const patience, afterAnswer = 700 * time.Millisecond, 100 * time.Millisecond
	if theirs, ok := g.ask(peer, latest, briefHistory, patience); ok {
		g.compare(peer, theirs)
	}

	// A peer that is closing drops its data connections first.
	alarm := time.NewTimer(afterAnswer)
	defer alarm.Stop()
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	for g.Err() == nil && !g.gone[peer].orderly && !g.sleep(nil, alarm.C) {
	}
	if d, left := g.gone[peer]; left {
		cause = fmt.Errorf("%w, while rank %d still needed it", d.cause, g.rank)
	} else {
		cause = fmt.Errorf("rank %d lost its connection to it: %w", g.rank, cause)
	}
	g.fail(g.rankError(peer, cause), false)
	return g.Err()
}
