package reduce

import (
	"math"
	"slices"
	"testing"
	"unsafe"
)

func start[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

// length is enough elements for every loop of every routine to run.
const length = 256 + 64 + 32 + 8 + 1

// reduced reduces one value for each source, in every element. With a divisor, it
// takes the mean.
func reduced[T comparable](t *testing.T, k *Kernel, weights []float64, divisor float64, values ...T) T {
	t.Helper()
	var srcs []unsafe.Pointer
	for _, v := range values {
		srcs = append(srcs, start(slices.Repeat([]T{v}, length)))
	}
	dst := make([]T, length)
	bytes := length * int(unsafe.Sizeof(dst[0]))
	if divisor == 0 {
		k.Fold(start(dst), nil, srcs, bytes, false)
	} else {
		k.Mean(start(dst), nil, srcs, weights, divisor, bytes, false)
	}
	if distinct := slices.Compact(dst); len(distinct) != 1 {
		t.Errorf("elements disagree on %v: %v", values, distinct)
	}
	return dst[0]
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func TestKnownAnswers(t *testing.T) {
	const one, inf, minusZero, nan = 0x3f800000, 0x7f800000, 0x80000000, 0x7fffffff
	eachISA(t, func(t *testing.T, set *isa) {
		k := &set.kernels
		expect(t, "int8 sum wraps", reduced[int8](t, k[Int8][Sum], nil, 0, 100, 100, 1), -55)
		expect(t, "uint8 product wraps", reduced[uint8](t, k[Uint8][Prod], nil, 0, 7, 50), 94)
		expect(t, "int64 product", reduced[int64](t, k[Int64][Prod], nil, 0, -3<<33, 1<<20+1), -3<<53-3<<33)
		expect(t, "int64 min", reduced[int64](t, k[Int64][Min], nil, 0, 1, -1, 0), -1)
		expect(t, "uint64 max", reduced[uint64](t, k[Uint64][Max], nil, 0, 1, 1<<63, 2), 1<<63)
		expect(t, "and", reduced[int32](t, k[Int32][And], nil, 0, -2, 0x70f, 0x1fd), 0x10c)
		expect(t, "or", reduced[uint16](t, k[Uint16][Or], nil, 0, 0x8001, 3, 0x100), 0x8103)
		expect(t, "xor", reduced[int64](t, k[Int64][Xor], nil, 0, -1, 1<<40, 6), ^(1<<40 | 6))
		for op, want := range map[Op]bool{Sum: true, Prod: false, Min: false, Max: true, And: false, Or: true, Xor: false} {
			expect(t, "bool "+op.String(), reduced(t, k[Bool][op], nil, 0, true, false, true), want)
		}
		expect(t, "complex sum", reduced[complex64](t, k[Complex64][Sum], nil, 0, 1+2i, 3-1i), 4+1i)
		expect(t, "complex product", reduced[complex128](t, k[Complex128][Prod], nil, 0, 1+2i, 3-1i, 1i), -5+5i)
		e := ToFloat8E4M3
		expect(t, "float8 rounds once", reduced(t, k[Float8E4M3][Sum], nil, 0, e(16), e(1), e(1)), e(18))
		expect(t, "float8 pair", reduced(t, k[Float8E4M3][Min], nil, 0, e(0.5), e(-3)), e(-3))
		expect(t, "float8 overflow", reduced(t, k[Float8E4M3][Sum], nil, 0, e(-448), e(-448)), nan8)
		expect(t, "left to right", reduced[float32](t, k[Float32][Sum], nil, 0, 1, 1e30, -1e30, 2), 2)
		expect(t, "inf - inf", reduced[uint32](t, k[Float32][Sum], nil, 0, inf, inf|minusZero), nan)
		for _, op := range []Op{Min, Max} {
			for at := range 4 {
				values := []uint32{one, 0, inf, inf | minusZero}
				values[at] = 0xff800001
				expect(t, "NaN wins in "+op.String(), reduced(t, k[Float32][op], nil, 0, values...), nan)
			}
		}
		for _, zeros := range [][]uint32{{0, minusZero}, {minusZero, 0}} {
			expect(t, "min of zeros", reduced(t, k[Float32][Min], nil, 0, zeros...), minusZero)
			expect(t, "max of zeros", reduced(t, k[Float32][Max], nil, 0, zeros...), 0)
		}
		h, b := ToFloat16, ToBFloat16
		expect(t, "float16 rounds once", reduced(t, k[Float16][Sum], nil, 0, h(2048), h(1), h(1)), h(2050))
		expect(t, "bfloat16 rounds once", reduced(t, k[BFloat16][Sum], nil, 0, b(256), b(1), b(1)), b(258))
		expect(t, "float16 NaN", reduced[uint16](t, k[Float16][Max], nil, 0, 0xfc01, 0), 0x7fff)
		expect(t, "bfloat16 NaN", reduced[uint16](t, k[BFloat16][Max], nil, 0, 0xff81, 0), 0x7fff)
		expect(t, "3000 sources", reduced(t, k[Float16][Sum], nil, 0, slices.Repeat([]uint16{h(1)}, 3000)...), h(3000))
	})
}

func TestMean(t *testing.T) {
	const big, tiny = math.MaxFloat32, math.SmallestNonzeroFloat32
	inf := float32(math.Inf(1))
	eachISA(t, func(t *testing.T, set *isa) {
		k := set.kernels[Float32][Avg]
		expect(t, "plain", reduced[float32](t, k, nil, 3, 1, 2, 7), 10.0/3)
		expect(t, "weighted", reduced[float32](t, k, []float64{4, 1}, 5, 2, 7), 3)
		expect(t, "subnormal", reduced[float32](t, k, nil, 3, tiny, tiny, tiny), tiny)
		expect(t, "minus zero", reduced[uint32](t, k, nil, 2, 1<<31, 1<<31), 1<<31)
		expect(t, "largest", reduced[float32](t, k, nil, 2, big, big), big)
		expect(t, "overflow that cancels", reduced[float32](t, k, []float64{2, 2}, 4, big, -big), 0)
		expect(t, "overflow on the way", reduced[float32](t, k, nil, 4, big, big, -big, 0), big/4)
		expect(t, "clamped", reduced[float32](t, k, nil, 1.99, -big, -big), -big)
		expect(t, "infinite operand", reduced(t, k, nil, 3, big, big, -inf), -inf)
		expect(t, "NaN operand", reduced[uint32](t, k, nil, 2, 0, 0xffc00000), 0x7fffffff)

		const most = math.MaxFloat64
		expect(t, "float64", reduced[float64](t, set.kernels[Float64][Avg], nil, 4, most, most, most, most), most)
		expect(t, "float16", reduced[uint16](t, set.kernels[Float16][Avg], nil, 1.99, 0x7bff, 0x7bff), 0x7bff)
		expect(t, "bfloat16", reduced[uint16](t, set.kernels[BFloat16][Avg], nil, 3, 0x7f7f, 0x7f7f, 0x7f7f), 0x7f7f)
	})
}

func TestHalfConversions(t *testing.T) {
	expect(t, "float16 1", FromFloat16(0x3c00), 1)
	expect(t, "least float16", FromFloat16(1), 0x1p-24)
	expect(t, "largest float16", FromFloat16(0x7bff), maxFloat16)
	expect(t, "largest bfloat16", FromBFloat16(0x7f7f), maxBFloat16)
	expect(t, "far too small", ToFloat16(-1e-30), 0x8000)
	expect(t, "far too large", ToFloat16(1e30), 0x7c00)
	for _, f := range []struct {
		widen  func(uint16) float32
		narrow func(float32) uint16
		inf    uint16
	}{{FromFloat16, ToFloat16, 0x7c00}, {FromBFloat16, ToBFloat16, 0x7f80}} {
		for h := range f.inf {
			// Test both sides of the tie between h and the next value.
			low := f.widen(h)
			step := f.widen(h+1) - low
			if h+1 == f.inf {
				step = low - f.widen(h-1)
			}
			tie := low + step/2
			got := [...]uint16{f.narrow(low), f.narrow(-low), f.narrow(math.Nextafter32(tie, 0)), f.narrow(tie), f.narrow(math.Nextafter32(tie, 2*tie))}
			expect(t, "rounding", got, [...]uint16{h, h | 0x8000, h, h + h&1, h + 1})
		}
		expect(t, "infinity", f.narrow(f.widen(f.inf)), f.inf)
		if nan := f.widen(f.narrow(math.Float32frombits(0x7f800001))); !math.IsNaN(float64(nan)) {
			t.Errorf("a NaN with a low payload became %v", nan)
		}
	}
}

func TestFloat8Conversions(t *testing.T) {
	expect(t, "E4M3", [...]float32{FromFloat8E4M3(1), FromFloat8E4M3(0x38), FromFloat8E4M3(0xfe)}, [...]float32{0x1p-9, 1, -maxFloat8E4M3})
	expect(t, "largest E5M2", FromFloat8E5M2(0x7b), maxFloat8E5M2)
	for code := range uint8(0x7d) {
		expect(t, "E5M2 is the top of a float16", FromFloat8E5M2(code), FromFloat16(uint16(code)<<8))
	}
	for _, f := range []*float8{e4m3, e5m2} {
		for code := range f.overflow {
			low := f.values[code]
			step := f.values[code+1] - low
			if code+1 == f.overflow {
				step = low - f.values[code-1]
			}
			tie := low + step/2
			got := [...]uint8{f.narrow(low), f.narrow(-low), f.narrow(math.Nextafter32(tie, 0)), f.narrow(tie), f.narrow(math.Nextafter32(tie, 2*tie))}
			expect(t, "rounding", got, [...]uint8{code, code | 0x80, code, code + code&1, code + 1})
		}
		expect(t, "far too small", f.narrow(-1e-30), 0x80)
		expect(t, "infinity", f.narrow(float32(math.Inf(1))), f.overflow)
		expect(t, "NaN", f.narrow(f.values[nan8]), nan8)
	}
}

func TestScale(t *testing.T) {
	var s Scaler
	halves := slices.Repeat([]uint16{ToFloat16(3), ToFloat16(-60000)}, length)
	s.Scale(Float16, start(halves), start(halves), 4.0/3, 2*len(halves))
	expect(t, "float16, which overflows", slices.Equal(halves, slices.Repeat([]uint16{ToFloat16(4), 0xfc00}, length)), true)
	z := []complex64{2 - 6i}
	expect(t, "allocations", testing.AllocsPerRun(1, func() { s.Scale(Complex64, start(z), start(z), 0.5, 8) }), 0)
	expect(t, "complex, twice", z[0], 0.5-1.5i)
}

func TestUnknownKernels(t *testing.T) {
	for _, k := range []*Kernel{For(Int32, Avg), For(Float32, Xor), For(Complex64, Max), For(Bool, Avg), For(numTypes, Sum), For(Float32, numOps)} {
		expect(t, "kernel", k, nil)
	}
	expect(t, "names", BFloat16.String()+Type(99).String()+Avg.String()+Op(9).String(), "bfloat16type(99)avgop(9)")
	expect(t, "size", Type(99).Size(), 0)
}

func TestEmptyBuffersMayBeNil(t *testing.T) {
	eachKernel(func(typ Type, op Op) {
		k := For(typ, op)
		srcs := make([]unsafe.Pointer, 3)
		allocs := testing.AllocsPerRun(1, func() {
			k.Pair(nil, nil, nil, 0)
			k.Fold(nil, nil, srcs, 0, true)
			k.Fold(nil, nil, srcs[:1], 0, true)
			if op == Avg {
				k.Mean(nil, nil, srcs, nil, 3, 0, false)
			}
		})
		expect(t, "allocations", allocs, 0)
	})
}

func TestNoAllocations(t *testing.T) {
	a, b := start(make([]float32, length)), start(slices.Repeat([]float32{math.MaxFloat32}, length))
	k := For(Float32, Sum)
	srcs := []unsafe.Pointer{a, b, b}
	allocs := testing.AllocsPerRun(10, func() {
		k.Pair(a, a, b, 4*length)
		k.Tee(a, b, a, b, 4*length, true)
		k.Fold(a, nil, srcs, 4*length, true)
		k.Mean(a, nil, srcs, nil, 3, 4*length, false)
		CopyStream(a, b, 4*length)
	})
	expect(t, "allocations", allocs, 0)
}
