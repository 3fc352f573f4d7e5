package exec

import (
	"sync"

	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// ownScratch is the most that a communicator keeps between calls. A call that needs more
// takes so long that borrowing it costs nothing that shows.
const ownScratch = 32 << 10

// scratchPool lends scratch to the calls of all the communicators.
type scratchPool struct {
	mu sync.Mutex

	// A sync.Pool alone would make one for each processor that the caller visits.
	kept  [4]*[]byte
	count int
	more  sync.Pool
}

var spareScratch = scratchPool{more: sync.Pool{New: func() any { return new([]byte) }}}

func (p *scratchPool) get() *[]byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.count == 0 {
		return p.more.Get().(*[]byte)
	}
	p.count--
	return p.kept[p.count]
}

func (p *scratchPool) put(scratch *[]byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.count == len(p.kept) {
		p.more.Put(scratch)
		return
	}
	p.kept[p.count] = scratch
	p.count++
}

// fitted returns scratch, or a longer one in its place, aligned to a cache line.
func fitted(scratch []byte, bytes int) []byte {
	if len(scratch) >= bytes {
		return scratch
	}
	// Powers of two bound the garbage that a rising series of sizes leaves.
	return make([]byte, max(min(1<<plan.SizeClass(bytes), sched.ScratchBytes), bytes, sched.PartAlign))
}
