package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/plan"
)

// intent is the argument of the Grow that a rank is in, as text.
type intent string

const notGrowing intent = ""

// Grow returns a communicator of the members and n newcomers. Members that are lost
// meanwhile are left out. The survivors then go without newcomers if none come, or if
// some survivors called Shrink.
func (c *Comm) Grow(wanted context.Context, n int) (*Comm, error) {
	if err := c.group.CanGrow(); err != nil {
		return nil, &errs.ArgumentError{Call: "Grow", Err: err}
	}
	ctx, stop := control.WithGrace(wanted)
	defer stop()
	next, err := c.growOnce(ctx, wanted, n)
	for err == nil && next.growing {
		survivors := next
		next, err = survivors.growOnce(ctx, wanted, n)
		if errors.Is(err, control.ErrNoNewcomers) {
			c.node.Log.Warn("Grow goes on with the survivors alone", "cause", err)
			return survivors, nil
		}
		err = survivors.numbered(err)
		survivors.discard()
	}
	return next, err
}

// growOnce returns c's successor, which is still growing if it has no newcomers yet.
func (c *Comm) growOnce(ctx, wanted context.Context, n int) (*Comm, error) {
	release, err := c.hold()
	if err != nil {
		return nil, err
	}
	defer release()
	if err := c.meetToGrow(ctx, n); err != nil && c.group.Fault() == nil {
		return nil, err
	}
	larger := tentative{node: c.node, fabric: c.layout.options.Fabric}
	group, grown, err := c.group.Grow(ctx, wanted, n, larger.setUp)
	switch {
	case group == nil:
		return nil, err
	case grown:
		return larger.comm.orSurvivors(ctx, err, notGrowing) // some ranks may have returned
	}
	c.env.Abandoned.Store(true)
	return c.openSurvivors(ctx, group, intent(fmt.Sprint(n)))
}

// meetToGrow puts Grow in its place among the collectives, and compares its argument.
func (c *Comm) meetToGrow(ctx context.Context, n int) error {
	counts := make([]int64, c.Size())
	counts[c.Rank()] = int64(n)
	err := c.Do(ctx, &exec.Call{
		Signature: exec.Sign(exec.Grow, reduce.Int64, 0, 0, 1),
		Dst:       unsafe.Pointer(&counts[0]), Src: unsafe.Pointer(&counts[c.Rank()]), InPlace: true,
	})
	if odd := slices.IndexFunc(counts, func(count int64) bool { return count != counts[0] }); err == nil && odd >= 0 {
		err = errs.Mismatch(0, fmt.Sprintf("Grow(%d)", counts[0]), odd, fmt.Sprintf("Grow(%d)", counts[odd]))
		c.group.Fail(err)
	}
	return err
}

// tentative is the latest attempt at a larger communicator.
type tentative struct {
	node   *Node
	fabric plan.Fabric // what a member knows of the network
	comm   *Comm
}

// setUp plans and opens it as Join does, but does not measure.
func (t *tentative) setUp(ctx context.Context, group *control.Group) (discard func(), err error) {
	layout, err := t.node.planWith(ctx, group, &t.fabric)
	if err != nil {
		return func() { _ = group.Close() }, err
	}
	t.comm, err = t.node.open(ctx, group, layout, origin{id: group.Name()})
	return t.comm.discard, err
}

// JoinRunning returns the first communicator of a newcomer. admitted is given its
// ID, before any call can be made, and returns the trace if there is to be one.
func (n *Node) JoinRunning(ctx context.Context, job control.Config, admitted func(id int) *trace.Writer) (*Comm, error) {
	first := tentative{node: n}
	group, err := control.JoinRunning(ctx, job, first.setUp)
	if err != nil {
		return nil, err
	}
	n.Trace = admitted(group.ID(group.Rank()))
	first.comm.env.Trace = n.Trace
	return first.comm, nil
}
