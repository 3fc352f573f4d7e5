package weft_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// In each job every call can succeed, since no rank waits for another.
func TestCloseReportsWhatNoCallShowed(t *testing.T) {
	buf := func() []int32 { return make([]int32, 3) }
	for want, body := range map[string]testjob.Body{
		"rank 0 called Broadcast(3 x int32, root 0), but rank 1 called Broadcast(3 x int32, root 1)": func(ctx context.Context, c *weft.Comm) error {
			return weft.Broadcast(ctx, c, buf(), c.Rank())
		},
		"rank 0 called Broadcast(3 x int32, root 0), but rank 1 called Close": func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 1 {
				return nil
			}
			return weft.Broadcast(ctx, c, buf(), 0)
		},
		"rank 0 called Recv from rank 1 0 times, and then Close, but rank 1 called Send to rank 0 1 time": func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 0 {
				return nil
			}
			return weft.Send(ctx, c, buf(), 0)
		},
		"rank 1 called Send to rank 1 1 time, but rank 1 called Recv from rank 1 0 times": func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 0 {
				return nil
			}
			return weft.Send(ctx, c, buf(), 1)
		},
	} {
		for _, path := range paths[:2] {
			for _, order := range [][]int{{0, 1}, {1, 0}, nil} {
				comms, errs := testjob.Join(t.Context(), 2, path.set)
				if err := errors.Join(errs...); err != nil {
					t.Fatal(err)
				}
				testrank.Each(2, func(rank int) { errs[rank] = body(t.Context(), comms[rank]) })
				for _, rank := range order {
					errs = append(errs, comms[rank].Close())
				}
				together := make([]error, 2)
				testrank.Each(2, func(rank int) { together[rank] = comms[rank].Close() })
				err := errors.Join(slices.Concat(errs, together)...)
				if !errors.As(err, new(*weft.MismatchError)) || refused(err, want) != nil {
					t.Errorf("%s, closing in the order %v: got %q, want %q", path.name, order, fmt.Sprint(err), want)
				}
			}
		}
	}
}
