package shm

import (
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A chunk reaches the other core in one of two ways. Through the caches is
// best when the cores share one. When they do not, as on different dies or
// sockets, it is up to three times faster to stream the chunk to memory and read
// it from there. Threads move, and a guest cannot see where, so the sender, who
// pays for taking the buffer's lines from the receiver, times both.
type copyMode uint8

const (
	throughCache copyMode = iota
	throughMemory
)

const (
	// timedFrom is the shortest chunk that is worth timing.
	timedFrom = 4096

	// Every so many chunks, one is timed, and one takes the mode that is not preferred. To time
	// them all would cost a tenth. The numbers are odd, so that each part of a message has its turn.
	timeEvery, probeEvery = 7, 7 * 17

	// memoryRead is about what a MiB from memory costs the receiver, which the
	// sender cannot time.
	memoryRead = 90 * time.Microsecond
)

var clockStart = time.Now()

// now reads only the monotonic clock, at half the cost of time.Now.
func now() time.Duration { return time.Since(clockStart) }

// copier copies chunks into buffers.
type copier struct {
	costs  copyCosts
	chunks uint32
}

func (c *copier) copy(buffer, chunk []byte) {
	if len(chunk) < timedFrom || !useCopyTiming {
		copy(buffer, chunk)
		return
	}
	mode := c.costs.preferred()
	c.chunks++
	if c.chunks%probeEvery == 0 {
		mode ^= 1
	}
	if c.chunks%timeEvery != 0 {
		mode.copy(buffer, chunk)
		return
	}
	start := now()
	mode.copy(buffer, chunk)
	c.costs.observe(mode, len(chunk), now()-start)
}

func (m copyMode) copy(buffer, chunk []byte) {
	if m == throughMemory {
		stream(buffer, chunk)
	} else {
		copy(buffer, chunk)
	}
}

// stream copies all of src, which is not empty, past the cache.
func stream(dst, src []byte) {
	reduce.CopyStream(unsafe.Pointer(&dst[:len(src)][0]), unsafe.Pointer(&src[0]), len(src))
}

// copyCosts is the time to write a MiB by each mode; 0 until it is measured.
type copyCosts [2]time.Duration

func (c *copyCosts) observe(m copyMode, bytes int, took time.Duration) {
	sample := took << 20 / time.Duration(bytes)
	if c[m] == 0 {
		c[m] = sample
		return
	}
	// One chunk that met a page fault or was preempted must not decide.
	c[m] += (min(sample, 2*c[m]) - c[m]) / 4
}

func (c *copyCosts) preferred() copyMode {
	if c[throughMemory] != 0 && c[throughMemory]+memoryRead < c[throughCache] {
		return throughMemory
	}
	return throughCache
}
