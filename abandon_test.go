package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft"
)

// Rank 1 makes another call, after the root has written and before rank 2 reads.
func TestAMismatchedBystanderSpoilsNothing(t *testing.T) {
	const count = 4096
	type call func(c *weft.Comm, buf, all []int32) error
	broadcast := func(root int) call {
		return func(c *weft.Comm, buf, _ []int32) error { return weft.Broadcast(t.Context(), c, buf, root) }
	}
	scatter := func(root int) call {
		return func(c *weft.Comm, buf, all []int32) error { return weft.Scatter(t.Context(), c, buf, all, root) }
	}
	allReduce := func(c *weft.Comm, _, all []int32) error { return weft.AllReduce(t.Context(), c, all, all, weft.Sum) }
	for _, calls := range [][2]call{{broadcast(0), broadcast(1)}, {scatter(0), scatter(1)}, {broadcast(0), allReduce}} {
		job(t, 3, func(_ context.Context, c *weft.Comm) error {
			own := func(int) int32 { return int32(100 + c.Rank()) }
			buf := filled(count, own)
			time.Sleep(time.Duration(c.Rank()) * 20 * time.Millisecond)
			if err := calls[c.Rank()%2](c, buf, filled(3*count, own)); err != nil || c.Rank() == 1 {
				return nil //nolint:nilerr // an error is a right answer here
			}
			return expect("the root's data", nil, buf, func(int) int32 { return 100 })
		})
	}
}

// Rank 0 gives up at a random moment and reuses its buffers, which peers have mapped.
func TestGivingUpOnSharedBuffers(t *testing.T) {
	const n, count = 4, 1 << 18
	rng := rand.New(rand.NewPCG(5, 5))
	for try := 0; try < 12 && !t.Failed(); try++ {
		var ended sync.WaitGroup
		ended.Add(n)
		after := time.Duration(rng.IntN(2000)) * time.Microsecond
		job(t, n, func(ctx context.Context, c *weft.Comm) error {
			mem, free, err := weft.Alloc[int32](c, 2*count)
			if err != nil {
				return err
			}
			defer free.Close()
			set := func(to int32) {
				for i := range mem {
					mem[i] = to
				}
			}
			set(1)
			var wrong error
			for step := 0; err == nil && wrong == nil; step++ {
				if c.Rank() == 0 && step == 2 {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, after)
					defer cancel()
				}
				if err = weft.AllReduce(ctx, c, mem[:count], mem[count:], weft.Sum); err == nil && c.Rank() > 0 {
					wrong = expect("a sum that succeeded", nil, mem[:count], func(int) int32 { return n })
				}
			}
			set(7)
			ended.Done()
			ended.Wait()
			return errors.Join(wrong, expect("the reused buffer", nil, mem, func(int) int32 { return 7 }))
		}, transports("shm"))
	}
}

func TestCloseDuringSplitLeavesNobodyWaiting(t *testing.T) {
	for range 3 {
		var split sync.WaitGroup
		split.Add(2)
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			other, err := c.Split(ctx, 0, 0) // keeps rank 0 in the job
			if err != nil {
				return err
			}
			if c.Rank() == 0 {
				time.AfterFunc(50*time.Millisecond, func() { _ = c.Close() })
			} else {
				time.Sleep(52 * time.Millisecond)
			}
			child, _ := c.Split(ctx, 0, 0)
			split.Done()
			split.Wait()
			return errors.Join(ctx.Err(), child.Close(), other.Close())
		})
	}
}

func TestCloseStopsShrink(t *testing.T) {
	stuck(t, "closed", func(ctx context.Context, c *weft.Comm) error {
		time.AfterFunc(20*time.Millisecond, func() { _ = c.Close() })
		if _, err := c.Shrink(ctx); !errors.Is(err, weft.ErrClosed) {
			return fmt.Errorf("got %w", err)
		}
		return nil
	})
}
