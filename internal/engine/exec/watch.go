package exec

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/wait"
)

const (
	// cancelGrace is how long a receive that has matched may go on after its context
	// has ended. Its caller could not know, and giving up breaks the communicator.
	cancelGrace = time.Second

	// lossGrace is how long a peer has to say that it dropped a link because it is closing.
	lossGrace = 2 * time.Second
)

// watcher ends the transfers that are handed over and cannot finish. Its lock comes
// before all others.
type watcher struct {
	watchMu sync.Mutex
	open    []*Transfer
	news    chan struct{} // nil until there is a goroutine
}

// The watcher's clocks. They stand still while this process does not run.
type (
	transferWatch struct{ age, waited, unwaited, cancelled time.Duration }

	mailboxWatch struct {
		moves    uint64
		still    time.Duration // since it moved
		lost     error
		reported bool // in this round
		blamed   bool
	}
)

func (m *Messages) watch(t *Transfer) {
	m.watchMu.Lock()
	defer m.watchMu.Unlock()
	if m.Closed.Load() {
		m.closeOn(t)
		return
	}
	if m.news == nil {
		m.news = make(chan struct{}, 1)
		m.goroutines.Go(m.keepWatch)
	}
	t.watched = transferWatch{}
	m.open = append(m.open, t)
	signal(m.news)
}

// unwatch lets a finished transfer be reused.
func (m *Messages) unwatch(t *Transfer) {
	m.watchMu.Lock()
	defer m.watchMu.Unlock()
	if i := slices.Index(m.open, t); i >= 0 {
		m.open = slices.Delete(m.open, i, i+1)
	}
}

func (m *Messages) keepWatch() {
	timer := time.NewTimer(checkEvery)
	defer timer.Stop()
	last := time.Now()
	var unreported time.Duration
	for {
		select {
		case <-timer.C:
		case <-m.closing:
			return
		}
		passed := min(time.Since(last), 2*stallEvery)
		last = time.Now()
		unreported += passed
		next := m.round(passed, unreported >= stallEvery)
		unreported %= stallEvery
		if next == 0 {
			select {
			case <-m.news:
			case <-m.closing:
				return
			}
			next, last = checkEvery, time.Now()
		}
		timer.Reset(next)
	}
}

// round looks at every open transfer, and returns when to do so again, or 0 if there is none.
func (m *Messages) round(passed time.Duration, report bool) (next time.Duration) {
	m.watchMu.Lock()
	defer m.watchMu.Unlock()
	// All the inboxes as one, for receives from any rank.
	inboxes := mailboxWatch{still: math.MaxInt64}
	for _, box := range m.mailboxes.Load().all {
		if box.needed() {
			box.look(passed)
			if box.inbound {
				inboxes.still = min(inboxes.still, box.watched.still)
			}
		}
	}
	m.open = slices.DeleteFunc(m.open, (*Transfer).finished)
	for _, t := range m.open {
		w := &inboxes
		carrier := m.carrier(t)
		if carrier != nil {
			w = &carrier.watched
		} else if t.mailbox != nil {
			w = &t.mailbox.watched
		}
		t.tick(passed, w.still, carrier != nil && !t.held.Load())
		if !t.finished() {
			m.check(t, w, carrier == nil && t.waiters.Load() == 0, report)
		}
		if t.watched.age < time.Second || t.watched.waited > 0 {
			next = checkEvery
		} else if next == 0 {
			next = wait.LongestNap
		}
	}
	return next
}

// look drives the mailbox too, so that data which has come is not mistaken for a stall.
func (box *mailbox) look(passed time.Duration) {
	box.mu.Lock()
	moved := box.step()
	w := &box.watched
	w.still += passed
	if w.moves != box.moves || w.lost == nil && box.lost != nil {
		w.still = 0
	}
	w.moves, w.lost = box.moves, box.lost
	w.reported = false
	box.unlock(moved)
}

