package ptx

import (
	"fmt"
	"math"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A conversion turns one register into another.
type conversion func(w *writer, x string) string

func unchanged(_ *writer, x string) string { return x }

// A format moves floats between their bits in memory and the type that they are computed in.
type format struct {
	width   int // of the computed type
	largest float64
	lastNum uint64 // the greatest code that is not a NaN
	widen   conversion
	round   conversion // gets no NaN but the canonical one
}

var formats = [...]format{
	reduce.Float16:    {32, 65504, 0x7c00, fromFloat16, toFloat16},
	reduce.BFloat16:   {32, 0x1.fep127, 0x7f80, fromBFloat16, toBFloat16},
	reduce.Float32:    {32, math.MaxFloat32, 0xff << 23, unchanged, unchanged},
	reduce.Float64:    {64, math.MaxFloat64, 0x7ff << 52, unchanged, unchanged},
	reduce.Float8E4M3: {32, 448, 0x7e, fromE4M3, toFloat8(3, 7, nan8)},
	reduce.Float8E5M2: {32, 57344, 0x7c, fromE5M2, toFloat8(2, 15, 0x7c)},
}

const (
	nan8  = 0x7f
	nan32 = math.MaxInt32
)

// computed returns the bits of v in the computed type.
func (f format) computed(v float64) uint64 {
	if f.width == 32 {
		return uint64(math.Float32bits(float32(v)))
	}
	return math.Float64bits(v)
}

func (f format) narrow(w *writer, x string) string {
	return f.round(w, w.op(f.width, "selp.b", hex(ones(f.width-1)), x, w.test(f.width, "nan.f", x, x)))
}

func float32Constant(v float32) string { return fmt.Sprintf("0f%08x", math.Float32bits(v)) }

func fromFloat16(w *writer, x string) string {
	return w.value(32, "cvt.f32.f16", w.value(16, "cvt.u16.u32", x))
}

func toFloat16(w *writer, x string) string {
	return w.value(32, "cvt.u32.u16", w.value(16, "cvt.rn.f16.f32", x))
}

func fromBFloat16(w *writer, x string) string { return w.op(32, "shl.b", x, 16) }

func toBFloat16(w *writer, x string) string {
	// As a signed number only the NaN is so large that rounding would carry into its sign.
	return shiftToEven(w, w.op(32, "min.s", x, hex(0x7fff0000)), 16)
}

// fromE5M2 relies on that format being the top half of a float16.
func fromE5M2(w *writer, x string) string { return fromFloat16(w, w.op(32, "shl.b", x, 8)) }

// fromE4M3 lines the fraction up with a float16's, whose exponent has a bias that is greater by 8.
func fromE4M3(w *writer, x string) string {
	abs := w.op(32, "and.b", x, 0x7f)
	sign := w.op(32, "and.b", x, 0x80)
	half := w.op(32, "shl.b", w.op(32, "add.u", x, sign), 7)
	v := w.op(32, "mul.rn.f", fromFloat16(w, half), float32Constant(1<<8))
	return w.op(32, "selp.b", nan32, v, w.test(32, "eq.u", abs, nan8))
}

// toFloat8 takes the bits of a format's fraction, its bias, and its first code past the finite ones.
func toFloat8(fraction, bias, overflow int) conversion {
	return func(w *writer, x string) string {
		abs := w.op(32, "and.b", x, nan32)
		normal := shiftToEven(w, w.op(32, "sub.u", abs, (127-bias)<<23), 23-fraction)
		normal = w.op(32, "min.u", normal, overflow)
		steps := w.op(32, "mul.rn.f", abs, float32Constant(float32(int(1)<<(bias-1+fraction))))
		denormal := w.value(32, "cvt.rni.u32.f32", steps)
		code := w.op(32, "selp.b", denormal, normal, w.test(32, "lt.u", abs, (128-bias)<<23))
		signed := w.op(32, "or.b", code, w.op(32, "and.b", w.op(32, "shr.u", x, 24), 0x80))
		if overflow == nan8 {
			return w.op(32, "selp.b", nan8, signed, w.test(32, "eq.u", code, nan8))
		}
		return w.op(32, "selp.b", nan8, signed, w.test(32, "eq.u", x, nan32))
	}
}

// shiftToEven returns x / 2^n, rounded to nearest with ties to even.
func shiftToEven(w *writer, x string, n int) string {
	odd := w.op(32, "and.b", w.op(32, "shr.u", x, n), 1)
	return w.op(32, "shr.u", w.op(32, "add.u", w.op(32, "add.u", x, ones(n-1)), odd), n)
}
