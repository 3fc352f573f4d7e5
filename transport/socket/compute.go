package socket

import (
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// computation is the work that an endpoint's workers are sharing. It is cut as a
// message is, so that each worker gets the bytes that it has received, or will send.
type computation struct {
	mu    sync.Mutex // held by the driver whose work it is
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
	p := &c.e.workers.computation
	lanes := c.sharing.ready()
	count := chunksOf(bytes, len(lanes))
	if count < 2 || !p.mu.TryLock() {
		work.Do(0, 0, bytes)
		return
	}
	defer p.mu.Unlock()
	p.work = work
	p.bytes, p.count = bytes, count
	p.unfinished.Store(int32(count))
	p.unclaimed.Store(1<<count - 1)
	for _, l := range lanes[:count] {
		l.worker.wake()
	}
	for i := range count {
		p.claim(count - 1 - i)
	}
	const yields = 1024 // a chunk takes longer only if its worker has lost its thread
	for backoff := (wait.Backoff{Spins: yields}); p.unfinished.Load() > 0; backoff.Idle() {
		wait.Yield()
	}
	p.work = nil
}

// claim does a chunk, unless another goroutine has taken it.
func (p *computation) claim(chunk int) bool {
	bit := uint32(1) << chunk
	if p.unclaimed.Load()&bit == 0 || p.unclaimed.And(^bit)&bit == 0 {
		return false
	}
	from, to := chunkBounds(p.bytes, p.count, chunk)
	p.work.Do(chunk, from, to)
	p.unfinished.Add(-1)
	return true
}
