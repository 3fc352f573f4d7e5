package reduce

import "unsafe"

// An isa is every routine of one instruction set.
type isa struct {
	name    string
	kernels [numTypes][numOps]*Kernel
	copy    copyFunc
}

// A copyFunc is a foldFunc with one source.
type copyFunc func(dst, out, src unsafe.Pointer, from, to int, stream bool)

// assembly is what the generator writes for one instruction set.
type assembly struct {
	name string
	pair [numTypes][Avg]func(dst, a, b unsafe.Pointer, bytes int)
	fold [numTypes][Avg]foldFunc
	mean [numTypes]meanFunc
	copy copyFunc
}

var best = newISA(usable()[0])

// InstructionSet names the kernels in use: avx512, avx2, neon or go.
func InstructionSet() string { return best.name }

// newISA returns the kernels of asm, or the Go twins if it is nil.
func newISA(asm *assembly) *isa {
	set := &isa{name: "go", copy: copyTwin}
	if asm != nil {
		set.name, set.copy = asm.name, asm.copy
	}
	for t := range Type(numTypes) {
		for op := range Avg {
			k := twin(t, op)
			if asm != nil {
				k.Pair, k.fold, k.mean = asm.pair[t][op], asm.fold[t][op], asm.mean[t]
			}
			set.kernels[t][op] = k
		}
		if t.IsFloat() {
			set.kernels[t][Avg] = set.kernels[t][Sum]
		}
	}
	return set
}

func (s *isa) copyTee(dst, out, src unsafe.Pointer, bytes int, stream bool) {
	if dst == src {
		dst = nil
	}
	if out == src {
		dst, out, stream = nil, dst, false
	}
	if out == nil {
		return
	}
	head := 0
	if stream {
		head, stream = streamFrom(out, bytes, 1)
		copyTwin(dst, out, src, 0, head, false)
	}
	if !stream && (dst == nil || bytes < 4*cacheLine) {
		copyTwin(dst, out, src, 0, bytes, false) // the runtime's copy is as good
		return
	}
	s.copy(dst, out, src, head, bytes, stream)
}
