package bench

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/weftccl/weft"
)

// period is the length after which inputs repeat. It is prime, so that a chunk
// in the wrong place does not match, and short, so that a buffer is filled and
// checked at the speed of memory.
const period = 1021

// precision gives the significant bits of the floating-point types.
var precision = map[weft.Type]int{weft.TypeFloat16: 11, weft.TypeBFloat16: 8, weft.TypeFloat32: 24, weft.TypeFloat64: 53}

// numbers makes inputs whose reduction is exact in any order, and the results
// that they must give.
type numbers struct {
	ranks int
	typ   weft.Type
	op    weft.Op
	// round changes every input, so that an earlier result is a wrong one.
	round int
}

func (n numbers) input(rank, block, i int) int {
	switch {
	case n.op == weft.Prod:
		// Two factors, held by ranks that vary, and 1 everywhere else.
		value := 1
		h := n.hash(0, block, i)
		if rank == h%n.ranks {
			value *= 2 + h>>8%5
		}
		if rank == h>>16%n.ranks {
			value *= 1 + h>>12%7
		}
		return value
	case (n.op == weft.Sum || n.op == weft.Avg) && precision[n.typ] > 0:
		// Every partial sum is a whole number that the type holds.
		exact := 1 << min(precision[n.typ], 24)
		if n.ranks <= exact/2 {
			return 1 + n.hash(rank, block, i)%min(exact/n.ranks, 100)
		}
		if (rank+i)%(n.ranks/exact+1) != 0 {
			return 0
		}
		return n.hash(rank, block, i) % 2
	}
	return 1 + n.hash(rank, block, i)%100
}

func (n numbers) hash(rank, block, i int) int {
	h := uint64(rank)<<44 ^ uint64(block)<<24 ^ uint64(n.round)<<10 ^ uint64(i)
	for range 2 {
		h = (h ^ h>>29) * 0x9e3779b97f4a7c15
	}
	return int(h >> 34)
}

func (n numbers) value(origin, block, i int) float64 {
	if origin != allRanks {
		return float64(n.input(origin, block, i))
	}
	result := n.input(0, block, i)
	for rank := 1; rank < n.ranks; rank++ {
		switch next := n.input(rank, block, i); n.op {
		case weft.Prod:
			result *= next
		case weft.Min:
			result = min(result, next)
		case weft.Max:
			result = max(result, next)
		default:
			result += next
		}
	}
	if n.op == weft.Avg {
		return float64(result) / float64(n.ranks)
	}
	return float64(result)
}

// bits encodes a value. Integers wrap, as their sums do.
func (n numbers) bits(v float64) uint64 {
	switch n.typ {
	case weft.TypeFloat16:
		return uint64(weft.ToFloat16(float32(v)))
	case weft.TypeBFloat16:
		return uint64(weft.ToBFloat16(float32(v)))
	case weft.TypeFloat32:
		return uint64(math.Float32bits(float32(v)))
	case weft.TypeFloat64:
		return math.Float64bits(v)
	}
	return uint64(v)
}

// pattern returns one period of what a span holds, or less for a short span.
func (n numbers) pattern(s span) (p []byte) {
	size := n.typ.Size()
	for i := range min(len(s.data)/size, period) {
		p = binary.LittleEndian.AppendUint64(p, n.bits(n.value(s.origin, s.block, i)))[:(i+1)*size]
	}
	return p
}

func fill(data, pattern []byte) {
	for len(data) > 0 {
		data = data[copy(data, pattern):]
	}
}

// wrong counts the elements of a span that differ from what it must hold. Only a
// mean may be off, by a unit in the last place for each hop that rounded it. Floats
// of one sign are in the order of their bits, so those units are differences of bits.
func (n numbers) wrong(s span) (count int64) {
	var tolerance uint64
	if n.op == weft.Avg {
		tolerance = uint64(min(n.ranks, 32))
	}
	size := n.typ.Size()
	element := func(data []byte) uint64 {
		var wide [8]byte
		copy(wide[:size], data)
		return binary.LittleEndian.Uint64(wide[:])
	}
	want := n.pattern(s)
	for got := range slices.Chunk(s.data, period*size) {
		if bytes.HasPrefix(want, got) {
			continue
		}
		for at := 0; at < len(got); at += size {
			if a, b := element(got[at:]), element(want[at:]); max(a, b)-min(a, b) > tolerance {
				count++
			}
		}
	}
	return count
}
