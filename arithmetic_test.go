package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/weftccl/weft"
)

// everyOp reduces small whole numbers, which every type holds exactly.
func everyOp[T weft.Elem](ctx context.Context, c *weft.Comm, from func(float32) T) error {
	input := func(rank, i int) float32 { return float32((rank*5+i)%3 + 1) }
	for op, combine := range []func(a, b float32) float32{
		weft.Sum:  func(a, b float32) float32 { return a + b },
		weft.Prod: func(a, b float32) float32 { return a * b },
		weft.Min:  func(a, b float32) float32 { return min(a, b) },
		weft.Max:  func(a, b float32) float32 { return max(a, b) },
	} {
		buf := filled(77, func(i int) T { return from(input(c.Rank(), i)) })
		err := weft.AllReduce(ctx, c, buf, buf, weft.Op(op))
		if err := expect(fmt.Sprintf("%v of %T", weft.Op(op), buf), err, buf, func(i int) T {
			want := input(0, i)
			for rank := 1; rank < c.Size(); rank++ {
				want = combine(want, input(rank, i))
			}
			return from(want)
		}); err != nil {
			return err
		}
	}
	return nil
}

type (
	loss  float32
	token uint16
)

func convert[T weft.Elem](f float32) T { return T(f) }

// signedness tells a signed type from its unsigned twin, which sums alike.
func signedness[T weft.Elem](ctx context.Context, c *weft.Comm) error {
	var minusOne T
	minusOne--
	buf := []T{1}
	if c.Rank() == 0 {
		buf[0] = minusOne
	}
	err := weft.AllReduce(ctx, c, buf, buf, weft.Max)
	return errors.Join(expect(fmt.Sprintf("Max of %T", buf), err, buf, func(int) T { return max(minusOne, 1) }), everyOp(ctx, c, convert[T]))
}

func TestEveryTypeAndOp(t *testing.T) {
	onEveryPath(t, 4, func(ctx context.Context, c *weft.Comm) error {
		return errors.Join(
			signedness[int8](ctx, c), signedness[int16](ctx, c), signedness[int32](ctx, c), signedness[int64](ctx, c), signedness[int](ctx, c),
			signedness[uint8](ctx, c), signedness[uint16](ctx, c), signedness[uint32](ctx, c), signedness[uint64](ctx, c), signedness[uint](ctx, c),
			signedness[float32](ctx, c), signedness[float64](ctx, c), everyOp(ctx, c, weft.ToFloat16), everyOp(ctx, c, weft.ToBFloat16),
			signedness[loss](ctx, c), signedness[token](ctx, c))
	})
}

// reduces checks a short and a long AllReduce of one value from each rank, rotated.
func reduces[T weft.Value](ctx context.Context, c *weft.Comm, op weft.Op, want T, values ...T) error {
	for _, count := range []int{3, 70_001} {
		buf := filled(count, func(i int) T { return values[(c.Rank()+i)%len(values)] })
		err := weft.AllReduce(ctx, c, buf, buf, op)
		if err := expect(fmt.Sprintf("%v of %T", op, buf), err, buf, func(int) T { return want }); err != nil {
			return err
		}
	}
	return nil
}

func TestBitsBoolsComplexAndFloat8(t *testing.T) {
	e4, e5 := weft.ToFloat8E4M3, weft.ToFloat8E5M2
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		return errors.Join(
			reduces[int32](ctx, c, weft.And, 0x10c, -2, 0x70f, 0x1fd),
			reduces[uint8](ctx, c, weft.Or, 0x87, 0x81, 3, 5),
			reduces[int64](ctx, c, weft.Xor, ^(1<<40|6), -1, 1<<40, 6),
			reduces(ctx, c, weft.Sum, true, true, false, true),
			reduces(ctx, c, weft.And, false, true, false, true),
			reduces(ctx, c, weft.Xor, false, true, false, true),
			reduces[complex64](ctx, c, weft.Avg, 2+1i, 1+2i, 3-1i, 2+2i),
			reduces[complex128](ctx, c, weft.Prod, -5+5i, 1+2i, 3-1i, 1i),
			reduces(ctx, c, weft.Sum, e4(3.5), e4(1), e4(2), e4(0.5)),
			reduces(ctx, c, weft.Avg, e4(384), e4(384), e4(384), e4(384)),
			reduces(ctx, c, weft.Min, e5(-2), e5(1), e5(-2), e5(0.5)))
	})
}

