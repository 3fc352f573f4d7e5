package bench

import (
	"context"
	"unsafe"

	"github.com/weftccl/weft"
)

// elemType leads from a type's name into code that is compiled for it.
type elemType struct {
	name      string
	size      int
	precision int // significant bits of a float; 0 for an integer
	run       func(context.Context, *weft.Comm, *Options, series, func(Row) error) error
}

var elemTypes = []*elemType{
	integer[int8]("int8"), integer[uint8]("uint8"), integer[int16]("int16"), integer[uint16]("uint16"),
	integer[int32]("int32"), integer[uint32]("uint32"), integer[int64]("int64"), integer[uint64]("uint64"),
	newType("float16", 11, half(weft.ToFloat16, weft.Float16.Float32)),
	newType("bfloat16", 8, half(weft.ToBFloat16, weft.BFloat16.Float32)),
	newType("float32", 24, native[float32]()),
	newType("float64", 53, native[float64]()),
}

func newType[T weft.Elem](name string, precision int, c codec[T]) *elemType {
	return &elemType{name, int(unsafe.Sizeof(T(0))), precision, c.run}
}

// integer types wrap, as their sums do.
func integer[T weft.Elem](name string) *elemType {
	c := native[T]()
	c.from = func(v float64) T { return T(int64(v)) }
	return newType(name, 0, c)
}

func native[T weft.Elem]() codec[T] {
	return codec[T]{func(v float64) T { return T(v) }, func(v T) float64 { return float64(v) }}
}

func half[T weft.Elem](from func(float32) T, to func(T) float32) codec[T] {
	return codec[T]{func(v float64) T { return from(float32(v)) }, func(v T) float64 { return float64(to(v)) }}
}
