// Package engine is a communicator: it opens one on a control group, orders its
// calls, and derives others from it. Package exec runs the calls.
package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
)

// drainFor is how long Close lets finished sends take to reach a slow peer.
const drainFor = 10 * time.Second

// Comm is one rank's end of a communicator.
type Comm struct {
	env     exec.Env
	node    *Node
	group   *control.Group
	planner *plan.Planner
	region  *hostshm.Region // nil if no other rank shares memory with this one

	executor    *exec.Executor
	collectives queue
	peers       peerQueues

	splits    atomic.Uint64
	splitting sync.RWMutex // holds Close back; see Split
	mu        sync.Mutex   // orders Close with the uses of node
	closeOnce sync.Once
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.env.Rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.env.Size }

// Do runs a call and returns when it has ended. On an idle queue it calls Run by
// name, and not through queue.run, so that the call need not escape to the heap.
func (c *Comm) Do(ctx context.Context, call *exec.Call) error {
	if !call.Kind().PointToPoint() {
		if !c.collectives.enter() {
			return c.collectives.push(ctx, call, true).Wait()
		}
		defer c.collectives.leave() // so that Close does not hang after a plugin has panicked
		return c.executor.Run(ctx, call)
	}
	q := c.peers.get(call)
	if q == nil {
		return errs.ErrClosed
	}
	if !q.enter() {
		return q.push(ctx, call, true).Wait()
	}
	defer q.leave()
	return q.Run(ctx, call)
}

// Start runs a call in the background.
func (c *Comm) Start(ctx context.Context, call *exec.Call) *Request {
	if !call.Kind().PointToPoint() {
		return c.collectives.push(ctx, call, false)
	}
	if q := c.peers.get(call); q != nil {
		return q.push(ctx, call, false)
	}
	return Failed(errs.ErrClosed)
}

// Abort breaks the communicator on every rank.
func (c *Comm) Abort(cause error) {
	if !c.env.Closed.Load() {
		c.group.Abort(cause)
	}
}

// Close stops the open calls and releases everything.
func (c *Comm) Close() (err error) {
	c.closeOnce.Do(func() { err = c.close() })
	return err
}

func (c *Comm) close() error {
	c.mu.Lock()
	c.env.Closed.Store(true)
	c.mu.Unlock()
	c.collectives.close()
	c.splitting.Lock()
	c.executor.Close()
	c.splitting.Unlock()
	c.peers.close()

	ctx, cancel := context.WithTimeout(context.Background(), min(drainFor, c.env.Timeout))
	defer cancel()
	ctx, stop := untilFailure(ctx, c.group)
	defer stop()
	if err := c.env.Links.Close(ctx); err != nil {
		// The peer fails by itself if it needed what was lost, and may well have left.
		c.env.Log.Debug("a connection did not close cleanly", "error", err)
	}
	var err error
	if c.region != nil {
		err = c.region.Close()
	}
	return errors.Join(err, c.group.Close(), c.node.Release())
}

// untilFailure returns a context that also ends when group fails or is closed.
func untilFailure(ctx context.Context, group *control.Group) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-group.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}