func TestTypesOfOneSizeDoNotMatch(t *testing.T) {
	for _, types := range [][2]weft.Type{
		{weft.TypeBool, weft.TypeUint8}, {weft.TypeFloat8E4M3, weft.TypeFloat8E5M2}, {weft.TypeComplex64, weft.TypeFloat64},
	} {
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			buf := make([]byte, 8)
			err := c.Do(ctx, &weft.Call{Kind: weft.KindAllReduce, Type: types[c.Rank()], Dst: buf, Src: buf})
			if !errors.As(err, new(*weft.MismatchError)) {
				return fmt.Errorf("%v gave %q", types, fmt.Sprint(err))
			}
			return refused(err, types[1-c.Rank()].String())
		})
	}
}

func TestScaledSums(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		weight := float64(c.Rank()) / 4 // 0, 1/4 and 1/2
		for _, count := range []int{0, 5, 300_000} {
			// Unscaled, this sum would overflow.
			halves := filled(count, func(int) weft.Float16 { return weft.ToFloat16(32768) })
			err := weft.AllReduceScaled(ctx, c, halves, halves, weight)
			if err := expect("AllReduce", err, halves, func(int) weft.Float16 { return weft.ToFloat16(24576) }); err != nil {
				return err
			}
			input := func(i int) float32 { return float32(4 * i) }
			dst, src := make([]float32, count), filled(3*count, input)
			call := weft.Call{Kind: weft.KindReduceScatter, Type: weft.TypeFloat32, Dst: weft.Bytes(dst), Src: weft.Bytes(src), Scale: weft.ScaleBy(weight)}
			if err := expect("ReduceScatter", c.Do(ctx, &call), dst, func(i int) float32 { return float32(3 * (c.Rank()*count + i)) }); err != nil {
				return err
			}
			call.Kind, call.Root = weft.KindReduce, 1
			call.Src = weft.Bytes(src[:count])
			if err := c.Start(ctx, &call).Wait(); err != nil || c.Rank() == 1 {
				if err := expect("Reduce", err, dst, func(i int) float32 { return float32(3 * i) }); err != nil {
					return err
				}
			}
			if err := expect("the input", nil, src, input); err != nil {
				return err
			}
		}
		return nil
	})
}

// averages checks that Avg is exact where the sum is, and neither overflows nor
// loses the smallest normal numbers.
func averages(ctx context.Context, c *weft.Comm) error {
	n := c.Size()
	for _, count := range []int{3, 30_000} {
		buf := filled(count, func(i int) float32 { return float32(c.Rank()*c.Rank() + i) })
		err := weft.AllReduce(ctx, c, buf, buf, weft.Avg)
		want := func(i int) float32 { return float32((n-1)*n*(2*n-1)/6+n*i) / float32(n) }
		if err := expect("Avg", err, buf, want); err != nil {
			return err
		}
		all := filled(n*count, func(i int) float32 { return float32(c.Rank()*c.Rank() + i%count) })
		if err := expect("Avg by ReduceScatter", weft.ReduceScatter(ctx, c, buf, all, weft.Avg), buf, want); err != nil {
			return err
		}
		if err := weft.Reduce(ctx, c, buf, all[:count], weft.Avg, 1); err != nil || c.Rank() == 1 {
			if err := expect("Avg by Reduce", err, buf, want); err != nil {
				return err
			}
		}

		edge := func(i int) weft.Float16 { return weft.ToFloat16([]float32{49152, -49152, 0x1p-14}[i%3]) }
		halves := filled(count, edge)
		if err := expect("Avg of Float16", weft.AllReduce(ctx, c, halves, halves, weft.Avg), halves, edge); err != nil {
			return err
		}
		huge := func(int) float64 { return 0x1.8p1023 }
		doubles := filled(count, huge)
		if err := expect("Avg of float64", weft.AllReduce(ctx, c, doubles, doubles, weft.Avg), doubles, huge); err != nil {
			return err
		}
	}
	return nil
}

