//go:build linux

package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/weftccl/weft/internal/host/wait"

	"golang.org/x/sys/unix"
)

const closeMessageTimeout = 250 * time.Millisecond

// peerClosed waits for the peer's last messages, which its close message may overtake.
func (c *conn) peerClosed(ctx context.Context, closed closedError) {
	ctx, cancel := context.WithTimeout(ctx, repairTimeout)
	defer cancel()
	_ = wait.Until(ctx, func() (bool, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		due := closed.Flushed && c.path != nil && c.session.Position().Arrived < closed.Position.Sent
		if due {
			c.advance(true)
		}
		return !due, nil
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fail(closed)
	_ = c.session.Acknowledge(closed.Position.Received) // a false count finishes nothing
}

// sendClose tries for a moment even if ctx has ended.
func (c *conn) sendClose(ctx context.Context, m *message) {
	limit := repairTimeout
	if ctx.Err() != nil {
		ctx = context.WithoutCancel(ctx)
		limit = closeMessageTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	c.mu.Lock()
	m.Position = c.session.Position()
	c.mu.Unlock()
	_ = c.side.send(ctx, m)
}

func (c *conn) Close(ctx context.Context) (err error) {
	c.closeOnce.Do(func() { err = errors.Join(c.leave(ctx), c.release()) })
	return err
}

// leave lets the supervisor deliver the finished sends, over a new path if need
// be, and tells the peer.
func (c *conn) leave(ctx context.Context) (err error) {
	c.mu.Lock()
	c.closing = true
	undelivered := c.session.Undelivered() && !c.reported
	c.mu.Unlock()
	if undelivered {
		c.wakeSupervisor()
		select {
		case <-c.supervised:
		case <-ctx.Done():
		}
	}
	c.cancel()
	<-c.supervised

	c.mu.Lock()
	last, failure := c.path, c.err
	if last == nil || !last.confirm(false) || !c.session.Posted() {
		err = cmp.Or(failure, context.Cause(ctx), c.fault)
	}
	closed, ok := errors.AsType[closedError](failure)
	inDoubt := undelivered && c.session.Undelivered() && (!ok || closed.Fault != "") // a peer that has closed wants no more
	c.path = nil
	c.reported = true
	c.err = cmp.Or(failure, net.ErrClosed)
	c.mu.Unlock()
	if last != nil {
		err = errors.Join(err, last.close(ctx))
	}
	c.mu.Lock()
	c.dropLoopback()
	c.forgetPath()
	c.mu.Unlock()
	if failure == nil {
		c.sendClose(ctx, &message{Step: stepClose, Flushed: inDoubt && err == nil})
	}
	if err == nil || !inDoubt {
		return nil
	}
	return fmt.Errorf("the last messages to %s may not have arrived: %w", c.link.Peer, err)
}

// release frees what a connection with no path holds.
func (c *conn) release() (err error) {
	e := c.endpoint
	e.mu.Lock()
	delete(e.conns, c)
	e.mu.Unlock()
	c.side.close()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.session = nil
	c.signaled = true // so that nothing writes to the closed eventfd
	for _, p := range c.pins {
		err = errors.Join(err, p.Close())
	}
	if c.mem != nil {
		err = errors.Join(err, unix.Munmap(c.mem))
	}
	return errors.Join(err, c.wakeup.Close())
}
