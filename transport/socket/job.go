package socket

import (
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// job is the computation that an endpoint's workers are sharing. It is cut as a
// message is, so that each worker gets the bytes that it has received, or will send.
type job struct {
	mu    sync.Mutex // held by the driver whose job it is
	work  transport.Work
	bytes int
	count int // of chunks

	unclaimed  atomic.Uint32 // a bit for each chunk
	unfinished atomic.Int32
}

// HasWorkers implements transport.Sharer.
func (c *conn) HasWorkers() bool { return c.sharing.width > 0 }

// Share implements transport.Sharer. The driver takes the chunks that no worker
// has begun, so it never waits for one that is asleep or in a long write.
func (c *conn) Share(work transport.Work, bytes int) {
	j := &c.e.workers.job
	lanes := c.sharing.ready()
	count := chunksOf(bytes, len(lanes))
	if count < 2 || !j.mu.TryLock() {
		work.Do(0, 0, bytes)
		return
	}
	defer j.mu.Unlock()
	j.work = work
	j.bytes, j.count = bytes, count
	j.unfinished.Store(int32(count))
	j.unclaimed.Store(1<<count - 1)
	for _, l := range lanes[:count] {
		l.worker.wake()
	}
	for i := range count {
		j.claim(count - 1 - i)
	}
	const yields = 1024 // a chunk takes longer only if its worker has lost its thread
	for backoff := (wait.Backoff{Spins: yields}); j.unfinished.Load() > 0; backoff.Idle() {
		wait.Yield()
	}
	j.work = nil
}

// claim does a chunk, unless another goroutine has taken it.
func (j *job) claim(chunk int) bool {
	bit := uint32(1) << chunk
	if j.unclaimed.Load()&bit == 0 || j.unclaimed.And(^bit)&bit == 0 {
		return false
	}
	from, to := chunkBounds(j.bytes, j.count, chunk)
	j.work.Do(chunk, from, to)
	j.unfinished.Add(-1)
	return true
}
