package reduce

import (
	"math"
	"unsafe"
)

// An isa is every routine of one instruction set.
type isa struct {
	name    string
	kernels [numTypes][numOps]*Kernel
	copy    copyFunc
	once    copyFunc // see CopyOnce

	// copyFrom is the length from which those beat the runtime's copy into the cache. On a
	// Xeon that is a string instruction, which is slow to read from another core.
	copyFrom int
}

// A copyFunc is a foldFunc with one source.
type copyFunc func(dst, out, src unsafe.Pointer, from, to int, stream bool)

var best = usable()[0]

// InstructionSet names the kernels in use: avx512, avx2, neon or go.
func InstructionSet() string { return best.name }

// portable returns the kernels in plain Go. Each instruction set starts from
// them, and replaces the routines that it has in assembly.
func portable() *isa {
	set := &isa{name: "go", copy: copyPortable, once: copyPortable, copyFrom: math.MaxInt}
	for t, newKernel := range portableKernels {
		for op := range Avg {
			set.kernels[t][op] = newKernel(op)
		}
		if Type(t).IsFloat() {
			set.kernels[t][Avg] = set.kernels[t][Sum]
		}
	}
	k := &set.kernels
	// The rest mostly share kernels, and so their assembly too.
	for op := And; op <= Xor; op++ {
		bytewise := bitwiseKernel(op)
		for t := range Float16 {
			k[t][op] = bytewise
		}
	}
	all, some := k[Uint8][And], k[Uint8][Or]
	k[Bool] = [numOps]*Kernel{Sum: some, Prod: all, Min: all, Max: some, And: all, Or: some, Xor: k[Uint8][Xor]}
	k[Complex64] = [numOps]*Kernel{Sum: k[Float32][Sum], Avg: k[Float32][Avg], Prod: complexProduct(storedNaN32)}
	k[Complex128] = [numOps]*Kernel{Sum: k[Float64][Sum], Avg: k[Float64][Avg], Prod: complexProduct(storedNaN64)}
	return set
}

func (s *isa) use(t Type, op Op, pair func(dst, a, b unsafe.Pointer, bytes int), fold foldFunc, mean meanFunc) {
	k := s.kernels[t][op]
	k.pair = pair
	k.fold = fold
	k.mean = mean
}

func (s *isa) copyTee(routine copyFunc, dst, out, src unsafe.Pointer, bytes int, stream bool) {
	if dst == src {
		dst = nil
	}
	if out == src {
		out = dst
		dst = nil
		stream = false
	}
	if out == nil {
		return
	}
	head := 0
	if stream {
		head, stream = streamFrom(out, bytes, 1)
		copyPortable(dst, out, src, 0, head, false)
	}
	if !stream && (dst == nil && bytes < s.copyFrom || bytes < 4*cacheLine) {
		copyPortable(dst, out, src, 0, bytes, false) // the runtime's copy is as good
		return
	}
	routine(dst, out, src, head, bytes, stream)
}
