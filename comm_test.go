package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
)

func TestRequestsEndInAnyOrder(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		bufs := filled(20, func(k int) []int { return filled(1+k*k*100, func(i int) int { return k*c.Rank() + i }) })
		requests := filled(len(bufs), func(k int) *weft.Request { return weft.StartAllReduce(ctx, c, bufs[k], bufs[k], weft.Sum) })
		// A blocking call takes its turn behind them.
		if err := c.Barrier(ctx); err != nil {
			return err
		}
		for k, r := range slices.Backward(requests) {
			<-r.Done()
			if err := expect("StartAllReduce", r.Wait(), bufs[k], func(i int) int { return 3*k + 3*i }); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestEveryStartCall(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		me := c.Rank()
		one, two := []int{me + 1}, []int{10*me + 1, 10*me + 2}
		got := filled(8, func(int) []int { return make([]int, 2) })
		copy(got[7], two)
		var err error
		for _, r := range []*weft.Request{
			weft.StartReduce(ctx, c, got[0], two, weft.Sum, 1),
			weft.StartReduceScatter(ctx, c, got[1][:1], two, weft.Max),
			weft.StartAllGather(ctx, c, got[2], one),
			weft.StartAllToAll(ctx, c, got[3], two),
			weft.StartAllToAllV(ctx, c, [][]int{got[4][1:], got[4][:1]}, [][]int{two[:1], two[1:]}),
			weft.StartGather(ctx, c, got[5], one, 0),
			weft.StartScatter(ctx, c, got[6][:1], two, 1),
			weft.StartBroadcast(ctx, c, got[7], 1),
			weft.StartBarrier(ctx, c),
		} {
			err = errors.Join(err, r.Wait())
		}
		want := [][]int{
			{0, 0, 11, 0, 1, 2, 1, 11, 11, 1, 1, 2, 11, 0, 11, 12},
			{12, 14, 12, 0, 1, 2, 2, 12, 12, 2, 0, 0, 12, 0, 11, 12},
		}[me]
		return expect("results", err, slices.Concat(got...), func(i int) int { return want[i] })
	})
}

func TestSendAndRecv(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		me, n := c.Rank(), c.Size()
		from := func(rank int) func(int) int { return func(i int) int { return rank<<32 + i } }
		for _, hop := range []int{1, 2, 0} {
			next, previous := (me+hop)%n, (me+n-hop)%n
			for _, count := range []int{0, 1, 500} {
				// Small sends do not wait for their receives.
				got := make([]int, count)
				err := errors.Join(weft.Send(ctx, c, filled(count, from(me)), next), weft.Recv(ctx, c, got, previous))
				if err := expect("small", err, got, from(previous)); err != nil {
					return err
				}
			}
			// A blocked Recv holds up neither a collective nor a Send.
			got, received := make([]int, 1<<19), make(chan error)
			go func() { received <- weft.Recv(ctx, c, got, previous) }()
			err := errors.Join(c.Barrier(ctx), weft.Send(ctx, c, filled(len(got), from(me)), next), <-received)
			if err := expect("large", err, got, from(previous)); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestMessageOutlivesItsSender(t *testing.T) {
	for _, path := range paths {
		closed := make(chan struct{})
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 0 {
				defer close(closed)
				return errors.Join(weft.Broadcast(ctx, c, []int{6}, 0), weft.Send(ctx, c, []int{7}, 1), c.Close())
			}
			<-closed
			got := make([]int, 2)
			err := errors.Join(weft.Broadcast(ctx, c, got[:1], 0), weft.Recv(ctx, c, got[1:], 0))
			return expect(path.name, err, got, func(i int) int { return 6 + i })
		}, path.set)
	}
}

func TestSplit(t *testing.T) {
	onEveryPath(t, 7, func(ctx context.Context, c *weft.Comm) error {
		color := c.Rank()%3 - 1
		half, err := c.Split(ctx, color, -c.Rank())
		if err != nil || color < 0 {
			if half != nil {
				return errors.New("a negative color gave a communicator")
			}
			return err
		}
		// It outlives its parent.
		members := make([]int, half.Size())
		err = errors.Join(c.Close(), weft.AllGather(ctx, half, members, []int{c.Rank()}))
		err = expect("members", err, members, func(i int) int { return color + 4 - 3*i })
		return errors.Join(err, trials(3, 20_000)(ctx, half), half.Close())
	})
}

