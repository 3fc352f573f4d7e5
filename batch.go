package weft

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/engine/exec"
)

// DoBatch runs a group of calls as one, like NCCL's ncclGroupStart and ncclGroupEnd,
// and returns when all have ended. Small collectives of the same kind, type, op and
// root are fused into one, so that they cost one call's latency. Sends and Recvs run
// side by side with the rest.
//
// Every rank must batch the same collectives. The calls may run in any order, so none
// may use memory that another writes. If one has wrong arguments, none starts. All
// have the same Stream, or none.
func (c *Comm) DoBatch(ctx context.Context, calls []Call) error {
	checked := checkedBatches.Get().(*[]exec.Call)
	defer releaseBatch(checked)
	if err := c.checkBatch(ctx, calls, checked); err != nil {
		return err
	}
	if len(calls) > 0 && calls[0].Stream.set {
		return c.engine.Enqueue(ctx, calls[0].Stream.handle, *checked)
	}
	return c.engine.DoBatch(ctx, *checked)
}

var checkedBatches = sync.Pool{New: func() any { return new([]exec.Call) }}

func releaseBatch(checked *[]exec.Call) {
	clear(*checked)
	*checked = (*checked)[:0]
	checkedBatches.Put(checked)
}

// StartBatch begins [Comm.DoBatch] in the background. The calls may be reused at
// once, but not the memory that they point to.
func (c *Comm) StartBatch(ctx context.Context, calls []Call) *Request {
	checked := make([]exec.Call, 0, len(calls))
	if err := c.checkBatch(ctx, calls, &checked); err != nil {
		return &Request{engine.Failed(err)}
	}
	if len(calls) > 0 && calls[0].Stream.set {
		return &Request{c.engine.StartOnStream(ctx, calls[0].Stream.handle, checked)}
	}
	for i := range calls {
		calls[i].detach(&checked[i], c.Rank())
	}
	return &Request{c.engine.StartBatch(ctx, checked)}
}

func (c *Comm) checkBatch(ctx context.Context, calls []Call, checked *[]exec.Call) error {
	if err := c.usable(ctx); err != nil {
		return &ArgumentError{Call: "Batch", Err: err}
	}
	memory := newExtents()
	defer memory.release()
	for i := range calls {
		var one exec.Call
		err := c.check(ctx, &calls[i], &one)
		if calls[i].Stream != calls[0].Stream {
			err = errOtherStream
		}
		if err != nil {
			return refusal(&calls[i], fmt.Errorf("call %d of the batch: %w", i, err))
		}
		memory.addCall(&calls[i], one.InPlace, c.Rank(), c.Size())
		*checked = append(*checked, one)
	}
	if memory.overlap() {
		return &ArgumentError{Call: "Batch", Err: errors.New("one call uses memory that another writes; put them in separate batches")}
	}
	return nil
}
