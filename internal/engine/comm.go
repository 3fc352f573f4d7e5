// Package engine is a communicator: it opens one on a control group, orders its
// calls, and derives others from it. Package exec runs the calls.
package engine

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
)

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
		c.env.Abandoned.Store(true)
		c.group.Abort(cause)
	}
}
