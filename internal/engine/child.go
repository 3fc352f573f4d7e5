package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/exec"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/control"
)

// Split returns a communicator of the ranks that gave the same color, ordered
// by key and then by rank, or nil for a negative color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	var group *control.Group
	sub, err := c.child(ctx, func() (*control.Group, uint64, error) {
		// Once the others have this rank's choice they wait for it in the new group,
		// so Close must let that be made.
		c.splitting.RLock()
		defer c.splitting.RUnlock()

		type choice struct{ color, key int64 }
		choices := make([]choice, c.Size())
		choices[c.Rank()] = choice{int64(color), int64(key)}
		if err := c.Do(ctx, &exec.Call{
			Signature: exec.Sign(exec.Split, reduce.Int64, 0, 0, 2),
			Dst:       unsafe.Pointer(&choices[0]), Src: unsafe.Pointer(&choices[c.Rank()]), InPlace: true,
		}); err != nil {
			return nil, 0, err
		}
		id := exec.Mix(exec.Mix(c.env.ID^c.splits.Add(1)) ^ uint64(color))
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
		group = c.group.Sub(id, members)
		return group, id, nil
	})
	return closeOnError(sub, c.group.Renumber(group, err))
}

// Shrink returns a communicator of the survivors.
func (c *Comm) Shrink(ctx context.Context, exclude []int) (*Comm, error) {
	c.env.Abandoned.Store(true)
	var group *control.Group
	next, err := c.child(ctx, func() (_ *control.Group, _ uint64, err error) {
		group, err = c.group.Shrink(ctx, exclude)
		return group, exec.Mix(c.env.ID), err
	})
	if lost, ok := errors.AsType[*errs.RankError](err); ok && next != nil && lost.Rank != next.Rank() {
		// Another rank went while the survivors were setting up. Those that got
		// through find out at their next call, and shrink the same communicator.
		defer func() { _ = next.Close() }() // the outcome of shrinking it says more
		smaller, err := next.Shrink(ctx, nil)
		if _, ok := errors.AsType[*errs.RankError](err); err != nil && !ok {
			err = fmt.Errorf("one of the %d survivors was lost as they set up; numbering them from 0, %w", next.Size(), err)
		}
		return smaller, c.group.Renumber(group, err)
	}
	return closeOnError(next, c.group.Renumber(group, err))
}

// child opens the group that derive returns, if any, even if c is closed meanwhile.
func (c *Comm) child(ctx context.Context, derive func() (_ *control.Group, id uint64, _ error)) (*Comm, error) {
	c.mu.Lock()
	if c.env.Closed.Load() {
		c.mu.Unlock()
		return nil, errs.ErrClosed
	}
	c.node.holders.Add(1)
	c.mu.Unlock()
	defer func() { _ = c.node.Release() }() // it closes something only if c was closed and this failed

	group, id, err := derive()
	if group == nil {
		return nil, err
	}
	return c.node.open(ctx, group, c.node.planChild(group, c.planner), c, id)
}
