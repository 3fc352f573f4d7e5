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
	release, err := c.hold()
	if err != nil {
		return nil, err
	}
	defer release()
	group, id, err := c.splitGroup(ctx, color, key)
	if group == nil {
		return nil, err
	}
	sub, err := c.openChild(ctx, group, id, notGrowing)
	return closeOnError(sub, c.group.Renumber(group, err))
}

func (c *Comm) splitGroup(ctx context.Context, color, key int) (_ *control.Group, id uint64, _ error) {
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
	id = exec.Mix(exec.Mix(c.env.ID^c.splits.Add(1)) ^ uint64(color))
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
}

// Subgroup returns a communicator of members, who alone call it.
func (c *Comm) Subgroup(ctx context.Context, members []int) (*Comm, error) {
	release, err := c.hold()
	if err != nil {
		return nil, err
	}
	defer release()
	id := c.subgroupID(members)
	group := c.group.Sub(id, members)
	group.Opened() // no call of c leads to it, so c's failure says nothing of who will come
	sub, err := c.openChild(ctx, group, id, notGrowing)
	return closeOnError(sub, c.group.Renumber(group, err))
}

// subgroupID counts by the list, since other ranks take part in other subgroups.
func (c *Comm) subgroupID(members []int) uint64 {
	list := c.env.ID
	for _, rank := range members {
		list = exec.Mix(list ^ uint64(rank))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.subgroups == nil {
		c.subgroups = map[uint64]uint64{}
	}
	c.subgroups[list]++
	return exec.Mix(list + c.subgroups[list])
}

// Shrink returns a communicator of the survivors.
func (c *Comm) Shrink(ctx context.Context, exclude []int) (*Comm, error) {
	return c.shrink(ctx, exclude, notGrowing)
}

func (c *Comm) shrink(ctx context.Context, exclude []int, growing intent) (*Comm, error) {
	c.env.Abandoned.Store(true)
	release, err := c.hold()
	if err != nil {
		return nil, err
	}
	defer release()
	group, err := c.group.Shrink(ctx, exclude)
	if err != nil {
		return nil, err
	}
	return c.openSurvivors(ctx, group, growing)
}

func (c *Comm) openSurvivors(ctx context.Context, group *control.Group, growing intent) (*Comm, error) {
	next, err := c.openChild(ctx, group, exec.Mix(c.env.ID), growing)
	next, err = next.orSurvivors(ctx, err, growing)
	return next, c.group.Renumber(group, err)
}

// orSurvivors returns c if it was set up without an error. If another rank went
// meanwhile, it shrinks c. Those that got through find out at their next call, and
// shrink the same communicator.
func (c *Comm) orSurvivors(ctx context.Context, err error, growing intent) (*Comm, error) {
	if lost, ok := errors.AsType[*errs.RankError](err); !ok || lost.Rank == c.Rank() {
		return closeOnError(c, err)
	}
	defer c.discard()
	smaller, err := c.shrink(ctx, nil, growing)
	if _, ok := errors.AsType[*errs.RankError](err); !ok {
		err = c.numbered(err)
	}
	return smaller, err
}

// numbered explains an error of c to a caller who will never have c.
func (c *Comm) numbered(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("one of the %d survivors was lost as they set up; numbering them from 0, %w", c.Size(), err)
}

// hold keeps the node open for a child, even if c is closed meanwhile.
func (c *Comm) hold() (release func(), _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.env.Closed.Load() {
		return nil, errs.ErrClosed
	}
	c.node.holders.Add(1)
	return func() { _ = c.node.Release() }, nil // it closes something only if c was closed and the child failed
}

func (c *Comm) openChild(ctx context.Context, group *control.Group, id uint64, growing intent) (*Comm, error) {
	return c.node.open(ctx, group, c.node.planChild(group, c.layout), origin{c, id, growing})
}
