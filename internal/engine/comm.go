package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/reduce"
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

// Split returns a communicator of the ranks that gave the same color, ordered
// by key and then by rank, or nil for a negative color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	return whole(c.child(ctx, func() (*control.Group, uint64, error) {
		// Once the others have this rank's choice they wait for it in the new group,
		// so Close must let that be made.
		c.splitting.RLock()
		defer c.splitting.RUnlock()

		type choice struct{ color, key int64 }
		choices := make([]choice, c.size)
		choices[c.rank] = choice{int64(color), int64(key)}
		if err := c.Do(ctx, &Call{
			Signature: Sign(Split, reduce.Int64, 0, 0, 2),
			Dst:       unsafe.Pointer(&choices[0]), Src: unsafe.Pointer(&choices[c.rank]), InPlace: true,
		}); err != nil {
			return nil, 0, err
		}
		id := stir(stir(c.id^c.children.Add(1)) ^ uint64(color))
		if color < 0 {
			return nil, 0, nil
		}
		var members []int
		for rank, ch := range choices {
			if ch.color == int64(color) {
				members = append(members, rank)
			}
		}
		slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(choices[a].key, choices[b].key) })
		return c.group.Sub(id, members), id, nil
	}))
}

// Shrink returns a communicator of the survivors.
func (c *Comm) Shrink(ctx context.Context, exclude []int) (*Comm, error) {
	next, err := c.child(ctx, func() (*control.Group, uint64, error) {
		group, err := c.group.Shrink(ctx, exclude)
		return group, stir(c.id), err
	})
	if lost, ok := errors.AsType[*control.RankError](err); ok && next != nil && lost.Rank != next.rank {
		// Another rank went while the survivors were setting up. Those that got
		// through find out at their next call, and shrink the same communicator.
		defer func() { _ = next.Close() }() // the outcome of shrinking it says more
		return next.Shrink(ctx, nil)
	}
	return whole(next, err)
}

// child opens the group that derive returns, if any, even if c is closed meanwhile.
func (c *Comm) child(ctx context.Context, derive func() (_ *control.Group, id uint64, _ error)) (*Comm, error) {
	c.mu.Lock()
	if c.closed.Load() {
		c.mu.Unlock()
		return nil, ErrClosed
	}
	c.node.users.Add(1)
	c.mu.Unlock()
	defer func() { _ = c.node.release() }() // it closes something only if c was closed and this failed

	group, id, err := derive()
	if group == nil {
		return nil, err
	}
	return c.node.open(ctx, group, c, id)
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
