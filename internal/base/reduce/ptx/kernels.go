package ptx

import (
	"fmt"
	"math"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A kernel is the arithmetic of one entry point. The driver compiles them all before the
// first call, so types and ops share one wherever they can.
type kernel struct {
	name    string
	size    int  // bytes in a lane: an element, or half of a complex one
	parts   int  // lanes in an element
	vectors int  // how many vectors a thread loads from a source at once
	bitwise bool // lanes may have any size

	identity      uint64
	widen, narrow conversion
	// combine folds an element into a total. The predicate first holds for the first source.
	combine func(w *writer, total, x []string, first string)

	mean bool // sources are weighted, and the total is divided
}

const (
	numTypes = reduce.Bool + 1
	numOps   = reduce.Xor + 1
)

var (
	kernels []*kernel

	// These hold indexes of kernels.
	foldEntries [numTypes][numOps]int
	meanEntries [numTypes]int
	copyEntries [4]int // for operands that are aligned to 1, 2, 4 and 8 bytes
	poisonEntry int
	listedEntry int
)

func init() {
	add := func(k *kernel) int {
		kernels = append(kernels, k)
		return len(kernels) - 1
	}
	listedEntry = add(&kernel{name: "listed", size: 1, parts: 1})
	fold := &foldEntries
	and := add(bitwiseKernel("and", math.MaxUint32))
	or := add(bitwiseKernel("or", 0))
	xor := add(bitwiseKernel("xor", 0))
	fold[reduce.Bool] = [numOps]int{reduce.Sum: or, reduce.Prod: and, reduce.Min: and, reduce.Max: or, reduce.And: and, reduce.Or: or, reduce.Xor: xor}

	ordered := map[int]int{}
	for t := reduce.Int8; t <= reduce.Int64; t += 2 { // each signed type, and the unsigned one after it
		size := t.Size()
		ordered[size] = add(orderKernel(size))
		fold[t] = [numOps]int{
			reduce.Sum:  add(newKernel(fmt.Sprint("sum_", t), size, "add.u", 0).unrolled()),
			reduce.Prod: add(newKernel(fmt.Sprint("prod_", t), size, "mul.lo.u", 1)),
			reduce.Min:  ordered[size], reduce.Max: ordered[size],
			reduce.And: and, reduce.Or: or, reduce.Xor: xor,
		}
		fold[t+1] = fold[t]
	}
	for t := reduce.Float16; t <= reduce.Float8E5M2; t++ {
		sum := floatKernel("sum", t, "add.rn.f", math.Copysign(0, -1)).unrolled()
		mean := *sum
		mean.name, mean.mean = fmt.Sprint("mean_", t), true
		fold[t][reduce.Sum] = add(sum)
		fold[t][reduce.Avg] = fold[t][reduce.Sum]
		fold[t][reduce.Prod] = add(floatKernel("prod", t, "mul.rn.f", 1))
		fold[t][reduce.Min], fold[t][reduce.Max] = ordered[t.Size()], ordered[t.Size()]
		meanEntries[t] = add(&mean)
	}
	for t := reduce.Complex64; t <= reduce.Complex128; t++ {
		sum := fold[partOf(t)][reduce.Sum]
		fold[t] = [numOps]int{reduce.Sum: sum, reduce.Avg: sum, reduce.Prod: add(complexProduct(t))}
	}

	// An integer fold of one source copies it, and an And of none sets every bit.
	copyEntries = [...]int{xor, fold[reduce.Int16][reduce.Sum], fold[reduce.Int32][reduce.Sum], fold[reduce.Int64][reduce.Sum]}
	poisonEntry = add(&kernel{name: "poison", size: 1, parts: 1, vectors: 1, bitwise: true, identity: math.MaxUint32, narrow: unchanged})
}

func (k *kernel) isPoison() bool { return k.name == kernels[poisonEntry].name }

// newKernel folds with one instruction.
func newKernel(name string, size int, instruction string, identity uint64) *kernel {
	return &kernel{
		name: name, size: size, parts: 1, vectors: 1,
		identity: identity, widen: unchanged, narrow: unchanged,
		combine: func(w *writer, total, x []string, _ string) {
			w.update(registerWidth(size), instruction, total[0], x[0])
		},
	}
}

// unrolled lets a thread work on up to 16 lanes at once. That takes fewer threads to
// keep memory busy, and longer to compile, so it is for the common kernels.
func (k *kernel) unrolled() *kernel {
	k.vectors = min(16*k.size/vectorBytes, busyVectors)
	return k
}

func bitwiseKernel(op string, identity uint64) *kernel {
	k := newKernel(op, 1, op+".b", identity)
	k.bitwise = true
	k.vectors = busyVectors
	return k
}

// floatKernel needs an instruction that names its rounding, which forbids a fused multiply-add.
func floatKernel(op string, t reduce.Type, instruction string, identity float64) *kernel {
	f := formats[partOf(t)]
	k := newKernel(fmt.Sprint(op, "_", t), partOf(t).Size(), instruction, f.computed(identity))
	k.widen, k.narrow = f.widen, f.narrow
	return k
}

func complexProduct(t reduce.Type) *kernel {
	k := floatKernel("prod", t, "", 0)
	k.parts = 2
	width := registerWidth(k.size)
	k.combine = func(w *writer, a, b []string, first string) {
		times := func(i, j int) string { return w.op(width, "mul.rn.f", a[i], b[j]) }
		product := []string{w.op(width, "sub.rn.f", times(0, 0), times(1, 1)), w.op(width, "add.rn.f", times(0, 1), times(1, 0))}
		// There is no identity: times 1+0i, an infinite part would make the other a NaN.
		for i := range product {
			w.set(a[i], fmt.Sprint("selp.b", width), b[i], product[i], first)
		}
	}
	return k
}

// registerWidth returns the bits of the register that holds a lane of so many bytes.
func registerWidth(size int) int { return max(32, 8*size) }
