package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/control"
)

// Split returns a communicator of the ranks that gave the same color, ordered
// by key and then by rank, or nil for a negative color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	opening, stop := c.untilBroken(ctx)
	defer stop()
	child, err := whole(c.child(opening, func() (*control.Group, uint64, error) {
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
	if err != nil && opening.Err() != nil && ctx.Err() == nil {
		err = context.Cause(opening)
	}
	return child, err
}

// untilBroken returns a context that ends soon after c fails. A rank may give up
// a Split after the others have its choice, and then never comes to the new group.
func (c *Comm) untilBroken(ctx context.Context) (_ context.Context, stop func()) {
	const grace = time.Second // for a group that all its members did reach
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-c.group.Done():
		case <-ctx.Done():
			return
		}
		if err := c.group.Err(); !errors.Is(err, ErrClosed) {
			select {
			case <-time.After(grace):
				cancel(err)
			case <-ctx.Done():
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Shrink returns a communicator of the survivors.
func (c *Comm) Shrink(ctx context.Context, exclude []int) (*Comm, error) {
	next, err := c.child(ctx, func() (*control.Group, uint64, error) {
		group, err := c.group.Shrink(ctx, exclude)
		return group, stir(c.id), err
	})
	if lost, ok := errors.AsType[*errs.RankError](err); ok && next != nil && lost.Rank != next.rank {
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
