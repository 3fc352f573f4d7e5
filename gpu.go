package weft

import (
	"context"
	"errors"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/engine/exec"
)

// Stream says that a [Call]'s buffers are on a GPU, and orders the call among the GPU's
// work. The zero value is none: the buffers are the host's.
type Stream struct {
	handle uintptr
	set    bool
}

// CUDAStream returns the Stream for a CUstream or cudaStream_t of a GPU's primary context.
// 0 is the legacy default stream.
func CUDAStream(handle uintptr) Stream { return Stream{handle, true} }

// deviceCapacity marks a slice of device memory, and every part of it. No slice of the host's has as much.
const deviceCapacity = 1 << 47

// DeviceBuffer returns count elements of a GPU's memory, for a [Call] that has a Stream. The
// result may be sliced, but the processor must never read or write it.
func DeviceBuffer(address uintptr, count int, elem Type) []byte {
	const lowest = 4096 // Go ends a process that keeps a pointer below this
	if address < lowest || address+deviceCapacity < address || count <= 0 {
		address = lowest // a call with elements there is refused
	}
	all := unsafe.Slice((*byte)(*(*unsafe.Pointer)(unsafe.Pointer(&address))), deviceCapacity)
	return all[:min(max(count, 0), deviceCapacity/32)*elem.Size()]
}

func onDevice(buf []byte) bool { return cap(buf) > deviceCapacity/2 }

var (
	errNoStream    = errors.New("a buffer is from DeviceBuffer, but the call has no Stream; set one with CUDAStream")
	errOtherStream = errors.New("its Stream is not that of the first call; put them in separate batches")
)

func (call *Call) listsDeviceMemory() bool {
	return slices.ContainsFunc(call.DstBlocks, onDevice) || slices.ContainsFunc(call.SrcBlocks, onDevice)
}

func (c *Comm) enqueue(ctx context.Context, stream Stream, checked *exec.Call) error {
	calls := checkedBatches.Get().(*[]exec.Call)
	defer releaseBatch(calls)
	*calls = append(*calls, *checked)
	return c.engine.Enqueue(ctx, stream.handle, *calls)
}

// Err returns the error of the first call on a [Stream] that failed, or nil. It does not
// block. The error is set before that call lets its stream go on, so a result is good if Err
// is nil once the stream has been synchronized.
func (c *Comm) Err() error {
	if c.isNil() {
		return nil
	}
	return c.engine.StreamErr()
}