func TestAverages(t *testing.T) {
	for _, n := range []int{2, 3, 6} {
		onEveryPath(t, n, averages)
	}
}

func TestNaNWinsWhicheverRankHoldsIt(t *testing.T) {
	onEveryPath(t, 4, func(ctx context.Context, c *weft.Comm) error {
		for _, count := range []int{4, 50_000} {
			for _, op := range []weft.Op{weft.Min, weft.Max} {
				buf := filled(count, func(i int) float32 {
					if i%4 == c.Rank() {
						return float32(math.NaN())
					}
					return float32(c.Rank() + 1)
				})
				err := weft.AllReduce(ctx, c, buf, buf, op)
				isNaN := filled(count, func(i int) bool { return math.IsNaN(float64(buf[i])) })
				if err := expect(op.String(), err, isNaN, func(int) bool { return true }); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// noise is floats of many magnitudes, whose sum depends on the order.
func noise(rank, count int) []float32 {
	rng := rand.New(rand.NewPCG(7, uint64(rank)))
	return filled(count, func(int) float32 { return float32(math.Ldexp(rng.NormFloat64(), rng.IntN(12))) })
}

func TestEveryRankGetsTheSameBits(t *testing.T) {
	onEveryPath(t, 6, func(ctx context.Context, c *weft.Comm) error {
		for _, count := range []int{9, 2000, 100_000} {
			mine, theirs := noise(c.Rank(), count), make([]float32, count)
			err := weft.AllReduce(ctx, c, mine, mine, weft.Sum)
			copy(theirs, mine)
			err = errors.Join(err, weft.Broadcast(ctx, c, theirs, 0))
			if err := expect("AllReduce", err, mine, func(i int) float32 { return theirs[i] }); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestReproducibleSumsRunLeftToRight(t *testing.T) {
	const n, longest = 5, 200_000
	inputs := filled(n, func(rank int) []float32 { return noise(rank, longest) })
	want := func(i int) (sum float32) {
		for _, input := range inputs {
			sum += input[i]
		}
		return sum
	}
	onEveryPath(t, n, func(ctx context.Context, c *weft.Comm) error {
		for _, count := range []int{1, 30, 3000, longest/n - 7} {
			dst, src := make([]float32, count), inputs[c.Rank()][7:]
			shifted := func(i int) float32 { return want(7 + i) }
			if err := expect("AllReduce", weft.AllReduce(ctx, c, dst, src[:count], weft.Sum), dst, shifted); err != nil {
				return err
			}
			clear(dst)
			if err := weft.Reduce(ctx, c, dst, src[:count], weft.Sum, 3); err != nil || c.Rank() == 3 {
				if err := expect("Reduce", err, dst, shifted); err != nil {
					return err
				}
			}
			err := weft.ReduceScatter(ctx, c, dst, src[:n*count], weft.Sum)
			if err := expect("ReduceScatter", err, dst, func(i int) float32 { return shifted(c.Rank()*count + i) }); err != nil {
				return err
			}

			// Rounding at each hop would lose every 1.
			halves := filled(count, func(int) weft.BFloat16 { return weft.ToBFloat16([]float32{256, 1, 1, 1, 1}[c.Rank()]) })
			err = weft.AllReduce(ctx, c, halves, halves, weft.Sum)
			if err := expect("BFloat16", err, halves, func(int) weft.BFloat16 { return weft.ToBFloat16(260) }); err != nil {
				return err
			}
		}
		return nil
	}, reproducible)
}

func TestHalfConversions(t *testing.T) {
	if h := weft.ToFloat16(1.5); h != 0x3e00 || h.Float32() != 1.5 {
		t.Errorf("Float16 1.5 is %#x, which reads as %v", h, h.Float32())
	}
	if h := weft.ToBFloat16(1.5); h != 0x3fc0 || h.Float32() != 1.5 {
		t.Errorf("BFloat16 1.5 is %#x, which reads as %v", h, h.Float32())
	}
}
