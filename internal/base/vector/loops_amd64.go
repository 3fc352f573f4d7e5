package vector

import "golang.org/x/sys/cpu"

// usable lists the widths of this processor, best first.
// GODEBUG=cpu.avx512f=off or cpu.avx2=off removes one.
func usable() []width {
	const vaes, vpclmulqdq = 1 << 9, 1 << 10 // package cpu reports them only beside AVX-512
	x := &cpu.X86
	switch {
	case !x.HasAVX2 || !x.HasAES || !x.HasSSE42 || extendedFeatures()&(vaes|vpclmulqdq) != vaes|vpclmulqdq:
		return []width{0}
	case x.HasAVX512F && x.HasAVX512BW && x.HasAVX512VL:
		return []width{64, 32, 0}
	}
	return []width{32, 0}
}

// Each of these takes whole groups of src or data. The other slices are at least as long.

func (w width) crypt(k *gcmKey, s *gcmState, dst, src []byte) {
	if w == 64 {
		crypt512(k, s, dst, src)
	} else {
		crypt256(k, s, dst, src)
	}
}

func (w width) hash(k *gcmKey, s *gcmState, data []byte) {
	if w == 64 {
		hash512(k, s, data)
	} else {
		hash256(k, s, data)
	}
}

// cryptAndHash reads each group of hashed before it writes the same group of dst.
func (w width) cryptAndHash(k *gcmKey, s *gcmState, dst, src, hashed []byte) {
	if w == 64 {
		cryptAndHash512(k, s, dst, src, hashed)
	} else {
		cryptAndHash256(k, s, dst, src, hashed)
	}
}

// foldCRC takes a multiple of crcStride, but not 0. It inverts neither end.
func (w width) foldCRC(crc uint32, factors *[2]uint64, data []byte) uint32 {
	if w == 64 {
		return foldCRC512(crc, factors, data)
	}
	return foldCRC256(crc, factors, data)
}

// extendedFeatures returns ECX of CPUID's leaf 7.
func extendedFeatures() uint32

//go:noescape
func expandKey(k *gcmKey, key *[16]byte)

//go:noescape
func crypt256(k *gcmKey, s *gcmState, dst, src []byte)

//go:noescape
func crypt512(k *gcmKey, s *gcmState, dst, src []byte)

//go:noescape
func hash256(k *gcmKey, s *gcmState, data []byte)

//go:noescape
func hash512(k *gcmKey, s *gcmState, data []byte)

//go:noescape
func cryptAndHash256(k *gcmKey, s *gcmState, dst, src, hashed []byte)

//go:noescape
func cryptAndHash512(k *gcmKey, s *gcmState, dst, src, hashed []byte)

//go:noescape
func foldCRC256(crc uint32, factors *[2]uint64, data []byte) uint32

//go:noescape
func foldCRC512(crc uint32, factors *[2]uint64, data []byte) uint32