func (t *Transfer) tick(passed, still time.Duration, moving bool) {
	w := &t.watched
	if w.age == 0 {
		passed = 1 // it may only just have come
	}
	w.age += passed
	switch {
	case moving && t.window == nil || t.waiters.Load() > 0:
		w.waited, w.unwaited = min(w.waited+passed, still), 0
	case w.unwaited > 0: // one look may fall between two waits of a loop
		w.waited = 0
	default:
		w.unwaited = passed
	}
	if t.ctx.Err() != nil {
		w.cancelled += passed
	}
}

// check ends t if it cannot finish. A standing receive, which has not matched and
// which nobody waits for, ends alone and has no timeout.
func (m *Messages) check(t *Transfer, w *mailboxWatch, standing, report bool) {
	stalled := min(t.watched.age, w.still)
	fault := m.Group.Fault()
	switch {
	case m.Closed.Load(): // Close is about to end it
	case t.watched.cancelled > 0 && m.withdraw(t, m.cancelled(t.ctx, t)):
	case t.watched.cancelled > cancelGrace || t.watched.cancelled > 0 && !t.Kind().Receives():
		m.fail(t, func() error { return m.Abandon(t.ctx, t.Signature) })
	case fault != nil && !m.Group.CanFinish(control.Wait{Peer: m.Rank, Stalled: stalled}):
		if standing && m.withdraw(t, fault) {
			m.Abandoned.Store(true)
		} else {
			m.fail(t, func() error { return m.Group.GiveUp(0) })
		}
	case w.lost != nil && !standing:
		cmp.Or(t.mailbox, m.carrier(t)).blame()
	case !report:
	case standing || t.mailbox == nil:
		m.checkSenders(t, stalled)
	}
	if report && !t.finished() && t.watched.waited >= stallEvery && (!w.reported || t.waiters.Load() > 0 || t.timeout != 0) {
		w.reported = true
		m.reportStall(control.Stall{Call: t.String(), Waited: t.watched.waited, Timeout: t.timeout}, t.Root())
	}
}

// checkSenders is for a receive that is standing, or from any rank, and so does not
// mind a link that has ended because its peer has closed.
func (m *Messages) checkSenders(t *Transfer, stalled time.Duration) {
	for _, in := range m.inboxes() {
		w := &in.watched
		if (t.mailbox == nil || t.mailbox == &in.mailbox) && w.lost != nil && w.still > lossGrace && !m.Group.Finished(in.link.Peer) {
			in.blame()
		}
	}
	if t.mailbox != nil && stalled >= stallEvery {
		if err := m.Group.Departed(t.Root()); err != nil {
			m.withdraw(t, err)
		}
	}
}

// blame breaks the communicator over a lost link. Finding the cause may take long, so
// that has a goroutine of its own, and a later round ends the calls.
func (box *mailbox) blame() {
	if box.watched.blamed {
		return
	}
	box.watched.blamed = true
	lost := box.watched.lost
	box.goroutines.Go(func() {
		d := driver{Env: box.Env, ctx: context.Background()}
		if d.connected(box.link) == nil {
			_ = box.Group.Blame(box.link.Peer, lost, d.impatience())
		}
	})
}

func (m *Messages) closeOn(t *Transfer) {
	if !m.withdraw(t, errs.ErrClosed) {
		m.fail(t, func() error {
			m.Group.Abort(errClosedInCall)
			return errs.ErrClosed
		})
	}
}

// fail ends t, unless it has finished, with an error that breaks the communicator.
func (m *Messages) fail(t *Transfer, breakWith func() error) {
	if t.finished() {
		return
	}
	err := breakWith()
	m.Abandoned.Store(true)
	if m.withdraw(t, err) || t.finished() {
		return
	}
	box := m.carrier(t)
	box.mu.Lock()
	defer box.unlock(true)
	if !t.finished() {
		box.stop(nil)
		t.finish(err)
	}
}
