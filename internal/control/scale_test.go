package control

import (
	"flag"
	"math/bits"
	"runtime"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/simnet"
)

var scaleRanks = flag.Int("ranks", 256, "the largest job in TestStartUpTraffic")

// TestStartUpTraffic runs the real rendezvous, on a fake clock, and counts what
// the busiest ranks send and receive. Run it with -v for the counts.
func TestStartUpTraffic(t *testing.T) {
	const infoSize, entrySize = 32, 64
	const handshakeSize = 1536
	for size := 16; size <= *scaleRanks && (size <= 64 || !testing.Short()); size *= 4 {
		simulate(t, size, func(c *cluster) {
			before := liveMemory()
			c.join(func(cfg *Config) {
				cfg.PeerTimeout = 0
				cfg.Info = make([]byte, infoSize)
			})
			joined := make([]simnet.Counts, size)
			for rank, h := range c.hosts {
				joined[rank] = h.Counts()
			}
			time.Sleep(2 * time.Second)
			memory := (liveMemory() - before) / size
			var other simnet.Counts
			var open, idle int
			settled := make([]int, size)
			for _, n := range joined[1:] {
				other = simnet.Counts{Conns: max(other.Conns, n.Conns), Writes: max(other.Writes, n.Writes), Bytes: max(other.Bytes, n.Bytes)}
			}
			for rank, h := range c.hosts {
				settled[rank] = h.Counts().Writes
			}
			time.Sleep(4 * time.Second)
			for rank, h := range c.hosts {
				open, idle = max(open, h.Counts().Open), max(idle, (h.Counts().Writes-settled[rank])/4)
			}
			root := joined[0]
			c.Logf("%d ranks: rank 0: %d connections, %d messages, %d bytes; busiest other: %d, %d, %d; then at most %d connections, %d messages a second, %d KiB a rank",
				size, root.Conns, root.Writes, root.Bytes, other.Conns, other.Writes, other.Bytes, open, idle, memory>>10)

			log := bits.Len(uint(size)) - 1
			if open > 2*log || idle > 4*log || other.Conns > 4*log+16 || other.Bytes > 6*size*entrySize+handshakeSize*other.Conns+2048*log {
				c.Error("a rank's connections or traffic grow faster than log n and one table")
			}
			const polls = 16 // the first ranks also show that they reach rank 0
			if root.Conns > 2*size+16+polls || root.Bytes > (1024+handshakeSize)*(size+log+polls) {
				c.Error("rank 0's traffic for each rank is not constant")
			}
		})
	}
}

func liveMemory() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}
