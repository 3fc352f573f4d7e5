package device

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// words is a semaphore's part of pinned memory.
type words struct {
	start, cleared, version atomic.Uint32 // the host writes these,
	done                    atomic.Uint32 // and the stream this
	_                       [16]byte
	destroyed               atomic.Uint32 // see cuda.GPU.Hold
	_                       [28]byte
}

// The versions of a kernel's operands.
const (
	InPeerMemory = iota
	InPinnedMemory
	nowhere
)

// Semaphore paces one call on its stream. The stream says that it has arrived, and waits
// for the start. After each step it stores the step's number as done, and before some steps
// it waits for the host to have cleared an earlier one. Each run counts from 1 again, so a
// graph can replay it.
type Semaphore struct {
	words   *words
	arrived *atomic.Uint32 // apart, so that those of many captured calls are quick to search

	address, arrivedAt uintptr // on the device

	// Last is the step that ends the call.
	Last uint32

	// Capture is the same for the calls of one graph.
	Capture uint64

	pool     *semaphores
	starting atomic.Bool // start is set, and the stream may not have passed it
	running  atomic.Bool
	state    atomic.Uint32
}

// The states of a semaphore.
const (
	spare = iota
	eager
	captured
)

// awaited counts the calls of this process that a stream may be waiting for.
var awaited atomic.Int32

// Arrived reports whether the stream is waiting for the start.
func (s *Semaphore) Arrived() bool { return s.arrived.Load() != 0 }

// Reset prepares for a run. The stream must not be past the start.
func (s *Semaphore) Reset() {
	s.arrived.Store(0)
	s.Rewind()
}

// Rewind is Reset for a stream that is to wait at the start for a while yet.
func (s *Semaphore) Rewind() {
	s.words.done.Store(0)
	s.words.cleared.Store(0)
	if !s.running.Swap(true) {
		awaited.Add(1)
	}
}

// Start lets the stream begin, with its kernels on one version of their operands.
func (s *Semaphore) Start(version uint32) {
	s.starting.Store(true)
	s.words.version.Store(version)
	s.words.start.Store(1)
}

// Done reports whether the stream has done a step. It must have done so once before the
// last Clear, or the next replay might start unasked.
func (s *Semaphore) Done(step uint32) bool {
	if s.words.done.Load() < step {
		return false
	}
	if s.starting.Load() && s.starting.Swap(false) {
		s.words.start.Store(0)
	}
	return true
}

// Clear lets the stream go on from a step.
func (s *Semaphore) Clear(step uint32) { s.words.cleared.Store(step) }

// Finish ends a run, and gives the semaphore back unless a graph has it.
func (s *Semaphore) Finish() {
	s.stop()
	if s.state.Load() == eager {
		s.pool.put(s)
	}
}

func (s *Semaphore) stop() {
	if s.running.Swap(false) {
		awaited.Add(-1)
	}
}

// Release lets the stream past every wait, now and in each replay, and makes its kernels do nothing.
func (s *Semaphore) Release() {
	const past = 1 << 30 // the stream compares by a signed difference
	s.starting.Store(false)
	s.words.version.Store(nowhere)
	s.words.cleared.Store(past)
	s.words.start.Store(past)
	s.stop()
}

// Discard gives back a semaphore that no stream or graph refers to.
func (s *Semaphore) Discard() {
	s.stop()
	s.pool.put(s)
}

// Released reports whether the stream waits for nothing any more.
func (s *Semaphore) Released() bool { return s.words.version.Load() == nowhere }

// DiscardIfDestroyed is Discard, once the graphs that had the semaphore are gone and its last run has ended.
func (s *Semaphore) DiscardIfDestroyed() bool {
	gone := s.Destroyed() && !s.running.Load()
	if gone {
		s.Discard()
	}
	return gone
}

// Destroyed reports whether the graphs that had the semaphore are gone.
func (s *Semaphore) Destroyed() bool { return s.words.destroyed.Load() != 0 }

// Version returns the device's address of the word that picks its kernels' operands.
func (s *Semaphore) Version() uintptr { return s.address + unsafe.Offsetof(s.words.version) }

// maxSemaphores bounds the calls that are enqueued or captured. They take 1,088 KiB.
const maxSemaphores = 1 << 14

var errBusy = errors.New("16,384 calls are enqueued or captured; synchronize the stream, or destroy graphs that are no longer needed")

type semaphores struct {
	memory Memory

	mu        sync.Mutex
	all, free []*Semaphore
}

func (p *semaphores) open(d *Device) (err error) {
	p.memory, err = d.pinned(maxSemaphores * (int(unsafe.Sizeof(words{})) + 4))
	return err
}

// Semaphore returns one for a call that is enqueued on s.
func (d *Device) Semaphore(s *Stream) (_ *Semaphore, err error) {
	sem := d.semaphores.get()
	if sem == nil {
		return nil, errBusy
	}
	sem.Last = 0
	if !s.Capturing {
		sem.Reset()
		sem.state.Store(eager)
		return sem, nil
	}
	if sem.Capture, err = d.Hold(s.Handle, &sem.words.destroyed); err != nil {
		sem.Discard()
		return nil, err
	}
	sem.state.Store(captured)
	return sem, nil
}

func (p *semaphores) get() *Semaphore {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.free); n > 0 {
		s := p.free[n-1]
		p.free = p.free[:n-1]
		return s
	}
	if len(p.all) == maxSemaphores {
		return nil
	}
	const size = int(unsafe.Sizeof(words{}))
	at, arrivedAt := len(p.all)*size, maxSemaphores*size+4*len(p.all)
	s := &Semaphore{
		words: (*words)(unsafe.Pointer(&p.memory.Host[at])), arrived: (*atomic.Uint32)(unsafe.Pointer(&p.memory.Host[arrivedAt])),
		address: p.memory.Address + uintptr(at), arrivedAt: p.memory.Address + uintptr(arrivedAt), pool: p,
	}
	p.all = append(p.all, s)
	return s
}

func (p *semaphores) put(s *Semaphore) {
	p.mu.Lock()
	defer p.mu.Unlock()
	*s.words = words{}
	s.arrived.Store(0)
	s.starting.Store(false)
	s.state.Store(spare)
	p.free = append(p.free, s)
}

// passed reports whether the streams have left every call that is not in a graph.
func (p *semaphores) passed() bool {
	return p.every(func(s *Semaphore) bool { return s.state.Load() != eager || s.words.done.Load() >= s.Last })
}

func (p *semaphores) idle() bool {
	return p.passed() && p.every(func(s *Semaphore) bool { return s.state.Load() != captured || s.Destroyed() })
}

func (p *semaphores) every(holds func(*Semaphore) bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.all {
		if !holds(s) {
			return false
		}
	}
	return true
}

// awaitIdle gives streams that were released a moment to leave their calls.
func (p *semaphores) awaitIdle() {
	for began := time.Now(); !p.passed() && time.Since(began) < time.Second; {
		time.Sleep(time.Millisecond)
	}
}
