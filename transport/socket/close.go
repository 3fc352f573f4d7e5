package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// promptAfter is how long Close waits before it draws the peer's attention. A peer
// with no request open looks at its streams only a few times a second.
const promptAfter = 10 * time.Millisecond

// Close waits for the peer's controlBye, which says that it has every message and
// every acknowledgement, undamaged. That needs no receive: see hold.go.
func (c *conn) Close(ctx context.Context) error {
	defer c.release()
	// First, so that a peer that hears of this end's closing has all their acknowledgements.
	c.closeLanes(ctx)
	var cause error
	if c.abandon() {
		defer time.AfterFunc(promptAfter, c.prompt).Stop()
		cause = wait.Until(ctx, func() (bool, error) { return c.drained(), nil })
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.delivered() {
		return nil
	}
	return fmt.Errorf("socket to %s: closed before the last messages were confirmed: %w",
		c.name, cmp.Or(cause, errors.Unwrap(c.err), c.lost, errPeerClosed))
}

func (c *conn) prompt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return // it is being dialled anyway
	}
	if i := slices.IndexFunc(c.paths, func(p *path) bool { return slices.Contains(c.routes, p.route) }); i >= 0 {
		c.background.Go(func() { _ = c.probe(c.paths[i:i+1], probeTimeouts) })
	}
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
	c.rx.held = heldMessages{}
	c.rx.unfinished.truncate(0)
	c.rx.posted, t.waiting = transport.Queue{}, transport.Queue{}
	t.log.truncate(int(t.completed - t.first))
	t.acked, t.striped = min(t.acked, t.completed), min(t.striped, t.completed)
	t.written = 0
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

// drained reports whether Close may return.
func (c *conn) drained() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.checkSession()
	switch s := c.session; {
	case c.err != nil || c.lost != nil:
		return true
	case s != nil:
		return c.peer.bye && !c.owesControl(&s.control)
	default:
		// A refusal alone may be a firewall's.
		return c.peer.bye || c.ended != nil && c.ended.sawFIN && !c.refusedSince.IsZero()
	}
}

// delivered reports whether the peer has every send that is Done, or wants no more.
func (c *conn) delivered() bool {
	if c.tx.acked >= c.tx.completed || c.peer.closing {
		return true
	}
	// Short messages are acknowledged late, so one that exits leaves only this sign.
	return c.ended != nil && c.ended.readByPeer()
}

// release frees everything, and tells the peer nothing.
func (c *conn) release() {
	c.closeLanes(wait.Ended)
	c.mu.Lock()
	if c.err == nil {
		c.err = fmt.Errorf("socket to %s: %w", c.name, net.ErrClosed)
	}
	if s := cmp.Or(c.session, c.ended); s != nil {
		c.session, c.ended = nil, nil
		s.close()
	}
	c.closeStale()
	if !c.isLane {
		c.flags.close()
	}
	c.sharing.free()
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
