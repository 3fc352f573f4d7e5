// Package engine is a communicator: it opens one on a control group, orders its
// calls, and derives others from it. Package exec runs the calls.
package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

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
	layout  *Layout
	planner *plan.Planner
	growing bool            // all its ranks came here from the same Grow, which lost members
	region  *hostshm.Region // nil if no other rank shares memory with this one

	executor    *exec.Executor
	collectives queue
	messages    *exec.Messages
	streams     *exec.Streams

	splits    atomic.Uint64
	subgroups map[uint64]uint64 // how many there have been of each list of ranks; under mu
	splitting sync.RWMutex      // holds Close back; see Split
	mu        sync.Mutex        // orders Close with the uses of node
	closeOnce sync.Once
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.env.Rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.env.Size }

// Timeout returns how long a call with no timeout of its own waits for a late rank.
func (c *Comm) Timeout() time.Duration { return c.env.Timeout }

// Do runs a call and returns when it has ended. On an idle queue it calls Run by
// name, and not through queue.run, so that the call need not escape to the heap.
func (c *Comm) Do(ctx context.Context, call *exec.Call) error {
	if call.Kind().PointToPoint() {
		_, err := c.Transfer(ctx, call)
		return err
	}
	if err := c.followGraphs(ctx, call); err != nil {
		return err
	}
	if !c.collectives.enter() {
		return c.collectives.push(ctx, call, true).Wait()
	}
	defer c.collectives.leave() // so that Close does not hang after a plugin has panicked
	return c.executor.Run(ctx, call)
}

// Transfer is Do for a send or a receive.
func (c *Comm) Transfer(ctx context.Context, call *exec.Call) (exec.Status, error) {
	if err := c.followGraphs(ctx, call); err != nil {
		return exec.Status{}, err
	}
	return c.messages.Do(ctx, call)
}

// Start runs a call in the background.
func (c *Comm) Start(ctx context.Context, call *exec.Call) *Request {
	if err := c.followGraphs(ctx, call); err != nil {
		return Failed(err)
	}
	if !call.Kind().PointToPoint() {
		return c.collectives.push(ctx, call, false)
	}
	t, err := c.messages.Start(ctx, call)
	if err != nil {
		return Failed(err)
	}
	return &Request{transfer: t}
}

// Abort breaks the communicator on every rank.
func (c *Comm) Abort(cause error) {
	if !c.env.Closed.Load() {
		c.env.Abandoned.Store(true)
		c.group.Abort(cause)
	}
}
