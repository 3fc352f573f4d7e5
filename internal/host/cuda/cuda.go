// Package cuda is the part of the CUDA driver that weft uses. It loads the driver at
// run time, and only when asked.
package cuda

import (
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

// Stream is a CUstream. Zero is the legacy default stream.
type Stream uintptr

// Event is a CUevent.
type Event uintptr

// Handle lets another process of this host map an allocation.
type Handle [64]byte

// Device describes one GPU.
type Device struct {
	Ordinal int
	Name    string
	BusID   string // such as 0000:3b:00.0
	UUID    [16]byte
	Bytes   uint64

	GPUDirect, DMABuf bool // what it offers to an RDMA adapter
}

// Driver is a loaded driver. It is safe for concurrent use.
type Driver interface {
	// Version is that of the newest CUDA that it runs, such as 13000.
	Version() int
	Devices() ([]Device, error)

	// CanAccess reports whether a device's kernels can reach the memory of another.
	CanAccess(ordinal, peer int) bool

	// Locate returns the device that holds bytes from an address, or an error that says what
	// is there instead: host memory, pinned or not, or the end of an allocation. It needs no context.
	Locate(address uintptr, bytes int) (ordinal int, err error)

	// StreamDevice returns a stream's device. That of a default stream is the thread's current one.
	StreamDevice(s Stream) (ordinal int, err error)

	// Open retains a device's primary context, and loads every kernel, so that no launch has to.
	Open(ordinal int) (GPU, error)
}

// GPU is an open device. One goroutine uses it at a time, and all the methods from
// Capturing on only between Enter and Leave. Those that take a stream allocate nothing,
// and can be captured in a graph.
type GPU interface {
	Device() Device
	Close() error

	// Enter binds the goroutine to its thread, and the thread to the device, and lets it set
	// things up while a stream is being captured. Leave undoes all that.
	Enter() error
	Leave()

	// Capturing reports whether a graph is being captured from s. It fails for a stream of another device.
	Capturing(s Stream) (bool, error)

	// Hold adds 1 to a word of pinned memory once the graph that s is capturing, and every
	// executable made from it, has been destroyed and has stopped running. The word starts
	// 32 bytes that are aligned to 32, zeroed, and used for nothing else. It returns a number
	// that is the same for all the streams of that capture, and for no other.
	Hold(s Stream, released *atomic.Uint32) (capture uint64, err error)

	// Alloc returns memory that starts on a page, and is not zeroed. Free, Unpin, Unimport and a
	// device's first Open wait for all its streams.
	Alloc(bytes int) (uintptr, error)
	Free(address uintptr) error

	// Pin locks whole pages of mapped memory, and returns their address on the device.
	Pin(memory []byte) (uintptr, error)
	Unpin(memory []byte) error

	// Export names an allocation for Import, which enables peer access and works in this process too.
	Export(address uintptr) (Handle, error)
	Import(h Handle) (uintptr, error)
	Unimport(address uintptr) error

	// DMABuf returns a new descriptor for whole pages of an allocation.
	DMABuf(address uintptr, bytes int) (fd int, err error)

	// NewStream makes a stream that does not synchronize with the default one.
	NewStream() (Stream, error)
	Synchronize(s Stream) error
	DestroyStream(s Stream) error

	// Record and Follow are external to a graph that is being captured: launching the graph
	// counts as recording the event. Reached reports whether the last record is behind its stream.
	NewEvent() (Event, error)
	Record(s Stream, e Event) error
	Follow(s Stream, e Event) error
	Reached(e Event) (bool, error)
	DestroyEvent(e Event) error

	// Copy copies rows of so many bytes, between any memory that the device reaches. One side
	// must be device memory, or the driver would make the caller wait.
	Copy(s Stream, dst uintptr, dstStride int, src uintptr, srcStride, bytes, rows int) error

	// Signal stores a 32-bit word once the stream's earlier work can be seen from everywhere, and then
	// holds the stream until another word is at least until. An address of 0 leaves that half out.
	Signal(s Stream, store uintptr, value uint32, await uintptr, until uint32) error

	Launch(s Stream, w *ptx.Work) error
}
