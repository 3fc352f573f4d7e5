//go:build linux

package ib

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

const (
	// With no path at all, rounds follow each other for repairTimeout, or for as
	// long as a Close waits.
	repairPause   = 250 * time.Millisecond
	repairTimeout = 5 * time.Second

	// maxFutile is how many paths in a row may pass their probe and then fail a
	// write with nothing delivered.
	maxFutile = 5

	// On a lesser path, the pause between tries of a better one doubles: up to
	// maxPauseLost if a better one has worked before, and else to maxPauseNew.
	firstPause   = time.Second
	maxPauseLost = 4 * time.Second
	maxPauseNew  = 2 * time.Minute
)

// supervisor is the state of a connection's goroutine.
type supervisor struct {
	*conn
	inbox    <-chan *message // nil once the side stream is lost
	due      time.Time       // of the next round
	pause    time.Duration
	best     grade
	brokenAt time.Time
	progress uint64 // the session's, when a path last broke
	futile   int
	replan   bool // a port has changed since the last round, so ideal may be too low
}

func (c *conn) supervise(ctx context.Context) {
	defer close(c.supervised)
	s := &supervisor{conn: c, inbox: c.side.inbox, pause: firstPause, best: c.grade}
	s.schedule()
	err := s.run(ctx)
	if err == nil || ctx.Err() != nil {
		return // Close takes over
	}
	if closed, ok := errors.AsType[closedError](err); ok {
		c.peerClosed(ctx, closed)
		return
	}
	c.mu.Lock()
	c.fail(err)
	c.mu.Unlock()
	c.sendClose(ctx, &message{Step: stepClose, Fault: err.Error()})
}

// run returns nil when the connection is closing and its sends are delivered.
func (s *supervisor) run(ctx context.Context) error {
	for {
		sleep, done, err := s.check()
		if done || err != nil {
			return err
		}
		var alarm <-chan time.Time
		if sleep != never {
			alarm = time.After(sleep)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.wake:
		case m := <-s.inbox:
			if m == nil {
				s.inbox = nil
			} else if m, err = s.side.expect(stepOffer, m); err == nil {
				err = s.round(ctx, m)
			}
		case <-alarm:
			if s.wantsRound() && !time.Now().Before(s.due) {
				err = s.round(ctx, nil)
			}
		}
		if err != nil {
			return err
		}
	}
}

const never time.Duration = -1

// check acts on the connection's state, and says how long to sleep.
func (s *supervisor) check() (sleep time.Duration, done bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sleep = never
	if s.path != nil && (s.closing || s.inbox == nil) {
		// Without the side stream, only a write can tell if the peer is alive.
		if s.path.confirm(!s.closing) && s.closing && s.session.Posted() {
			return 0, true, nil
		}
		s.advanceForDriver()
		sleep = progressEvery
		if s.closing {
			sleep = 200 * time.Microsecond
		}
	}
	switch {
	case s.err != nil:
		return 0, false, errors.Unwrap(s.err)
	case s.fault != nil && s.inbox == nil:
		return 0, false, fmt.Errorf("%w; %w", s.fault, s.side.err)
	case s.fault != nil && s.brokenAt.IsZero():
		s.brokenAt = time.Now()
		s.due = s.brokenAt
		if s.repairsInVain() {
			return 0, false, fmt.Errorf("%d paths in a row failed at once, the last with %w", maxFutile, s.fault)
		}
	case s.changed:
		s.pause = firstPause
		s.replan = true
		s.due = time.Now()
	}
	s.changed = false
	if sleep == never && s.needsRound() {
		sleep = max(time.Until(s.due), 0)
	}
	return sleep, false, nil
}

// repairsInVain counts a broken path, and says that too many have delivered nothing.
func (s *supervisor) repairsInVain() bool {
	if progress := s.session.Progress(); progress != s.progress {
		s.progress = progress
		s.futile = 0
	}
	if _, failedWrite := errors.AsType[*verbs.CompletionError](s.fault); failedWrite {
		s.futile++
	}
	return s.futile >= maxFutile
}

func (s *supervisor) wantsRound() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.needsRound()
}

func (s *supervisor) needsRound() bool {
	return s.inbox != nil && (s.fault != nil || (s.replan || s.grade < s.ideal) && !s.closing)
}

// round runs one, and sets the time of the next.
func (s *supervisor) round(ctx context.Context, offer *message) error {
	s.replan = false
	err := s.laterRound(ctx, offer)
	if _, none := errors.AsType[*noPathError](err); none {
		if s.brokenAt.IsZero() {
			s.brokenAt = time.Now()
		}
		s.due = time.Now().Add(repairPause)
		if time.Since(s.brokenAt) < repairTimeout || s.isClosing() || s.peerClosing {
			return nil
		}
	}
	if err != nil {
		if fault := s.currentFault(); fault != nil {
			return fmt.Errorf("%w; %w", fault, err)
		}
		return err
	}
	s.brokenAt = time.Time{}
	s.schedule()
	return nil
}

// schedule sets the time at which to look for a better path.
func (s *supervisor) schedule() {
	if 0 < s.unresolved && s.unresolved < resolveTries {
		s.due = time.Now().Add(time.Duration(s.unresolved) * resolvePause)
		return
	}
	limit := maxPauseNew
	s.best = max(s.best, s.grade)
	if s.grade < s.best {
		limit = maxPauseLost
	}
	s.pause = min(s.pause, limit)
	s.due = time.Now().Add(s.pause)
	s.pause *= 2
}

func (c *conn) isClosing() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closing
}

func (c *conn) currentFault() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fault
}

// breakPath keeps this end's own cause if it has one.
func (c *conn) breakPath(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fault == nil {
		c.pathFailed(cause)
	}
}

// suspend drops the path, and returns where the peer should resume.
func (c *conn) suspend() flow.Position {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropPath()
	return c.session.Position()
}

func (c *conn) install(next path, peer flow.Position) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return errors.Unwrap(c.err)
	}
	if err := c.session.Attach(next, peer); err != nil {
		return err
	}
	c.path = next
	c.loopback.path, _ = next.(*railPath)
	c.attachLoopback()
	c.fault = nil
	c.meter.follow(next)
	if err := next.outage(); err != nil {
		c.pathFailed(err)
	}
	c.advance(false)
	c.wakeDriver()
	return nil
}
