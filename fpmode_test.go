package weft_test

import (
	"context"
	"fmt"
	"math"
	"testing"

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
