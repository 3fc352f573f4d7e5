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

// Type is an element type, for a [Call].
type Type uint8

// The element types.
const (
	TypeInt8     = Type(reduce.Int8)
	TypeUint8    = Type(reduce.Uint8)
	TypeInt16    = Type(reduce.Int16)
	TypeUint16   = Type(reduce.Uint16)
	TypeInt32    = Type(reduce.Int32)
	TypeUint32   = Type(reduce.Uint32)
	TypeInt64    = Type(reduce.Int64)
	TypeUint64   = Type(reduce.Uint64)
	TypeFloat16  = Type(reduce.Float16)
	TypeBFloat16 = Type(reduce.BFloat16)
	TypeFloat32  = Type(reduce.Float32)
	TypeFloat64  = Type(reduce.Float64)
)

// Size returns the bytes in one element, or 0 if t is no type.
func (t Type) Size() int { return reduce.Type(t).Size() }

func (t Type) String() string { return reduce.Type(t).String() }

// TypeOf returns the Type of T.
func TypeOf[T Elem]() Type {
	// The compiler folds this arithmetic to a constant. A type switch would cost a
	// twentieth of a small call.
	one := T(1)
	float, signed := one/2 != 0, -one < 0
	switch size := unsafe.Sizeof(one); {
	case float && size == 4:
		return TypeFloat32
	case float:
		return TypeFloat64
	case size == 8:
		return either(signed, TypeInt64, TypeUint64)
	case size == 4:
		return either(signed, TypeInt32, TypeUint32)
	case size == 1:
		return either(signed, TypeInt8, TypeUint8)
	case signed:
		return TypeInt16
	}
	if _, ok := any((*T)(nil)).(*Float16); ok {
		return TypeFloat16
	}
	_, ok := any((*T)(nil)).(*BFloat16)
	return either(ok, TypeBFloat16, TypeUint16)
}

func either(first bool, a, b Type) Type {
	if first {
		return a
	}
	return b
}
