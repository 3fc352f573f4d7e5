package engine

import (
	"cmp"
	"context"

	"github.com/weftccl/weft/internal/engine/exec"
)

// DoBatch runs calls as one, and returns when all have ended. It reorders the slice.
func (c *Comm) DoBatch(ctx context.Context, calls []exec.Call) error {
	collectives, started := c.startPointToPoint(ctx, calls)
	var err error
	if len(collectives) > 0 {
		batch := exec.NewBatch(collectives)
		err = c.Do(ctx, &batch)
	}
	return cmp.Or(err, waitAll(started))
}

// StartBatch is DoBatch in the background. It keeps the slice.
func (c *Comm) StartBatch(ctx context.Context, calls []exec.Call) *Request {
	collectives, started := c.startPointToPoint(ctx, calls)
	if len(collectives) > 0 {
		batch := exec.NewBatch(collectives)
		started = append(started, c.Start(ctx, &batch))
	}
	if len(started) == 1 {
		return started[0]
	}
	return join(started)
}

// startPointToPoint starts the sends and receives among calls, and returns the rest.
func (c *Comm) startPointToPoint(ctx context.Context, calls []exec.Call) (collectives []exec.Call, started []*Request) {
	collectives = calls[:0]
	for i := range calls {
		if calls[i].Kind().PointToPoint() {
			started = append(started, c.Start(ctx, &calls[i]))
		} else {
			collectives = append(collectives, calls[i])
		}
	}
	return collectives, started
}

func waitAll(requests []*Request) (first error) {
	for _, r := range requests {
		first = cmp.Or(first, r.Wait())
	}
	return first
}
