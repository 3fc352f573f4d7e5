package socket

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// How long Close waits for a peer whose ports refuse it, and for one that is out of reach.
const (
	closeRefusedTimeout     = 200 * time.Millisecond
	closeUnreachableTimeout = 5 * time.Second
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
	if err := wait.Until(ctx, func() (bool, error) { return c.drained(&saidBye), nil }); err != nil {
		return c.stopWaiting(err)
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
	midway := s != nil && t.striped > t.completed
	c.closing = true
	c.rx.posted, t.waiting = transport.Queue{}, transport.Queue{}
	t.log.truncate(int(t.completed - t.first))
	t.acked, t.striped = min(t.acked, t.completed), min(t.striped, t.completed)
	if s != nil {
		s.control.closingDue = true
		s.coalescer.stop()
	}
	if !midway {
		return true
	}
	// Half a piece cannot be taken back, so what is Done needs a fresh session.
	_ = c.readControl(s)
	_ = c.writeControl(s)
	c.drop()
	if t.acked == t.completed || c.peer.closing {
		return false
	}
	c.startRepair()
	return true
}

// drained reports whether Close may return. Once the peer's kernel has all the
// data it sends controlBye, and sets saidBye to the session that carried it.
func (c *conn) drained(saidBye **session) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.checkSession()
	s := c.session
	switch {
	case c.err != nil:
		return true
	case c.peer.closing:
		if s != nil {
			_ = c.writeControl(s) // so that its Close waits no longer either
		}
		return true
	case s == nil:
		return !c.refusedSince.IsZero() && time.Since(c.refusedSince) > closeRefusedTimeout ||
			time.Since(c.downSince) > closeUnreachableTimeout
	case *saidBye != s:
		inFlight := c.resending(s) || slices.ContainsFunc(s.streams, func(st *dataStream) bool { return unconfirmed(st.fd) })
		if c.tx.acked < c.tx.completed && inFlight {
			return false
		}
		s.control.byeDue = true
		*saidBye = s
		c.flush()
	}
	return c.session == s && !s.control.pending() && !unconfirmed(s.control.fd)
}

// stopWaiting lets the kernel deliver what it can.
func (c *conn) stopWaiting(cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.session; s != nil {
		s.control.byeDue = true
		_ = c.writeControl(s)
	}
	if c.tx.acked >= c.tx.completed {
		return nil
	}
	return fmt.Errorf("socket to %s: closed before the last messages were confirmed: %w", c.name, cause)
}

// release frees everything, and tells the peer nothing.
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
	c.flags.close()
	c.flags = nil
	closeStreams(c.gathered)
	c.tx.resend.free()
	c.gathered = nil
	c.rx = receiver{}
	c.tx = sender{resend: c.tx.resend}
	c.mu.Unlock()

	c.stop()
	c.background.Wait()
	c.e.mu.Lock()
	defer c.e.mu.Unlock()
	if c.e.conns[c.id] == c {
		delete(c.e.conns, c.id)
	}
}
