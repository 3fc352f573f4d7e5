package bench

import (
	"bytes"
	"math"
	"unsafe"

	"github.com/weftccl/weft"
)

// period is the length after which inputs repeat. It is prime, so that a chunk
// in the wrong place does not match, and short, so that a buffer is filled and
// checked at the speed of memory.
const period = 1021

// codec converts between an element type and numbers.
type codec[T weft.Elem] struct {
	from func(float64) T
	to   func(T) float64
}

// numbers makes inputs whose reduction is exact in any order, and the results
// that they must give.
type numbers struct {
	ranks     int
	op        string
	precision int // significant bits of a float; 0 for an integer
	// round changes every input, so that an earlier result is a wrong one.
	round int
}

func (n numbers) input(rank, block, i int) int {
	switch {
	case n.op == "prod":
		// Two factors, held by ranks that vary, and 1 everywhere else.
		value, h := 1, n.hash(0, block, i)
		if rank == h%n.ranks {
			value *= 2 + h>>8%5
		}
		if rank == h>>16%n.ranks {
			value *= 1 + h>>12%7
		}
		return value
	case (n.op == "sum" || n.op == "avg") && n.precision > 0:
		// Every partial sum is a whole number that the type holds.
		exact := 1 << min(n.precision, 24)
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
		case "prod":
			result *= next
		case "min":
			result = min(result, next)
		case "max":
			result = max(result, next)
		default:
			result += next
		}
	}
	if n.op == "avg" {
		return float64(result) / float64(n.ranks)
	}
	return float64(result)
}

// tolerance is the relative error allowed. Only a mean can be rounded on the
// way, by half a unit in the last place at each hop.
func (n numbers) tolerance() float64 {
	if n.op != "avg" {
		return 0
	}
	return math.Ldexp(float64(min(n.ranks, 32)), -n.precision)
}

// pattern returns one period of what a span holds, or less for a short span.
func (c codec[T]) pattern(n numbers, s span[T]) []T {
	p := make([]T, min(len(s.data), period))
	for i := range p {
		p[i] = c.from(n.value(s.origin, s.block, i))
	}
	return p
}

func fill[T any](data, pattern []T) {
	for len(data) > 0 {
		data = data[copy(data, pattern):]
	}
}

// wrong counts the elements of a span that differ from what it must hold.
func (c codec[T]) wrong(n numbers, s span[T]) (count int64) {
	want, tolerance := c.pattern(n, s), n.tolerance()
	for data := s.data; len(data) > 0; {
		got := data[:min(len(data), period)]
		data = data[len(got):]
		if bytes.Equal(asBytes(got), asBytes(want[:len(got)])) {
			continue
		}
		for i := range got {
			// Written so that a NaN is wrong.
			if right := math.Abs(c.to(got[i])-c.to(want[i])) <= tolerance*c.to(want[i]); !right && got[i] != want[i] {
				count++
			}
		}
	}
	return count
}

func asBytes[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}
