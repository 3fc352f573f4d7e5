package weft

import (
	"math"
	"reflect"
	"strconv"

	"github.com/weftccl/weft/internal/base/reduce"
)

// Elem is a real number that collectives carry. A named type counts as its
// underlying one, so a type declared as `type half weft.Float16` is a uint16:
// use an alias for that.
type Elem interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~int |
		~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uint |
		~float32 | ~float64
}

// Value is any type that collectives carry.
type Value interface {
	Elem | ~complex64 | ~complex128 | ~bool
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

// Float8E4M3 holds the bits of an 8-bit float that reaches 448 and has no
// infinity: PyTorch's float8_e4m3fn.
type Float8E4M3 uint8

// ToFloat8E4M3 rounds f to the nearest Float8E4M3, ties to even. What is too
// large becomes NaN.
func ToFloat8E4M3(f float32) Float8E4M3 { return Float8E4M3(reduce.ToFloat8E4M3(f)) }

// Float32 returns h's value, exactly.
func (h Float8E4M3) Float32() float32 { return reduce.FromFloat8E4M3(uint8(h)) }

// Float8E5M2 holds the upper 8 bits of a Float16.
type Float8E5M2 uint8

// ToFloat8E5M2 rounds f to the nearest Float8E5M2, ties to even.
func ToFloat8E5M2(f float32) Float8E5M2 { return Float8E5M2(reduce.ToFloat8E5M2(f)) }

// Float32 returns h's value, exactly.
func (h Float8E5M2) Float32() float32 { return reduce.FromFloat8E5M2(uint8(h)) }

// Op is how a reduction combines the ranks' elements. Integers wrap around.
type Op uint8

// In Min and Max, a NaN wins; complex numbers have neither. Avg is for floats and
// complex numbers, and does not overflow where the mean fits. And, Or and Xor are
// for integers and bool. On bool, Sum and Max are Or, and Prod and Min are And.
const (
	Sum  = Op(reduce.Sum)
	Prod = Op(reduce.Prod)
	Min  = Op(reduce.Min)
	Max  = Op(reduce.Max)
	Avg  = Op(reduce.Avg)
	And  = Op(reduce.And)
	Or   = Op(reduce.Or)
	Xor  = Op(reduce.Xor)
)

func (op Op) String() string {
	if op > Xor {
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

	TypeFloat8E4M3 = Type(reduce.Float8E4M3)
	TypeFloat8E5M2 = Type(reduce.Float8E5M2)
	TypeComplex64  = Type(reduce.Complex64)
	TypeComplex128 = Type(reduce.Complex128)
	TypeBool       = Type(reduce.Bool)

	// TypeOpaque+n, for n up to 126, is a byte of a type that weft lacks. It can be
	// moved but not reduced, and ranks must agree on n.
	TypeOpaque = Type(reduce.FirstOpaque)

	// typeForeignFloat is another package's 8- or 16-bit float, of unknown format.
	typeForeignFloat Type = math.MaxUint8
)

// Size returns the bytes in one element, or 0 if t is no type.
func (t Type) Size() int { return reduce.Type(t).Size() }

func (t Type) String() string { return reduce.Type(t).String() }

// TypeOf returns the Type of T. Calls refuse the result for another package's
// small float, known by its Float32 method, which would be summed as an integer.
func TypeOf[T Value]() Type {
	t := typeByKind[reflect.TypeFor[T]().Kind()]
	if t != TypeUint8 && t != TypeUint16 {
		return t
	}
	return smallType((*T)(nil), t)
}

func smallType(pointer any, integer Type) Type {
	switch pointer.(type) {
	case *Float16:
		return TypeFloat16
	case *BFloat16:
		return TypeBFloat16
	case *Float8E4M3:
		return TypeFloat8E4M3
	case *Float8E5M2:
		return TypeFloat8E5M2
	case interface{ Float32() float32 }:
		return typeForeignFloat
	}
	return integer
}

var typeByKind = [...]Type{
	reflect.Int8: TypeInt8, reflect.Int16: TypeInt16, reflect.Int32: TypeInt32, reflect.Int64: TypeInt64,
	reflect.Uint8: TypeUint8, reflect.Uint16: TypeUint16, reflect.Uint32: TypeUint32, reflect.Uint64: TypeUint64,
	reflect.Int:     [...]Type{TypeInt32, TypeInt64}[strconv.IntSize/64],
	reflect.Uint:    [...]Type{TypeUint32, TypeUint64}[strconv.IntSize/64],
	reflect.Float32: TypeFloat32, reflect.Float64: TypeFloat64,
	reflect.Complex64: TypeComplex64, reflect.Complex128: TypeComplex128, reflect.Bool: TypeBool,
}
