package flow

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// ChunkSize is the unit of staging: small enough to stay in the cache between
// the copy and the write, and large enough to hide the cost of a grant.
const ChunkSize = 128 << 10

// Pool is the staging memory that all sessions of a rank share. Sending and
// receiving have a half each, so neither can wait on chunks that the other holds.
type Pool struct {
	out, in chunks
}

// NewPool cuts mem, which is registered with every adapter in use, into chunks.
func NewPool(mem []byte) *Pool {
	p := new(Pool)
	for i := range len(mem) / ChunkSize {
		half := &p.out
		if i%2 == 1 {
			half = &p.in
		}
		half.put(mem[i*ChunkSize:][:ChunkSize])
	}
	return p
}

// chunks is a stack, so the chunk handed out is the one most likely cached.
type chunks struct {
	mu   sync.Mutex
	free [][]byte
}

// get returns nil if all are taken.
func (c *chunks) get() (chunk []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.free) - 1; last >= 0 {
		chunk, c.free = c.free[last], c.free[:last]
	}
	return chunk
}

func (c *chunks) put(chunk []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.free = append(c.free, chunk)
}

// Region is a buffer that its owner has registered. It holds on to the buffer,
// so the addresses cannot come to mean other pages while it is listed.
type Region struct {
	Buf    []byte
	GPU    bool
	Pinned []atomic.Pointer[Pinned] // by QP.Adapter; nil where the adapter does not reach it
}

// Pinned is the part of a region that one adapter can reach.
type Pinned struct {
	From, To uint64 // addresses
	Keys
}

// reach returns the start of buf, up to where it enters or leaves the memory that
// the queue pair can reach, and whether it lies inside. The region may be nil.
func (r *Region) reach(qp *QP, buf []byte) (part []byte, _ Keys, direct bool) {
	if r == nil || qp.AnyMemory {
		return buf, Keys{}, qp.AnyMemory
	}
	switch p, at := r.Pinned[qp.Adapter].Load(), Address(buf); {
	case p == nil || at >= p.To:
		return buf, Keys{}, false
	case at < p.From:
		return buf[:min(uint64(len(buf)), p.From-at)], Keys{}, false
	default:
		return buf[:min(uint64(len(buf)), p.To-at)], p.Keys, true
	}
}

// Forget has the open messages do without r, which is no longer listed: those in host
// memory are staged from here on. It reports whether an adapter may still touch r. If
// so, r's pages must stay as they are until the wire and the loopback are detached.
func (s *Session) Forget(r *Region) (inUse bool) {
	for i := range window {
		if m := &s.tx.messages[i]; m.region == r {
			m.region = nil
			inUse = inUse || m.writes > 0
		}
		if m := &s.rx.messages[i]; m.region == r {
			m.region = nil
			inUse = inUse || m.asked > m.have
		}
	}
	return inUse && (r.GPU || !s.qps[0].AnyMemory)
}

// Regions lists the registered buffers. It is safe for concurrent use.
type Regions struct {
	mu   sync.Mutex // serialises changes; readers take no lock
	list atomic.Pointer[[]*Region]
}

// Add lists r.
func (t *Regions) Add(r *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.list.Store(new(append(slices.Clone(t.all()), r)))
}

// Remove takes r off the list.
func (t *Regions) Remove(r *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.list.Store(new(slices.DeleteFunc(slices.Clone(t.all()), func(other *Region) bool { return other == r })))
}

func (t *Regions) all() []*Region {
	if list := t.list.Load(); list != nil {
		return *list
	}
	return nil
}

// ReachGPU reports whether the adapter reaches every region of GPU memory.
func (t *Regions) ReachGPU(adapter int) bool {
	return !slices.ContainsFunc(t.all(), func(r *Region) bool { return r.GPU && r.Pinned[adapter].Load() == nil })
}

// find returns a region of that kind that holds all of buf, or nil.
func (t *Regions) find(buf []byte, gpu bool) *Region {
	start := Address(buf)
	for _, r := range t.all() {
		if base := Address(r.Buf); r.GPU == gpu && start >= base && start+uint64(len(buf)) <= base+uint64(len(r.Buf)) {
			return r
		}
	}
	return nil
}

// Address is how a peer names the start of b.
func Address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
