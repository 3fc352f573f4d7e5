package faulttest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// lastCalls are those that rank 0 can finish before rank 2 has begun, or finishes first.
var lastCalls = map[string]testjob.Body{
	"Broadcast":  func(ctx context.Context, c *weft.Comm) error { return broadcasts(ctx, c, 1, 1) },
	"Broadcasts": func(ctx context.Context, c *weft.Comm) error { return broadcasts(ctx, c, 40, 4<<10) },
	"Reduce": func(ctx context.Context, c *weft.Comm) error {
		sum := []int32{1}
		if err := weft.Reduce(ctx, c, sum, sum, weft.Sum, 2); err != nil || c.Rank() != 2 || sum[0] == 3 {
			return err
		}
		return errWrong
	},
	"Send": func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 0 { // rank 1 is last, so that it cannot exit while the others still connect
			return errors.Join(weft.Send(ctx, c, []int32{7}, 2), weft.Send(ctx, c, []int32{7}, 1))
		}
		got := []int32{0}
		if err := weft.Recv(ctx, c, got, 0); err != nil || got[0] == 7 {
			return err
		}
		return errWrong
	},
	"AllReduce": func(ctx context.Context, c *weft.Comm) error {
		sums := slices.Repeat([]int32{1}, 1<<20)
		if err := weft.AllReduce(ctx, c, sums, sums, weft.Sum); err != nil || slices.Min(sums) == 3 && slices.Max(sums) == 3 {
			return err
		}
		return errWrong
	},
}

func broadcasts(ctx context.Context, c *weft.Comm, calls, count int) error {
	for call := range calls {
		want := slices.Repeat([]int32{int32(call + 1)}, count)
		got := make([]int32, count)
		if c.Rank() == 0 {
			copy(got, want)
		}
		if err := weft.Broadcast(ctx, c, got, 0); err != nil {
			return fmt.Errorf("call %d: %w", call, err)
		}
		if !slices.Equal(got, want) {
			return errWrong
		}
	}
	return nil
}

func exitEarly(ctx context.Context, c *weft.Comm) error {
	if c.Rank() == 2 {
		time.Sleep(time.Second) // it hears of the others' ends meanwhile
	}
	return lastCalls[os.Getenv("LAST_CALL")](ctx, c)
}

func TestExitWithoutCloseFailsNoSlowerRank(t *testing.T) {
	slow(t)
	t.Parallel()
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		jobs := map[string]*Job{}
		for name := range lastCalls {
			jobs[name] = Start(t, Options{Size: 3, Program: "exit", RankEnv: p, Env: []string{"LAST_CALL=" + name}})
		}
		for name, j := range jobs {
			j.Await(j.Ranks, "finishing its "+name, func(r *Rank) bool { return r.Status().Steps == 1 })
		}
	})
}
