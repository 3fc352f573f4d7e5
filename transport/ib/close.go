//go:build linux

package ib

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

const goodbyeTime = 250 * time.Millisecond

// peerLeft waits for the peer's last messages, which the goodbye may overtake.
func (c *conn) peerLeft(ctx context.Context, goodbye goodbyeError) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	for goodbye.Flushed && c.path != nil && c.session.Position().Arrived < goodbye.Position.Sent && ctx.Err() == nil {
		if !c.advance(true) {
			c.mu.Unlock()
			time.Sleep(time.Millisecond)
			c.mu.Lock()
		}
	}
	c.fail(goodbye)
	_ = c.session.Acknowledge(goodbye.Position.Received) // a false count finishes nothing
}

// sayGoodbye tries for a moment even if ctx has ended.
func (c *conn) sayGoodbye(ctx context.Context, m *message) {
	limit := patience
	if ctx.Err() != nil {
		ctx, limit = context.WithoutCancel(ctx), goodbyeTime
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	c.mu.Lock()
	m.Step, m.Position = stepGoodbye, c.session.Position()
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
	owes := c.session.Owes()
	c.mu.Unlock()
	if owes {
		c.wakeSupervisor()
		select {
		case <-c.supervised:
		case <-ctx.Done():
			err = fmt.Errorf("closing the verbs connection to %s before all was delivered: %w", c.link.Peer, ctx.Err())
		}
	}
	c.cancel()
	<-c.supervised

	c.mu.Lock()
	last, failed := c.path, c.err != nil
	c.path, c.reported = nil, true
	if !failed {
		c.err = net.ErrClosed
	}
	c.mu.Unlock()
	if last != nil {
		err = errors.Join(err, last.close(ctx))
	}
	c.mu.Lock()
	c.forgetPath()
	c.mu.Unlock()
	if !failed {
		c.sayGoodbye(ctx, &message{Flushed: owes && err == nil})
	}
	return err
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
	c.session, c.rung = nil, true // nothing rings a closed bell
	for _, p := range c.pins {
		err = errors.Join(err, p.Close())
	}
	if c.mem != nil {
		err = errors.Join(err, unix.Munmap(c.mem))
	}
	return errors.Join(err, unix.Close(c.bell))
}
