package main

import (
	"fmt"
	"math"
	"strings"
)

// An elem is an element type.
type elem struct {
	name            string
	size            int
	float, unsigned bool
	largest         uint64 // finite value, in each lane
}

var elems = []elem{
	{name: "Int8", size: 1},
	{name: "Uint8", size: 1, unsigned: true},
	{name: "Int16", size: 2},
	{name: "Uint16", size: 2, unsigned: true},
	{name: "Int32", size: 4},
	{name: "Uint32", size: 4, unsigned: true},
	{name: "Int64", size: 8},
	{name: "Uint64", size: 8, unsigned: true},
	{name: "Float16", size: 2, float: true, largest: twice * 0x477fe000},
	{name: "BFloat16", size: 2, float: true, largest: twice * 0x7f7f0000},
	{name: "Float32", size: 4, float: true, largest: twice * 0x7f7fffff},
	{name: "Float64", size: 8, float: true, largest: math.Float64bits(math.MaxFloat64)},
}

// Constants are 64-bit patterns that repeat across a vector.
const (
	twice     = 1<<32 + 1 // makes one of two 32-bit lanes
	upperHalf = twice * 0xffff0000
	underHalf = twice * 0x7fff // just short of half a bfloat16 step
)

func (e elem) half() bool   { return e.float && e.size == 2 }
func (e elem) double() bool { return e.float && e.size == 8 }

// sign has the top bit of each float lane, or of each 64-bit integer.
func (e elem) sign() uint64 {
	if e.size == 8 {
		return 1 << 63
	}
	return twice << 31
}

// nan is what a NaN becomes before it is narrowed and stored.
func (e elem) nan() uint64 {
	if e.name == "BFloat16" {
		return ^e.sign() & upperHalf // or rounding would carry into the sign
	}
	return ^e.sign()
}

// parts lists the registers that hold a vector loaded into v, once it is
// widened: half types take two.
func (e elem) parts(v int) []int {
	if e.half() {
		return []int{v, v + unroll}
	}
	return []int{v}
}

// Vector registers. Accumulators come first, from 0.
const (
	unroll = 4

	vOperand = 8 // and vOperand+unroll
	vTemp    = 9
	vTemp2   = 10
	vWeight  = 13
	vDivisor = 14
)

// A reg is the role of a general register.
type reg int

const (
	rDst reg = iota
	rOut
	rA
	rB
	rAt   // the offset in every buffer
	rTo   // where it stops
	rList // of sources
	rListEnd
	rNext // in the list
	rSrc
	rTemp
	rStream
	rWeight

	// Mean has no a and b.
	rWeights = rA
	rStride  = rB
)

// A place is where one vector, or the start of one, lies in memory.
type place struct {
	base          reg // plus rAt
	offset, bytes int
}

// keeping says which caches a prefetch fills.
type keeping int

const (
	allCaches keeping = iota
	nearestCache
)

// A listing describes an instruction set and collects its text.
type listing struct {
	name, arch string
	vector     int    // bytes
	rest       string // the instruction set that does what is less than a block, if another
	move       string // the mnemonic for moving 64 bits
	regs       []string
	text       strings.Builder
}

func (s *listing) spec() *listing { return s }

func (s *listing) emit(format string, args ...any) { fmt.Fprintf(&s.text, "\t"+format+"\n", args...) }

func (s *listing) label(name string) { fmt.Fprintf(&s.text, "%s:\n", name) }

// A machine writes the instructions of one instruction set.
type machine interface {
	spec() *listing
	data() string // follows the routines

	enter(e elem)
	leave()
	loadFlag(arg string, r reg)
	add(n int, r reg)
	addReg(from, to reg, shift int)
	jumpIfZero(r reg, label string)
	jumpIf(cond string, a, b reg, label string) // EQ or NE
	jumpIfShort(bytes int, label string)        // fewer than that lie before rTo

	prefetch(base reg, k keeping) // a block some way ahead, if that lies before rTo
	load(p place, v int)
	store(v int, p place)
	stream(base reg) // stores a block of accumulators past the cache
	fence()

	widen(e elem, p place, v int)              // loads a half type
	apply(e elem, op string, operand, acc int) // also Div
	canonicalNaN(e elem, v int)
	narrow(e elem, v int, exact bool)
	broadcast(e elem, float64At string, v int)
	jumpIfHuge(e elem, vs []int, label string) // or NaN, in any
}
