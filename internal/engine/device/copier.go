package device

import (
	"bytes"
	"errors"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
)

// Copier moves the chunks of several windows, of one row each, in whatever order they become
// ready. A stream waits for one thing at a time, so any order fixed beforehand would deadlock
// against some peer. It has a kernel for each chunk, and the host lists the chunk just before.
//
// Nor does it use a copy engine. Streams share those queues, where a copy that waits long
// holds up the application's.
type Copier struct {
	sem      *Semaphore
	listings Memory
	windows  []*Window
	chunks   uint32

	listed, copied uint32
	owners         [listings]*Window
	next           int // the window whose turn it is
}

const (
	listings = 8

	// CopierBytes is the pinned memory that a copier needs.
	CopierBytes = listings * int(unsafe.Sizeof(ptx.Listing{}))
)

// NewCopier takes over windows that have been cut. Its steps are the stream's start, each chunk, and its end.
func NewCopier(sem *Semaphore, pinned Memory, windows []*Window) *Copier {
	c := &Copier{sem: sem, listings: pinned, windows: windows}
	for _, w := range windows {
		w.sem = &Semaphore{words: new(words)} // between the copier and the window's user
		c.chunks += uint32(len(w.Blocks) * w.Chunks)
	}
	sem.Last = c.chunks + 2
	return c
}

// Enqueue follows the stream's arrival. A stream that has been released poisons every output.
func (c *Copier) Enqueue(s *Stream) {
	work := ptx.Work{Routine: ptx.Listed, From: make([]ptx.Operand, 1), Select: c.sem.Version()}
	for _, w := range c.windows {
		for _, b := range w.Blocks {
			work.Bytes = max(work.Bytes, min(b.Chunk, b.Bytes))
		}
	}
	for step := range c.chunks + 1 {
		s.Done(c.sem, step+1)
		s.Await(c.sem, step+1)
		if step < c.chunks {
			work.From[0][0] = c.listings.Address + uintptr(step%listings)*unsafe.Sizeof(ptx.Listing{})
			s.Launch(&work)
		}
	}
	for _, w := range c.windows {
		for _, b := range w.Blocks {
			if b.Out {
				work = ptx.Work{Routine: ptx.Poison, Bytes: b.Bytes, To: ptx.Operand{b.Address}, Select: c.sem.Version()}
				s.Launch(&work)
			}
		}
	}
	s.Done(c.sem, c.chunks+2)
}

// Rewind prepares for a run, before anything uses the windows.
func (c *Copier) Rewind() {
	c.listed, c.copied = 0, 0
	for _, w := range c.windows {
		w.Rewind()
		w.listed, w.copied = 0, 0
		w.sem.words.done.Store(0)
		w.sem.Clear(0)
	}
}

// Advance counts the chunks that the stream has copied, and lists those that it can copy next.
func (c *Copier) Advance() (moved bool) {
	if !c.sem.Done(1) {
		return false
	}
	for ; c.copied < c.listed && c.sem.Done(c.copied+2); c.copied++ {
		c.owners[c.copied%listings].copied++
		moved = true
	}
	for _, w := range c.windows {
		ready := w.copied
		if len(w.Blocks) == 0 || w.Blocks[0].Out {
			ready = min(w.Chunks, w.copied+w.depth)
		}
		w.sem.words.done.Store(uint32(ready))
	}
	for idle := 0; idle < len(c.windows) && c.listed-c.copied < listings; idle++ {
		c.next = (c.next + 1) % len(c.windows)
		if c.list(c.windows[c.next]) {
			idle, moved = -1, true
		}
	}
	return moved
}

func (c *Copier) list(w *Window) bool {
	if len(w.Blocks) == 0 {
		return false
	}
	b, limit := &w.Blocks[0], int(w.sem.words.cleared.Load())
	if !b.Out {
		limit = min(w.Chunks, limit+w.depth)
	}
	if w.listed == limit {
		return false
	}
	from, bytes := b.chunk(w.listed)
	l := ptx.Listing{To: uint64(w.memory(b).Address) + uint64(b.at+from%b.Stride), From: uint64(b.Address) + uint64(from), Bytes: uint64(bytes)}
	if b.Out {
		l.To, l.From = l.From, l.To
	}
	(*[listings]ptx.Listing)(unsafe.Pointer(&c.listings.Host[0]))[c.listed%listings] = l
	c.owners[c.listed%listings] = w
	w.listed++
	c.listed++
	c.sem.Clear(c.listed)
	return true
}

// Finish lets the stream go on once every chunk is copied, and reports whether it has.
func (c *Copier) Finish() bool {
	if c.copied < c.chunks || !c.sem.Done(c.chunks+1) {
		return false
	}
	c.sem.Clear(c.chunks + 1)
	return c.sem.Done(c.chunks + 2)
}

// proofs holds the outcome of proveCopier for each GPU. Only the first communicator tries, since a
// later one could find its stream in a queue behind a call that waits.
var proofs sync.Map

// proveCopier tries the kernel at each width of its copies, in the semaphores' memory while none is in use.
func (d *Device) proveCopier(driver cuda.Driver) error {
	type gpu struct {
		driver  cuda.Driver
		ordinal int
	}
	proof, _ := proofs.LoadOrStore(gpu{driver, d.Info.Ordinal}, sync.OnceValue(func() error {
		const length, listingAt, toAt = 200_003, 64, 256 << 10
		memory := d.semaphores.memory
		defer clear(memory.Host)
		for _, fromAt := range []int{128, 132, 133} {
			from, to := memory.Slice(fromAt, length), memory.Slice(toAt, length)
			for i := range from.Host {
				from.Host[i] = byte(i%251 + fromAt)
			}
			*(*ptx.Listing)(unsafe.Pointer(&memory.Host[listingAt])) = ptx.Listing{To: uint64(to.Address), From: uint64(from.Address), Bytes: length}
			if err := d.launchNow(&ptx.Work{Routine: ptx.Listed, Bytes: length, From: []ptx.Operand{{memory.Address + listingAt}}, Select: memory.Address}); err != nil {
				return err
			}
			if !bytes.Equal(to.Host, from.Host) {
				return errors.New("the kernel for sends and receives copies wrongly on this GPU; pass messages in host memory, and report the GPU and its driver")
			}
		}
		return nil
	}))
	return proof.(func() error)()
}
