package reduce

import (
	"math"
	"unsafe"
)

// The portable kernels define the results. They also serve processors that have no
// assembly, and finish the elements that the assembly for Mean leaves.

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

type float interface{ float32 | float64 }

// A format moves elements between memory and T, the type they are computed in.
type format[T any] struct {
	size    int
	load    func(p unsafe.Pointer) T
	store   func(p unsafe.Pointer, v T)
	largest T // of the floats only
}

var portableKernels = [...]func(Op) *Kernel{
	Int8:     integerKernel[int8],
	Uint8:    integerKernel[uint8],
	Int16:    integerKernel[int16],
	Uint16:   integerKernel[uint16],
	Int32:    integerKernel[int32],
	Uint32:   integerKernel[uint32],
	Int64:    integerKernel[int64],
	Uint64:   integerKernel[uint64],
	Float16:  floatKernels(half(FromFloat16, ToFloat16), maxFloat16, storedNaN32),
	BFloat16: floatKernels(half(FromBFloat16, ToBFloat16), maxBFloat16, storedNaN32),
	Float32:  floatKernels(native[float32](), math.MaxFloat32, storedNaN32),
	Float64:  floatKernels(native[float64](), math.MaxFloat64, storedNaN64),

	Float8E4M3: e4m3.kernels(maxFloat8E4M3),
	Float8E5M2: e5m2.kernels(maxFloat8E5M2),
}

var (
	storedNaN32 = math.Float32frombits(math.MaxInt32)
	storedNaN64 = math.Float64frombits(math.MaxInt64)
)

func native[T any]() format[T] {
	return format[T]{
		size:  int(unsafe.Sizeof(*new(T))),
		load:  func(p unsafe.Pointer) T { return *(*T)(p) },
		store: func(p unsafe.Pointer, v T) { *(*T)(p) = v },
	}
}

func half(widen func(uint16) float32, narrow func(float32) uint16) format[float32] {
	return format[float32]{
		size:  2,
		load:  func(p unsafe.Pointer) float32 { return widen(*(*uint16)(p)) },
		store: func(p unsafe.Pointer, v float32) { *(*uint16)(p) = narrow(v) },
	}
}

func floatKernels[T float](f format[T], largest, nan T) func(Op) *Kernel {
	store := f.store
	f.largest = largest
	f.store = func(p unsafe.Pointer, v T) {
		if math.IsNaN(float64(v)) {
			v = nan
		}
		store(p, v)
	}
	return func(op Op) *Kernel {
		k := arithmetic(f, op)
		k.float = true
		k.exact = func(dst, out unsafe.Pointer, srcs []unsafe.Pointer, weights []float64, divisor float64, from, to int) {
			for at := from; at < to; at += f.size {
				f.put(dst, out, at, meanAt(&f, srcs, weights, divisor, at))
			}
		}
		k.scale = func(dst, src unsafe.Pointer, factor float64, from, to int) {
			for at := from; at < to; at += f.size {
				f.put(nil, dst, at, T(factor)*f.load(unsafe.Add(src, at)))
			}
		}
		return k
	}
}

func arithmetic[T integer | float](f format[T], op Op) *Kernel {
	return f.folding([...]func(a, b T) T{
		Sum:  func(a, b T) T { return a + b },
		Prod: func(a, b T) T { return a * b },
		Min:  func(a, b T) T { return min(a, b) },
		Max:  func(a, b T) T { return max(a, b) },
	}[op])
}

func integerKernel[T integer](op Op) *Kernel { return arithmetic(native[T](), op) }

func bitwiseKernel(op Op) *Kernel {
	return native[uint8]().folding([...]func(a, b uint8) uint8{
		And: func(a, b uint8) uint8 { return a & b },
		Or:  func(a, b uint8) uint8 { return a | b },
		Xor: func(a, b uint8) uint8 { return a ^ b },
	}[op])
}

// complexProduct multiplies without widening or fusing, so that a*b is b*a.
func complexProduct[T float](nan T) *Kernel {
	f := native[[2]T]()
	f.store = func(p unsafe.Pointer, v [2]T) {
		for i, part := range v {
			if math.IsNaN(float64(part)) {
				v[i] = nan
			}
		}
		*(*[2]T)(p) = v
	}
	k := f.folding(func(a, b [2]T) [2]T {
		return [2]T{T(a[0]*b[0]) - T(a[1]*b[1]), T(a[0]*b[1]) + T(a[1]*b[0])} //nolint:unconvert // it forbids a fused multiply-add
	})
	k.float = true
	return k
}

func (f format[T]) folding(apply func(a, b T) T) *Kernel {
	k := &Kernel{size: f.size}
	k.setFold(func(dst, out, a, b unsafe.Pointer, more []unsafe.Pointer, from, to int, _ streaming) {
		for at := from; at < to; at += f.size {
			v := apply(f.load(unsafe.Add(a, at)), f.load(unsafe.Add(b, at)))
			for _, src := range more {
				v = apply(v, f.load(unsafe.Add(src, at)))
			}
			f.put(dst, out, at, v)
		}
	})
	return k
}

// setFold gives k a fold, and the pair that follows from it.
func (k *Kernel) setFold(fold foldFunc) {
	k.fold = fold
	k.pair = func(dst, a, b unsafe.Pointer, bytes int) { fold(nil, dst, a, b, nil, 0, bytes, streamNone) }
}

func (f *format[T]) put(dst, out unsafe.Pointer, at int, v T) {
	f.store(unsafe.Add(out, at), v)
	if dst != nil {
		f.store(unsafe.Add(dst, at), v)
	}
}

func meanAt[T float](f *format[T], srcs []unsafe.Pointer, weights []float64, divisor float64, at int) T {
	v, _ := weighted(f, srcs, weights, 1, at)
	v /= T(divisor)
	if -f.largest <= v && v <= f.largest {
		return v
	}
	// The scaled weights add up to about a half at most, so only an infinite
	// operand can make this sum infinite.
	_, exp := math.Frexp(divisor)
	scale := math.Ldexp(1, -exp-1)
	v, finite := weighted(f, srcs, weights, scale, at)
	v /= T(divisor * scale)
	if finite {
		v = max(-f.largest, min(v, f.largest))
	}
	return v
}

// weighted returns the weighted sum of one element, and whether all of its
// operands are finite.
func weighted[T float](f *format[T], srcs []unsafe.Pointer, weights []float64, scale float64, at int) (sum T, finite bool) {
	finite = true
	sum = T(math.Copysign(0, -1)) // +0 would turn a sum of -0 into +0
	for i, src := range srcs {
		x := f.load(unsafe.Add(src, at))
		w := scale
		if weights != nil {
			w *= weights[i]
		}
		finite = finite && -f.largest <= x && x <= f.largest
		sum += T(T(w) * x) //nolint:unconvert // it forbids a fused multiply-add
	}
	return sum, finite
}

func copyPortable(dst, out, src unsafe.Pointer, from, to int, _ bool) {
	data := unsafe.Slice((*byte)(src), to)[from:]
	copy(unsafe.Slice((*byte)(out), to)[from:], data)
	if dst != nil {
		copy(unsafe.Slice((*byte)(dst), to)[from:], data)
	}
}
