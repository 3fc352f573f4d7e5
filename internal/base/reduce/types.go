package reduce

import "strconv"

// Type is an element type. The values appear on the wire and in the C ABI.
type Type uint8

// The element types.
const (
	Int8 Type = iota
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	Float8E4M3
	Float8E5M2
	Complex64
	Complex128
	Bool

	numTypes = iota
)

// The opaque types are bytes that can be moved but not reduced. Each matches only itself.
const (
	FirstOpaque Type = 128
	LastOpaque  Type = 254
)

// IsOpaque reports whether t is one of them.
func (t Type) IsOpaque() bool { return FirstOpaque <= t && t <= LastOpaque }

var (
	typeSizes = [numTypes]uint8{1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1, 8, 16, 1}
	typeNames = [numTypes]string{
		"int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
		"float16", "bfloat16", "float32", "float64", "float8e4m3", "float8e5m2", "complex64", "complex128", "bool",
	}
)

// Size returns the bytes in one element, or 0 for an unknown type.
func (t Type) Size() int {
	switch {
	case t < numTypes:
		return int(typeSizes[t])
	case t.IsOpaque():
		return 1
	}
	return 0
}

// IsFloat reports whether t is made of floating-point numbers, as complex types are.
func (t Type) IsFloat() bool { return Float16 <= t && t <= Complex128 }

func (t Type) String() string {
	if t.IsOpaque() {
		return "opaque(" + strconv.Itoa(int(t-FirstOpaque)) + ")"
	}
	if t >= numTypes {
		return "type(" + strconv.Itoa(int(t)) + ")"
	}
	return typeNames[t]
}

// Op is a reduction. The values appear on the wire and in the C ABI.
type Op uint8

// The reductions.
const (
	Sum Op = iota
	Prod
	Min
	Max
	Avg
	And
	Or
	Xor

	numOps = iota
)

var opNames = [numOps]string{"sum", "prod", "min", "max", "avg", "and", "or", "xor"}

func (op Op) String() string {
	if op >= numOps {
		return "op(" + strconv.Itoa(int(op)) + ")"
	}
	return opNames[op]
}
