package socket

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/weftccl/weft/transport"
)

// Close gives up on a peer whose ports have refused it for refusedPatience, or
// that it has not reached for closePatience.
const (
	refusedPatience = 200 * time.Millisecond
	closePatience   = 5 * time.Second
)

// Close waits until the peer's kernel holds everything that is owed to it, not
// until the peer has read it. A reset after that loses nothing: what has
// arrived can still be read.
func (c *conn) Close(ctx context.Context) error {
	defer c.release()
	if !c.abandon() {
		return nil
	}
	var saidBye *session
	for pause := 20 * time.Microsecond; !c.drained(&saidBye); pause = min(2*pause, 5*time.Millisecond) {
		if !sleep(ctx, pause, nil) {
			return c.leave(context.Cause(ctx))
		}
	}
	return nil
}

// abandon lets go of the open requests, and reports whether to wait for the peer.
func (c *conn) abandon() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return false
	}
	t := &c.tx
	s := c.session
	midway := s != nil && t.dealt > t.settled
	c.closing = true
	c.rx.posted, t.waiting = transport.Queue{}, transport.Queue{}
	t.log.truncate(int(t.settled - t.first))
	t.acked, t.dealt = min(t.acked, t.settled), min(t.dealt, t.settled)
	if s != nil {
		s.notes.closingDue = true
		s.buncher.stop()
	}
	if !midway {
		return true
	}
	// Half a piece cannot be taken back, so what is Done needs a fresh session.
	_ = c.readNotes(s)
	_ = c.writeNotes(s)
	c.drop()
	if t.acked == t.settled || c.peer.closing {
		return false
	}
	c.startRepair()
	return true
}

// drained takes the farewell a step further. saidBye is the session that it has
// been said on.
func (c *conn) drained(saidBye **session) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.examine()
	s := c.session
	switch {
	case c.err != nil:
		return true
	case c.peer.closing:
		if s != nil {
			_ = c.writeNotes(s) // so that its Close waits no longer either
		}
		return true
	case s == nil:
		return !c.refusedSince.IsZero() && time.Since(c.refusedSince) > refusedPatience ||
			time.Since(c.downSince) > closePatience
	case *saidBye != s:
		inFlight := c.resending(s) || slices.ContainsFunc(s.lanes, func(l *lane) bool { return unconfirmed(l.fd) })
		if c.tx.acked < c.tx.settled && inFlight {
			return false
		}
		s.notes.byeDue, *saidBye = true, s
		c.flush()
	}
	return c.session == s && !s.notes.pending() && !unconfirmed(s.notes.fd)
}

// leave stops waiting, and lets the kernel deliver what it can.
func (c *conn) leave(cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.session; s != nil {
		s.notes.byeDue = true
		_ = c.writeNotes(s)
	}
	if c.tx.acked >= c.tx.settled {
		return nil
	}
	return fmt.Errorf("socket to %s: closed before the last messages were confirmed: %w", c.name, cause)
}

// release frees everything, without a word to the peer.
func (c *conn) release() {
	c.mu.Lock()
	if c.err == nil {
		c.err = fmt.Errorf("socket to %s: %w", c.name, net.ErrClosed)
	}
	if s := c.session; s != nil {
		c.session = nil
		s.close()
	}
	c.closeStale()
	closeStreams(c.gathered)
	c.tx.replay.free()
	c.gathered, c.rx, c.tx = nil, receiver{}, sender{replay: c.tx.replay}
	c.mu.Unlock()

	c.stop()
	c.background.Wait()
	c.e.mu.Lock()
	defer c.e.mu.Unlock()
	if c.e.conns[c.id] == c {
		delete(c.e.conns, c.id)
	}
}
