package reduce

import (
	"math"
	"sync"
	"unsafe"
)

// float8 is one of the Open Compute Project's 8-bit formats.
type float8 struct {
	fraction uint32 // bits
	bias     uint32
	overflow uint8 // the first code past the finite ones: infinity, or NaN where there is none
	values   [256]float32
}

const (
	nan8 = 0x7f

	maxFloat8E4M3 = 448
	maxFloat8E5M2 = 57344
)

var (
	e4m3 = newFloat8(3, 7, nan8)
	e5m2 = newFloat8(2, 15, 0x7c)
)

func newFloat8(fraction, bias uint32, overflow uint8) *float8 {
	f := &float8{fraction: fraction, bias: bias, overflow: overflow}
	for code := range uint32(0x80) {
		bits := code<<(23-fraction) + (127-bias)<<23
		switch {
		case code > uint32(overflow) || code == nan8:
			bits = math.MaxInt32
		case code == uint32(overflow):
			bits = inf32
		case code>>fraction == 0:
			bits = math.Float32bits(float32(code) / float32(uint32(1)<<(bias-1+fraction)))
		}
		f.values[code] = math.Float32frombits(bits)
		f.values[code|0x80] = math.Float32frombits(bits | 1<<31)
	}
	return f
}

func (f *float8) narrow(v float32) uint8 {
	bits := math.Float32bits(v)
	sign, abs := uint8(bits>>24)&0x80, bits&0x7fffffff
	smallest := 127 - f.bias + 1 // the exponent of the least normal number
	switch exponent := abs >> 23; {
	case abs > inf32:
		return sign | nan8
	case exponent >= smallest:
		return sign | uint8(min(shiftToEven(abs-(smallest-1)<<23, 23-f.fraction), uint32(f.overflow)))
	case exponent >= smallest-f.fraction-1:
		return sign | uint8(shiftToEven(abs&0x7fffff|1<<23, 23-f.fraction+smallest-exponent))
	}
	return sign
}

// ToFloat8E4M3 rounds v to the nearest value, ties to even. The format has no
// infinity, so what is too large becomes NaN.
func ToFloat8E4M3(v float32) uint8 { return e4m3.narrow(v) }

// FromFloat8E4M3 widens a value, which is exact.
func FromFloat8E4M3(code uint8) float32 { return e4m3.values[code] }

// ToFloat8E5M2 rounds v to the nearest value, ties to even.
func ToFloat8E5M2(v float32) uint8 { return e5m2.narrow(v) }

// FromFloat8E5M2 widens a value, which is exact.
func FromFloat8E5M2(code uint8) float32 { return e5m2.values[code] }

// kernels has no assembly. Two operands have only 65,536 results, so it looks those up.
func (f *float8) kernels(largest float32) func(Op) *Kernel {
	computed := floatKernels(format[float32]{
		size: 1,
		load: func(p unsafe.Pointer) float32 { return f.values[*(*uint8)(p)] },
		store: func(p unsafe.Pointer, v float32) {
			code := f.narrow(v)
			if code == 0x80|nan8 { // a negative overflow
				code = nan8
			}
			*(*uint8)(p) = code
		},
	}, largest, storedNaN32)
	return func(op Op) *Kernel {
		k := computed(op)
		fold := k.fold
		table := sync.OnceValue(func() *[1 << 16]uint8 { return tabulate(fold) })
		k.setFold(func(dst, out, a, b unsafe.Pointer, more []unsafe.Pointer, from, to int, stream streaming) {
			if len(more) > 0 {
				fold(dst, out, a, b, more, from, to, stream)
				return
			}
			results := table()
			for at := from; at < to; at++ {
				*(*uint8)(unsafe.Add(out, at)) = results[uint16(*(*uint8)(unsafe.Add(a, at)))<<8|uint16(*(*uint8)(unsafe.Add(b, at)))]
			}
			if dst != nil {
				copyPortable(nil, dst, out, from, to, false)
			}
		})
		return k
	}
}

func tabulate(fold foldFunc) *[1 << 16]uint8 {
	var a, b [1 << 16]uint8
	for i := range a {
		a[i], b[i] = uint8(i>>8), uint8(i)
	}
	fold(nil, unsafe.Pointer(&a), unsafe.Pointer(&a), unsafe.Pointer(&b), nil, 0, len(a), streamNone)
	return &a
}
