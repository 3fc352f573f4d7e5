// Package reduce holds the arithmetic of the collectives: element-wise kernels
// in AVX2, AVX-512 and NEON assembly, picked at run time, each with a portable
// Go version that gives the same bits.
//
// Every function here follows the same rules.
//
//   - A destination may be exactly the same memory as a source or as the other
//     destination. Partial overlap is not allowed.
//   - Nothing need be aligned. The length is a whole number of elements, or 0.
//   - Assembly cannot be preempted, so callers keep the length to about 1 MiB.
//   - Integers wrap. Floats under 32 bits are computed in float32 and rounded once.
//   - NaN wins in Min and Max, and -0 is less than +0.
//   - Processors disagree on which NaN an operation yields, so a computed NaN
//     is always stored as the one with every bit but the sign set. That makes
//     results the same on all hosts, and a op b the same bits as b op a.
//   - The thread's floating-point mode changes no result, and is left as it was.
package reduce

import (
	"unsafe"

	"github.com/weftccl/weft/internal/base/fpmode"
)

//go:generate go run ./gen

// Kernel is one reduction of one element type.
type Kernel struct {
	pair  func(dst, a, b unsafe.Pointer, bytes int)
	fold  foldFunc
	mean  meanFunc // nil without assembly
	exact exactMeanFunc
	scale scaleFunc
	size  int
	float bool
	early *fpmode.Early // or nil
}

// A foldFunc reduces bytes [from, to) of a, b and more, in that order, into out
// and, unless it is nil, dst. A streamed destination must start a cache line at from.
type foldFunc func(dst, out, a, b unsafe.Pointer, more []unsafe.Pointer, from, to int, stream streaming)

// streaming says which destinations bypass the cache. The assembly knows the values.
type streaming uint8

const (
	streamNone streaming = iota
	streamOut
	streamBoth
)

func streamIf(stream bool) streaming {
	if stream {
		return streamOut
	}
	return streamNone
}

// A meanFunc averages whole vectors from the offset from, into out and, unless
// it is nil, dst. It returns the offset of the first that it did not store: one
// that crosses to, or is near a result that is not finite. The weights lie
// stride bytes apart. A streamed out must start a cache line at from.
type meanFunc func(dst, out unsafe.Pointer, srcs []unsafe.Pointer, weights *float64, stride int, divisor float64, from, to int, stream bool) int

// A exactMeanFunc averages all of [from, to), overflow included.
type exactMeanFunc func(dst, out unsafe.Pointer, srcs []unsafe.Pointer, weights []float64, divisor float64, from, to int)

const (
	cacheLine = 64
	// meanBlock is the most that a meanFunc gives up on at once.
	meanBlock = 128
)

// For returns the kernel for a type and a reduction, or nil if either is
// unknown or the type has no such op. For Avg, Pair, Tee and Fold add.
func For(t Type, op Op) *Kernel {
	if t >= numTypes || op >= numOps {
		return nil
	}
	return best.kernels[t][op]
}

// Using returns a copy of k that takes over the floating-point mode wherever early has
// begun it, and reports whether every call of k needs that mode.
func (k *Kernel) Using(early *fpmode.Early) (_ Kernel, float bool) {
	copied := *k
	copied.early = early
	return copied, k.float
}

// Pair stores a op b in dst.
func (k *Kernel) Pair(dst, a, b unsafe.Pointer, bytes int) {
	if !k.float {
		k.pair(dst, a, b, bytes)
		return
	}
	mode := k.early.Default()
	k.pair(dst, a, b, bytes)
	mode.Restore()
}

// Tee stores a op b in both dst and out, in one pass. With stream, out bypasses
// the cache, provided that it is aligned to its elements.
func (k *Kernel) Tee(dst, out, a, b unsafe.Pointer, bytes int, stream bool) {
	k.run(dst, out, a, b, nil, bytes, streamIf(stream))
}

// Spread is Tee for two destinations that both bypass the cache, provided that
// they are aligned alike.
func (k *Kernel) Spread(dst, out, a, b unsafe.Pointer, bytes int) {
	stream := streamOut
	if (uintptr(dst)-uintptr(out))%cacheLine == 0 {
		stream = streamBoth
	}
	k.run(dst, out, a, b, nil, bytes, stream)
}

