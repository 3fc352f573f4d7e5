package ptx_test

import (
	"math"
	"regexp"
	"strings"
)

// arithmetic computes on the bits of registers. The caller cuts the result to its register's width.
type arithmetic func(a, b, c uint64) uint64

var typeForm = regexp.MustCompile(`^(pred|[busf](16|32|64))$`)

func widthOf(typ string) int {
	require(typeForm.MatchString(typ), "unknown instruction or type")
	return max(1, number(typ[1:]))
}

func bit(holds bool) uint64 {
	if holds {
		return 1
	}
	return 0
}

// arithmeticOf returns an opcode's meaning in the PTX ISA, and the widths of its result and operands.
func arithmeticOf(opcode string) (arithmetic, []int) {
	dot := strings.LastIndex(opcode, ".")
	typ := opcode[dot+1:]
	w := widthOf(typ)
	unary, binary := []int{w, w}, []int{w, w, w}
	ternary, comparison := []int{w, w, w, w}, []int{1, w, w}
	signed := func(x uint64) int64 { return int64(x<<(64-w)) >> (64 - w) }
	sign := uint64(1) << (w - 1)
	// A float64 has so many more bits that rounding through it changes no float32 result.
	float, bits := math.Float64frombits, math.Float64bits
	if w == 32 {
		float, bits = fromSingle, toSingle
	}
	switch strings.TrimRight(opcode, "0123456789") {
	case "mov.b", "mov.u":
		return func(a, _, _ uint64) uint64 { return a }, unary
	case "add.u":
		return func(a, b, _ uint64) uint64 { return a + b }, binary
	case "sub.u":
		return func(a, b, _ uint64) uint64 { return a - b }, binary
	case "mul.lo.u":
		return func(a, b, _ uint64) uint64 { return a * b }, binary
	case "mul.wide.u":
		return func(a, b, _ uint64) uint64 { return a * b }, []int{2 * w, w, w}
	case "mad.lo.u":
		return func(a, b, c uint64) uint64 { return a*b + c }, ternary
	case "mad.wide.u":
		return func(a, b, c uint64) uint64 { return a*b + c }, []int{2 * w, w, w, 2 * w}
	case "min.u":
		return func(a, b, _ uint64) uint64 { return min(a, b) }, binary
	case "min.s":
		return func(a, b, _ uint64) uint64 { return uint64(min(signed(a), signed(b))) }, binary
	case "and.b", "and.pred":
		return func(a, b, _ uint64) uint64 { return a & b }, binary
	case "or.b", "or.pred":
		return func(a, b, _ uint64) uint64 { return a | b }, binary
	case "xor.b":
		return func(a, b, _ uint64) uint64 { return a ^ b }, binary
	case "not.pred":
		return func(a, _, _ uint64) uint64 { return ^a }, unary
	case "shl.b":
		return func(a, b, _ uint64) uint64 { return a << b }, []int{w, w, 32}
	case "shr.u":
		return func(a, b, _ uint64) uint64 { return a >> b }, []int{w, w, 32}
	case "shr.s":
		return func(a, b, _ uint64) uint64 { return uint64(signed(a) >> b) }, []int{w, w, 32}
	case "prmt.b":
		return permute, []int{32, 32, 32, 32}
	case "selp.b":
		return func(a, b, c uint64) uint64 { return [2]uint64{b, a}[c] }, []int{w, w, w, 1}
	case "setp.eq.u":
		return func(a, b, _ uint64) uint64 { return bit(a == b) }, comparison
	case "setp.ne.u":
		return func(a, b, _ uint64) uint64 { return bit(a != b) }, comparison
	case "setp.lt.u":
		return func(a, b, _ uint64) uint64 { return bit(a < b) }, comparison
	case "setp.gt.u":
		return func(a, b, _ uint64) uint64 { return bit(a > b) }, comparison
	case "setp.lt.s":
		return func(a, b, _ uint64) uint64 { return bit(signed(a) < signed(b)) }, comparison
	case "setp.gt.f":
		return func(a, b, _ uint64) uint64 { return bit(float(a) > float(b)) }, comparison
	case "setp.le.f":
		return func(a, b, _ uint64) uint64 { return bit(float(a) <= float(b)) }, comparison
	case "setp.nan.f":
		return func(a, b, _ uint64) uint64 { return bit(math.IsNaN(float(a)) || math.IsNaN(float(b))) }, comparison
	case "add.rn.f":
		return func(a, b, _ uint64) uint64 { return bits(float(a) + float(b)) }, binary
	case "sub.rn.f":
		return func(a, b, _ uint64) uint64 { return bits(float(a) - float(b)) }, binary
	case "mul.rn.f":
		return func(a, b, _ uint64) uint64 { return bits(float(a) * float(b)) }, binary
	case "div.rn.f":
		return func(a, b, _ uint64) uint64 { return bits(float(a) / float(b)) }, binary
	case "abs.f":
		return func(a, _, _ uint64) uint64 { return a &^ sign }, unary
	case "copysign.f":
		return func(a, b, _ uint64) uint64 { return a&sign | b&^sign }, binary
	}
	convert := conversions[opcode]
	require(convert != nil, "unknown instruction")
	return func(a, _, _ uint64) uint64 { return convert(a) }, []int{widthOf(opcode[dot-3 : dot]), w}
}

func same(x uint64) uint64 { return x }

var conversions = map[string]func(uint64) uint64{
	"cvt.u16.u32": same, "cvt.u32.u16": same, "cvt.u32.u64": same, "cvt.u64.u32": same,
	"cvt.f32.f16":    func(x uint64) uint64 { return toSingle(fromHalf(x)) },
	"cvt.rn.f16.f32": func(x uint64) uint64 { return toHalf(fromSingle(x)) },
	"cvt.rni.u32.f32": func(x uint64) uint64 {
		if v := fromSingle(x); v > 0 {
			return uint64(min(math.RoundToEven(v), math.MaxUint32))
		}
		return 0
	},
}

func permute(a, b, selectors uint64) (result uint64) {
	for i := range 4 {
		selector := selectors >> (4 * i)
		picked := uint8((b<<32 | a) >> (selector & 7 * 8))
		if selector&8 != 0 {
			picked = uint8(int8(picked) >> 7)
		}
		result |= uint64(picked) << (8 * i)
	}
	return result
}

func fromSingle(x uint64) float64 { return float64(math.Float32frombits(uint32(x))) }

func toSingle(v float64) uint64 {
	if math.IsNaN(v) {
		return math.MaxInt32
	}
	return uint64(math.Float32bits(float32(v)))
}

func fromHalf(x uint64) float64 {
	sign := 1 - 2*float64(x>>15)
	exponent, fraction := int(x>>10&31), float64(x&1023)
	switch {
	case exponent == 0:
		return sign * math.Ldexp(fraction, -24)
	case exponent < 31:
		return sign * math.Ldexp(1024+fraction, exponent-25)
	case fraction == 0:
		return sign * math.Inf(1)
	}
	return math.NaN()
}

func toHalf(v float64) uint64 {
	if math.IsNaN(v) {
		return math.MaxInt16
	}
	abs := min(math.Abs(v), 1<<16) // which has the code of infinity
	exponent := max(math.Ilogb(abs), -14)
	return bit(math.Signbit(v))<<15 | (uint64(exponent+14)<<10 + uint64(math.RoundToEven(math.Ldexp(abs, 10-exponent))))
}
