package reduce

import "math"

const (
	inf32 = 0x7f800000

	maxFloat16  = 65504
	maxBFloat16 = 0x1.fep127
)

// ToFloat16 rounds f to the nearest IEEE half, ties to even. A NaN stays a
// NaN, quiet, with its sign and the top of its payload.
func ToFloat16(f float32) uint16 {
	bits := math.Float32bits(f)
	sign, abs := uint16(bits>>16)&0x8000, bits&0x7fffffff
	switch {
	case abs > inf32:
		return sign | 0x7e00 | uint16(abs>>13)&0x3ff
	case abs >= (127+16)<<23:
		return sign | 0x7c00
	case abs >= (127-14)<<23:
		// A carry out of the fraction raises the exponent, up to infinity.
		return sign | uint16(shiftToEven(abs-(127-15)<<23, 13))
	case abs >= (127-25)<<23:
		return sign | uint16(shiftToEven(abs&0x7fffff|1<<23, 126-abs>>23))
	}
	return sign
}

// FromFloat16 widens an IEEE half, which is exact.
func FromFloat16(h uint16) float32 {
	sign, abs := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case abs >= 0x7c00:
		return math.Float32frombits(sign | inf32 | abs<<13)
	case abs >= 0x400:
		return math.Float32frombits(sign | (abs<<13 + (127-15)<<23))
	}
	return math.Float32frombits(sign | math.Float32bits(float32(abs)*0x1p-24))
}

// ToBFloat16 rounds f to the nearest bfloat16, ties to even. A NaN stays a
// NaN, quiet, with its sign and the top of its payload.
func ToBFloat16(f float32) uint16 {
	bits := math.Float32bits(f)
	if bits&0x7fffffff > inf32 {
		return uint16(bits>>16) | 0x40
	}
	return uint16(shiftToEven(bits, 16))
}

// FromBFloat16 widens a bfloat16, which is exact.
func FromBFloat16(h uint16) float32 { return math.Float32frombits(uint32(h) << 16) }

// shiftToEven returns x / 2^n, rounded to nearest with ties to even.
func shiftToEven(x, n uint32) uint32 { return (x + 1<<(n-1) - 1 + x>>n&1) >> n }
