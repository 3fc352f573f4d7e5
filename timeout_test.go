package weft_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft"
)

func TestACallsOwnTimeoutNamesTheLateRank(t *testing.T) {
	failed := make(chan struct{})
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 1 {
			<-failed
			c.Abort(nil)
			return nil
		}
		defer close(failed)
		hurried := sum([]int32{1})
		hurried.Timeout = 300 * time.Millisecond
		err := c.DoBatch(ctx, []weft.Call{sum([]int32{1}), hurried})
		if late, ok := errors.AsType[*weft.RankError](err); !ok || late.Rank != 1 {
			return fmt.Errorf("got %q, want rank 1 named", fmt.Sprint(err))
		}
		return refused(err, "300ms (the call's timeout)")
	})
}

func TestACallsOwnTimeoutMayBeLonger(t *testing.T) {
	if testing.Short() {
		t.Skip("waits out a timeout")
	}
	t.Parallel()
	const timeout = 3 * time.Second
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 1 {
			time.Sleep(timeout + 1500*time.Millisecond)
		}
		return c.Do(ctx, &weft.Call{Kind: weft.KindBarrier, Timeout: time.Hour})
	}, func(c *weft.Config) { c.Timeout = timeout })
}

func TestGivingUpAWaitLeavesTheCallRunning(t *testing.T) {
	gaveUp := make(chan struct{})
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 1 {
			<-gaveUp
			return c.Barrier(ctx)
		}
		ended, cancel := context.WithCancel(ctx)
		cancel()
		r := weft.StartBarrier(ctx, c)
		err := r.WaitContext(ended)
		close(gaveUp)
		if !errors.Is(err, context.Canceled) {
			return fmt.Errorf("the wait gave %q", fmt.Sprint(err))
		}
		return errors.Join(r.WaitContext(ctx), r.WaitContext(ended))
	})
}
