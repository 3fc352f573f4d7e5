package shm

import (
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A chunk reaches the other core by one of two routes. Through the caches is
// best when the cores share one. When they do not, as on different dies or
// sockets, it is up to three times faster to stream the chunk to memory and read
// it from there. Threads move, and a guest cannot see where, so the sender, who
// pays for taking the slot's lines from the receiver, times both routes.
type route uint8

const (
	throughCache route = iota
	throughMemory
)

const (
	// routedFrom is the shortest chunk that is worth timing.
	routedFrom = 4096

	// probeEvery is how often a chunk takes the route that is not preferred.
	probeEvery = 32

	// memoryRead is about what a MiB from memory costs the receiver, which the
	// sender cannot time.
	memoryRead = 90 * time.Microsecond
)

var clockStart = time.Now()

// now reads only the monotonic clock, at half the cost of time.Now.
func now() time.Duration { return time.Since(clockStart) }

// router copies chunks into slots.
type router struct {
	costs  routeCosts
	chunks uint32
}

func (r *router) copy(slot, chunk []byte) {
	if len(chunk) < routedFrom {
		copy(slot, chunk)
		return
	}
	way := r.costs.preferred()
	if r.chunks++; r.chunks%probeEvery == 0 {
		way ^= 1
	}
	start := now()
	if way == throughMemory {
		stream(slot, chunk)
	} else {
		copy(slot, chunk)
	}
	r.costs.observe(way, len(chunk), now()-start)
}

// stream copies all of src, which is not empty, past the cache.
func stream(dst, src []byte) {
	reduce.CopyStream(unsafe.Pointer(&dst[:len(src)][0]), unsafe.Pointer(&src[0]), len(src))
}

// routeCosts is the time to write a MiB by each route; 0 until it is measured.
type routeCosts [2]time.Duration

func (c *routeCosts) observe(r route, bytes int, took time.Duration) {
	sample := took << 20 / time.Duration(bytes)
	if c[r] == 0 {
		c[r] = sample
		return
	}
	// One chunk that met a page fault or was preempted must not decide.
	c[r] += (min(sample, 2*c[r]) - c[r]) / 4
}

func (c *routeCosts) preferred() route {
	if c[throughMemory] != 0 && c[throughMemory]+memoryRead < c[throughCache] {
		return throughMemory
	}
	return throughCache
}
