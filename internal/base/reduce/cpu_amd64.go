package reduce

import "golang.org/x/sys/cpu"

// usable lists the instruction sets of this processor, best first.
// GODEBUG=cpu.avx512f=off or cpu.avx2=off removes one.
func usable() []*isa {
	x := &cpu.X86
	switch {
	case !x.HasAVX2 || !x.HasF16C:
		return []*isa{portable()}
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ:
		wide := avx512()
		wide.copyFrom = ShortCopy
		return []*isa{wide, avx2(), portable()}
	}
	return []*isa{avx2(), portable()}
}
