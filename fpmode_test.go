package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/fpmode"
	"github.com/weftccl/weft/internal/testing/testjob"
)

func TestCallersFloatMode(t *testing.T) {
	const tiny = math.SmallestNonzeroFloat32
	given := [][]float32{{tiny, 1, 1, math.MaxFloat32}, {3 * tiny, 0x1p-30, -0x1p-30, math.MaxFloat32}}
	want := map[weft.Op][]float32{
		weft.Sum: {4 * tiny, 1, 1, float32(math.Inf(1))},
		weft.Avg: {2 * tiny, 0.5, 0.5, math.MaxFloat32},
		weft.Min: {tiny, 0x1p-30, -0x1p-30, math.MaxFloat32},
	}
	for name, mode := range fpmode.Unusual {
		for op, want := range want {
			testjob.Run(t, 2, func(ctx context.Context, c *weft.Comm) (err error) {
				got := make([]float32, len(want))
				if !fpmode.With(mode, func() { err = weft.AllReduce(ctx, c, got, given[c.Rank()], op) }) {
					return fmt.Errorf("%v changed the mode %q", op, name)
				}
				return expect(fmt.Sprint(op, " under ", name), err, got, func(i int) float32 { return want[i] })
			})
		}
	}
}

// A small call takes the default mode before it waits. One rank here waits long, and the other not at all.
func TestAFailedCallKeepsTheFloatMode(t *testing.T) {
	for name, mode := range fpmode.Unusual {
		testjob.Run(t, 2, func(ctx context.Context, c *weft.Comm) (err error) {
			buf := make([]float32, 1+c.Rank())
			time.Sleep(time.Duration(c.Rank()) * 5 * time.Millisecond)
			kept := fpmode.With(mode, func() { err = weft.AllReduce(ctx, c, buf, buf, weft.Sum) })
			if !kept || !errors.As(err, new(*weft.MismatchError)) {
				return fmt.Errorf("under %s: mode kept: %v; error %q", name, kept, fmt.Sprint(err))
			}
			return nil
		})
	}
}
