package weft

import (
	"strconv"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
)

// Elem is a type that collectives carry.
type Elem interface {
	int8 | int16 | int32 | int64 | int |
		uint8 | uint16 | uint32 | uint64 | uint |
		Float16 | BFloat16 | float32 | float64
}

// Float16 holds the bits of an IEEE 754 half-precision number.
type Float16 uint16

// ToFloat16 rounds f to the nearest Float16, ties to even.
func ToFloat16(f float32) Float16 { return Float16(reduce.ToFloat16(f)) }

// Float32 returns h's value, exactly.
func (h Float16) Float32() float32 { return reduce.FromFloat16(uint16(h)) }

// BFloat16 holds the upper 16 bits of a float32.
type BFloat16 uint16

// ToBFloat16 rounds f to the nearest BFloat16, ties to even.
func ToBFloat16(f float32) BFloat16 { return BFloat16(reduce.ToBFloat16(f)) }

// Float32 returns h's value, exactly.
func (h BFloat16) Float32() float32 { return reduce.FromBFloat16(uint16(h)) }

// Op is how a reduction combines the ranks' elements. Integers wrap around.
type Op uint8

// In Min and Max, a NaN wins. Avg is for floats only, and does not overflow
// where the mean fits.
const (
	Sum  = Op(reduce.Sum)
	Prod = Op(reduce.Prod)
	Min  = Op(reduce.Min)
	Max  = Op(reduce.Max)
	Avg  = Op(reduce.Avg)
)

func (op Op) String() string {
	if op > Avg {
		return "Op(" + strconv.Itoa(int(op)) + ")"
	}
	return reduce.Op(op).String()
}

// typeOf asks T's arithmetic, which the compiler folds to a constant, and not a
// type switch, which would cost a twentieth of a small call.
func typeOf[T Elem]() reduce.Type {
	one := T(1)
	float, signed := one/2 != 0, -one < 0
	switch size := unsafe.Sizeof(one); {
	case float && size == 4:
		return reduce.Float32
	case float:
		return reduce.Float64
	case size == 8:
		return either(signed, reduce.Int64, reduce.Uint64)
	case size == 4:
		return either(signed, reduce.Int32, reduce.Uint32)
	case size == 1:
		return either(signed, reduce.Int8, reduce.Uint8)
	case signed:
		return reduce.Int16
	}
	if _, ok := any((*T)(nil)).(*Float16); ok {
		return reduce.Float16
	}
	_, ok := any((*T)(nil)).(*BFloat16)
	return either(ok, reduce.BFloat16, reduce.Uint16)
}

func either(first bool, a, b reduce.Type) reduce.Type {
	if first {
		return a
	}
	return b
}
