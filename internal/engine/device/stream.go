package device

import (
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
)

// Stream enqueues on a caller's stream. After an error it does nothing, until Flush returns that.
type Stream struct {
	GPU       cuda.GPU
	Handle    cuda.Stream
	Capturing bool

	// A store is held back, so that it and the wait behind it take one call of the driver.
	store uintptr
	value uint32

	err error
}

// Arrive makes the stream wait for the start.
func (s *Stream) Arrive(sem *Semaphore) {
	s.hold(sem.arrivedAt, 1)
	s.signal(sem.address+unsafe.Offsetof(sem.words.start), 1)
}

// Done ends a step.
func (s *Stream) Done(sem *Semaphore, step uint32) {
	s.hold(sem.address+unsafe.Offsetof(sem.words.done), step)
}

// Await makes the stream wait until the host has cleared a step.
func (s *Stream) Await(sem *Semaphore, step uint32) {
	s.signal(sem.address+unsafe.Offsetof(sem.words.cleared), step)
}

func (s *Stream) hold(store uintptr, value uint32) {
	if store != s.store {
		s.signal(0, 0)
	}
	s.store, s.value = store, value
}

func (s *Stream) signal(await uintptr, until uint32) {
	if s.err == nil && (s.store != 0 || await != 0) {
		s.err = s.GPU.Signal(s.Handle, s.store, s.value, await, until)
	}
	s.store = 0
}

// Copy copies rows of so many bytes.
func (s *Stream) Copy(dst uintptr, dstStride int, src uintptr, srcStride, bytes, rows int) {
	if dstStride == bytes && srcStride == bytes {
		bytes, rows = bytes*rows, 1
	}
	if bytes > 0 && s.ready() {
		s.err = s.GPU.Copy(s.Handle, dst, max(dstStride, bytes), src, max(srcStride, bytes), bytes, rows)
	}
}

// Launch runs a kernel.
func (s *Stream) Launch(w *ptx.Work) {
	if w.Bytes > 0 && s.ready() {
		s.err = s.GPU.Launch(s.Handle, w)
	}
}

// Record records an event.
func (s *Stream) Record(e cuda.Event) {
	if s.ready() {
		s.err = s.GPU.Record(s.Handle, e)
	}
}

// Follow makes the stream wait for an event.
func (s *Stream) Follow(e cuda.Event) {
	if s.ready() {
		s.err = s.GPU.Follow(s.Handle, e)
	}
}

func (s *Stream) ready() bool {
	s.signal(0, 0)
	return s.err == nil
}

// Flush returns the first error.
func (s *Stream) Flush() error {
	s.signal(0, 0)
	return s.err
}
