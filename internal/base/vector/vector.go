// Package vector computes AES-128-GCM and CRC32C with the VAES and VPCLMULQDQ
// instructions, which the standard library does not use. The results are the
// standard library's, and it does the work on other processors and for short inputs.
//
// Assembly cannot be preempted, so callers keep their inputs to about 1 MiB.
package vector

const (
	blockSize = 16

	// A group is the eight vectors that one turn of a loop takes.
	maxGroup  = 8 * 64
	maxBlocks = maxGroup / blockSize
)

// width is the bytes in a vector: 32 or 64, or 0 where the standard library does everything.
type width int

func (w width) group() int { return 8 * int(w) }

var best = usable()[0]
