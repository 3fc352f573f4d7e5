package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/sched"
)

// drainFor is how long Close lets finished sends take to reach a slow peer.
const drainFor = 10 * time.Second

// Comm is one rank's end of a communicator.
type Comm struct {
	node       *node
	group      *control.Group
	id         uint64 // tells the communicators of a trace apart
	rank, size int
	layout     *sched.Layout
	attempts   int // at sharing a board

	// How to wait.
	ranks, cores         int // on the most crowded machine
	crowded              bool
	sharesRuntime        bool // a waiting goroutine may keep a needed one from running
	flagSpins, pollSpins int
	homeCPU              int

	collectives queue
	journal     journal
	executor    executor
	awaited     atomic.Int32 // the rank that a parked collective waits for, plus one

	links     *links
	channels  atomic.Pointer[[]atomic.Pointer[channel]]
	meter     meter
	children  atomic.Uint64
	splitting sync.RWMutex

	mu        sync.Mutex // orders Close with new channels and registrations
	closed    atomic.Bool
	closeOnce sync.Once
}

// Rank returns this rank's number.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// Do runs a call and returns when it has ended.
func (c *Comm) Do(ctx context.Context, call *Call) error {
	if call.kind() < Send {
		if !c.collectives.enter() {
			return c.collectives.push(ctx, call, true).Wait()
		}
		defer c.collectives.leave() // so that Close does not hang after a plugin has panicked
		return c.executor.collective(ctx, call)
	}
	ch := c.channel(call)
	if ch == nil {
		return ErrClosed
	}
	if !ch.enter() {
		return ch.push(ctx, call, true).Wait()
	}
	defer ch.leave()
	return ch.move(ctx, call)
}

// Start runs a call in the background.
func (c *Comm) Start(ctx context.Context, call *Call) *Request {
	if call.kind() < Send {
		return c.collectives.push(ctx, call, false)
	}
	if ch := c.channel(call); ch != nil {
		return ch.push(ctx, call, false)
	}
	return Failed(ErrClosed)
}

// Abort breaks the communicator on every rank.
func (c *Comm) Abort(cause error) {
	if !c.closed.Load() {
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
	c.closed.Store(true)
	c.mu.Unlock()

	c.collectives.close()
	c.splitting.Lock()
	c.executor.close()
	c.splitting.Unlock()
	for _, ch := range c.allChannels {
		ch.queue.close()
		ch.driver.close()
	}

	ctx, cancel := context.WithTimeout(context.Background(), min(drainFor, c.node.timeout))
	defer cancel()
	go func() {
		select {
		case <-c.group.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	var errs []error
	if err := c.links.close(ctx); err != nil {
		// The peer fails by itself if it needed what was lost, and may well have left.
		c.node.log.Debug("a connection did not close cleanly", "error", err)
	}
	if b := c.executor.board; b != nil {
		errs = append(errs, b.Close())
	}
	return errors.Join(append(errs, c.group.Close(), c.node.release())...)
}
