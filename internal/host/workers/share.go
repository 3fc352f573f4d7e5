package workers

import (
	"sync"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// chunkAlign is what [transport.Work] is promised.
const chunkAlign = 4096

// Bounds returns one of so many chunks of some bytes.
func Bounds(bytes, count, index int) (from, to int) {
	each := bytes / count
	from, to = index*each&^(chunkAlign-1), (index+1)*each&^(chunkAlign-1)
	if index == count-1 {
		to = bytes
	}
	return from, to
}

// computation is the work that a pool's workers are sharing.
type computation struct {
	mu    sync.Mutex // held by the caller whose work it is
	work  transport.Work
	bytes int
	count int // of chunks

	unclaimed  atomic.Uint32 // a bit for each chunk
	unfinished atomic.Int32
}

// Share does some work in so many chunks, and offers the first ones to so many workers. The caller
// takes those that no worker has begun, so it never waits for one that is asleep or in a long write.
func (p *Pool) Share(work transport.Work, bytes, chunks, workers int) {
	c := &p.computation
	if chunks < 2 || !c.mu.TryLock() {
		work.Do(0, 0, bytes)
		return
	}
	defer c.mu.Unlock()
	c.work = work
	c.bytes, c.count = bytes, chunks
	c.unfinished.Store(int32(chunks))
	c.unclaimed.Store(1<<chunks - 1)
	for i := range workers {
		if w, err := p.Worker(i); err == nil {
			w.offer()
		}
	}
	for i := range chunks {
		c.claim(chunks - 1 - i)
	}
	const yields = 1024 // a chunk takes longer only if its worker has lost its thread
	for backoff := (wait.Backoff{Spins: yields}); c.unfinished.Load() > 0; backoff.Idle() {
		wait.Yield()
	}
	c.work = nil
}

// claim does a chunk, unless another goroutine has taken it.
func (c *computation) claim(chunk int) bool {
	bit := uint32(1) << chunk
	if c.unclaimed.Load()&bit == 0 || c.unclaimed.And(^bit)&bit == 0 {
		return false
	}
	from, to := Bounds(c.bytes, c.count, chunk)
	c.work.Do(chunk, from, to)
	c.unfinished.Add(-1)
	return true
}