// Fold reduces srcs from left to right into dst and out, as Tee does. If out is
// nil, stream applies to dst. A single source is copied unchanged.
func (k *Kernel) Fold(dst, out unsafe.Pointer, srcs []unsafe.Pointer, bytes int, stream bool) {
	if len(srcs) == 1 {
		CopyTee(dst, out, srcs[0], bytes, stream)
		return
	}
	k.run(dst, out, srcs[0], srcs[1], srcs[2:], bytes, streamIf(stream))
}

func (k *Kernel) run(dst, out, a, b unsafe.Pointer, more []unsafe.Pointer, bytes int, stream streaming) {
	if k.float {
		defer k.early.Default().Restore()
	}
	dst, out = destinations(dst, out)
	head := 0
	if stream != streamNone {
		var aligned bool
		head, aligned = streamFrom(out, bytes, k.size)
		if !aligned {
			stream = streamNone
		} else if head > 0 {
			k.fold(dst, out, a, b, more, 0, head, streamNone)
		}
	}
	k.fold(dst, out, a, b, more, head, bytes, stream)
}

// Mean stores (weights[0]*srcs[0] + weights[1]*srcs[1] + ...) / divisor in dst
// and, unless it is nil, out. It is for the float types, whatever the kernel's
// op. The weights are powers of two, or nil for all 1, and divisor is at least
// about their sum. Finite operands always give a finite result: an element that
// overflows is redone scaled down, then clamped to the largest finite value.
// Stream is as for Fold.
func (k *Kernel) Mean(dst, out unsafe.Pointer, srcs []unsafe.Pointer, weights []float64, divisor float64, bytes int, stream bool) {
	defer k.early.Default().Restore()
	dst, out = destinations(dst, out)
	if k.mean == nil {
		k.exact(dst, out, srcs, weights, divisor, 0, bytes)
		return
	}
	first := &unitWeight
	stride := 0
	if weights != nil {
		_ = weights[len(srcs)-1] // the assembly checks no bounds
		first = &weights[0]
		stride = 8
	}
	at := 0
	if stream {
		at, stream = streamFrom(out, bytes, k.size)
		k.exact(dst, out, srcs, weights, divisor, 0, at)
	}
	for at < bytes {
		from := k.mean(dst, out, srcs, first, stride, divisor, at, bytes, stream)
		at = min(from+meanBlock, bytes)
		k.exact(dst, out, srcs, weights, divisor, from, at)
	}
}

var unitWeight = 1.0

// CopyStream copies src to dst, bypassing the cache. Like all streamed stores
// here, these are ordered before any store that follows the call.
func CopyStream(dst, src unsafe.Pointer, bytes int) { CopyTee(dst, nil, src, bytes, true) }

// ShortCopy is the length under which nothing here beats the built-in copy.
const ShortCopy = 2048

// CopyTee copies src to dst and out in one pass. With stream, out bypasses the
// cache. If out is nil, stream applies to dst.
func CopyTee(dst, out, src unsafe.Pointer, bytes int, stream bool) {
	dst, out = destinations(dst, out)
	best.copyTee(best.copy, dst, out, src, bytes, stream)
}

// CopyOnce is a copy that leaves src out of this core's larger caches. To overwrite a line
// that several cores may hold, a Xeon asks them all, at about 10 GB/s for the whole processor.
func CopyOnce(dst, src unsafe.Pointer, bytes int) {
	best.copyTee(best.once, nil, dst, src, bytes, false)
}

// destinations puts a lone destination in out, where the routines expect it.
func destinations(dst, out unsafe.Pointer) (_, _ unsafe.Pointer) {
	if out == nil || out == dst {
		return nil, dst
	}
	return dst, out
}

// streamFrom returns the offset of the first cache line of out. It returns 0
// and false if that line is not whole, or starts in the middle of an element.
func streamFrom(out unsafe.Pointer, bytes, size int) (int, bool) {
	head := int(-uintptr(out) % cacheLine)
	if head&(size-1) != 0 || head+cacheLine > bytes {
		return 0, false
	}
	return head, true
}
