package weft

import (
	"strconv"

	"github.com/weftccl/weft/internal/reduce"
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

func typeOf[T Elem]() reduce.Type {
	switch any((*T)(nil)).(type) {
	case *float32:
		return reduce.Float32
	case *float64:
		return reduce.Float64
	case *Float16:
		return reduce.Float16
	case *BFloat16:
		return reduce.BFloat16
	case *int8:
		return reduce.Int8
	case *int16:
		return reduce.Int16
	case *int32:
		return reduce.Int32
	case *int64, *int: // weft runs on 64-bit processors only
		return reduce.Int64
	case *uint8:
		return reduce.Uint8
	case *uint16:
		return reduce.Uint16
	case *uint32:
		return reduce.Uint32
	default:
		return reduce.Uint64
	}
}
