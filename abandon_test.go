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
	"github.com/weftccl/weft/internal/host/wait"
)

// Rank 1 makes another call, after the root has written and before rank 2 reads.
func TestAMismatchedBystanderSpoilsNothing(t *testing.T) {
	const count = 4096
	rooted := func(kind weft.Kind, root int) weft.Call {
		return weft.Call{Kind: kind, Type: weft.TypeInt32, Root: root}
	}
	for _, calls := range [][2]weft.Call{
		{rooted(weft.KindBroadcast, 0), rooted(weft.KindBroadcast, 1)},
		{rooted(weft.KindScatter, 0), rooted(weft.KindScatter, 1)},
		{rooted(weft.KindBroadcast, 0), rooted(weft.KindAllReduce, 0)},
	} {
		mayStart := filled(4, func(int) chan struct{} { return make(chan struct{}) })
		close(mayStart[0])
		job(t, 3, func(ctx context.Context, c *weft.Comm) error {
			call := calls[c.Rank()%2]
			own := func(int) int32 { return int32(100 + c.Rank()) }
			_, blocks := call.Kind.Blocks(3, true)
			buf := filled(count, own)
			call.Dst, call.Src = weft.Bytes(buf), weft.Bytes(filled(blocks*count, own))
			waits := calls[1].Kind == weft.KindAllReduce // so rank 1 cannot finish, and soon finds out why
			<-mayStart[c.Rank()]
			request := c.Start(ctx, &call)
			var err error
			if c.Rank() == 1 && waits {
				err = wait.Until(ctx, func() (bool, error) { return len(c.Stats().Algorithms) > 0, nil })
			} else {
				err = request.Wait()
			}
			close(mayStart[c.Rank()+1])
			<-mayStart[3]
			c.Abort(nil) // or Close would report the mismatch
			if c.Rank() == 1 || waits && errors.As(err, new(*weft.MismatchError)) {
				return nil
			}
			return expect("the root's data", err, buf, func(int) int32 { return 100 })
		}, algo("shared"))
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
			return errors.Join(wrong, ranOnly(c, "mapped"), expect("the reused buffer", nil, mem, func(int) int32 { return 7 }))
		}, transports("shm"))
	}
}

// Rank 0 closes once its Split has begun, and at that moment rank 1 comes.
func TestCloseDuringSplitLeavesNobodyWaiting(t *testing.T) {
	for range 3 {
		var split sync.WaitGroup
		split.Add(2)
		begun := make(chan struct{})
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			other, err := c.Split(ctx, 0, 0) // keeps rank 0 in the job
			if err != nil {
				return err
			}
			if c.Rank() == 0 {
				go func() {
					_ = wait.Until(ctx, func() (bool, error) { return c.Stats().Calls == 2, nil }) // Split reports a timeout
					close(begun)
					_ = c.Close()
				}()
			} else {
				<-begun
			}
			child, err := c.Split(ctx, 0, 0)
			split.Done()
			split.Wait()
			if guilty, ok := errors.AsType[*weft.RankError](err); ok && guilty.Rank == 0 || c.Rank() == 0 && errors.Is(err, weft.ErrClosed) {
				err = nil
			}
			return errors.Join(err, child.Close(), other.Close())
		})
	}
}

func TestShrinkRefusesAnUnknownRank(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		_, above := c.Shrink(ctx, 2)
		_, below := c.Shrink(ctx, -1)
		return errors.Join(refused(above, "cannot exclude rank 2"), refused(below, "cannot exclude rank -1"), c.Barrier(ctx))
	})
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
