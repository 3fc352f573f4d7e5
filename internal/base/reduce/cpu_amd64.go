package reduce

import "golang.org/x/sys/cpu"

// usable lists the instruction sets of this processor, best first. The last is
// nil, for the Go twins. GODEBUG=cpu.avx512f=off or cpu.avx2=off removes one.
func usable() []*assembly {
	x := &cpu.X86
	switch {
	case !x.HasAVX2 || !x.HasF16C:
		return []*assembly{nil}
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ:
		return []*assembly{avx512(), avx2(), nil}
	}
	return []*assembly{avx2(), nil}
}
