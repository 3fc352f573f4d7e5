package shm

import "time"

// A chunk reaches the other core by one of two routes. Through the caches is
// best when the cores share one. When they do not, as on different dies or
// sockets, it is up to three times faster to stream the chunk to memory and read
// it from there. Threads move, and a guest cannot see where, so the receiver
// times both routes and says which it prefers.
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
)

var clockStart = time.Now()

// now reads only the monotonic clock, at half the cost of time.Now.
func now() time.Duration { return time.Since(clockStart) }

// routeCosts is the time to read a MiB by each route; 0 until it is measured.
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

// preferred asks for a clear gain, since streaming also slows the sender.
func (c *routeCosts) preferred() route {
	if c[throughMemory] != 0 && 3*c[throughMemory] < 2*c[throughCache] {
		return throughMemory
	}
	return throughCache
}