// Split gives a nil communicator to the ranks that it leaves out.
func TestANilCommunicatorHasNoRanks(t *testing.T) {
	for _, c := range []*weft.Comm{nil, {}} {
		c.Abort(nil)
		if stats := c.Stats(); c.Rank() != -1 || c.Size() != 0 || c.Transport(0) != "" || stats.Calls != 0 || stats.Peers != nil {
			t.Errorf("rank %d of %d over %q, with %+v", c.Rank(), c.Size(), c.Transport(0), stats)
		}
		if err := errors.Join(refused(c.Barrier(t.Context()), "communicator is nil"), c.Close()); err != nil {
			t.Error(err)
		}
	}
}

func TestUseAfterClose(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if err := errors.Join(c.Barrier(ctx), c.Close()); err != nil {
			return err
		}
		buf := []int{1}
		_, splitErr := c.Split(ctx, 0, 0)
		_, shrinkErr := c.Shrink(ctx)
		_, registerErr := weft.Register(c, buf)
		_, _, allocErr := weft.Alloc[int](c, 1)
		for i, err := range []error{
			c.Barrier(ctx), weft.StartAllReduce(ctx, c, buf, buf, weft.Sum).Wait(), weft.Send(ctx, c, buf, 0),
			splitErr, shrinkErr, registerErr, allocErr,
		} {
			if !errors.Is(err, weft.ErrClosed) {
				return fmt.Errorf("call %d gave %w", i, err)
			}
		}
		return nil
	})
}

// stuck runs body on rank 0 of a job whose rank 1 makes no call until body has
// returned, and then must fail with an error that names rank 0 and holds cause.
func stuck(t *testing.T, cause string, body testjob.Body) {
	for _, path := range paths[:2] {
		ended := make(chan struct{})
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 0 {
				defer close(ended)
				return body(ctx, c)
			}
			<-ended
			err := weft.Recv(ctx, c, []int{0}, 0)
			if guilty, ok := errors.AsType[*weft.RankError](err); !ok || guilty.Rank != 0 {
				return fmt.Errorf("got %w, want a RankError for rank 0", err)
			}
			return refused(err, cause)
		}, path.set)
	}
}

func is(err, want error) error {
	if !errors.Is(err, want) {
		return fmt.Errorf("got error %q, want %q", fmt.Sprint(err), fmt.Sprint(want))
	}
	return nil
}

func TestCallsHonourTheirContexts(t *testing.T) {
	for name, call := range map[string]testjob.Body{
		"Barrier": func(ctx context.Context, c *weft.Comm) error { return c.Barrier(ctx) },
		"Send": func(ctx context.Context, c *weft.Comm) error {
			return weft.Send(ctx, c, make([]byte, weft.BufferedBytes+1), 0)
		},
		"Split": func(ctx context.Context, c *weft.Comm) error { _, err := c.Split(ctx, 0, 0); return err },
		"queued": func(ctx context.Context, c *weft.Comm) error {
			weft.StartBarrier(context.WithoutCancel(ctx), c)
			return weft.StartBarrier(ctx, c).Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			stuck(t, "out of time", func(ctx context.Context, c *weft.Comm) error {
				ctx, cancel := context.WithTimeoutCause(ctx, 20*time.Millisecond, errors.New("out of time"))
				defer cancel()
				return is(call(ctx, c), context.DeadlineExceeded)
			})
		})
	}
}

func TestTheLongestTimeoutsWaitForALateRank(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 1 {
			time.Sleep(600 * time.Millisecond) // long enough to count as a stall
		}
		return c.Barrier(ctx)
	}, func(c *weft.Config) { c.Timeout, c.PeerTimeout = math.MaxInt64, math.MaxInt64 })
}

func TestCloseStopsOpenCalls(t *testing.T) {
	stuck(t, "closed", func(ctx context.Context, c *weft.Comm) error {
		barrier, recv := weft.StartBarrier(ctx, c), weft.StartRecv(ctx, c, []int{0}, 1)
		return errors.Join(c.Close(), is(barrier.Wait(), weft.ErrClosed), is(recv.Wait(), weft.ErrClosed))
	})
}

func TestOverlappingBlockingCollectives(t *testing.T) {
	stuck(t, "enough", func(ctx context.Context, c *weft.Comm) error {
		errs := make(chan error)
		for range 2 {
			go func() { errs <- c.Barrier(ctx) }()
		}
		first := refused(<-errs, "overlapping blocking collectives")
		c.Abort(errors.New("enough"))
		return errors.Join(first, refused(<-errs, "enough"))
	})
}
