package cuda

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/dl"
)

// ErrUnmapped is wrapped by Locate's error for an address at which neither a device nor the
// host has memory. What a graph allocates may look like that until the graph runs.
var ErrUnmapped = errors.New("no memory is mapped there")

// query asks the driver about addresses.
type query struct {
	caller
	attributes [6]uint32
	targets    [6]uintptr
	answer     struct{ memory, managed, ordinal, legacy, start, size uintptr }
}

func (d *driver) newQuery() *query {
	if q, ok := d.queries.Get().(*query); ok {
		return q
	}
	q := &query{
		caller:     caller{library: &d.library},
		attributes: [...]uint32{pointerMemoryType, pointerManaged, pointerOrdinal, pointerLegacyIPC, pointerRangeStart, pointerRangeSize},
	}
	for i := range q.targets {
		q.targets[i] = addressOf(&q.answer) + 8*uintptr(i)
	}
	return q
}

// ask fills in the answer, and reports whether it is device memory.
func (q *query) ask(address uintptr) (bool, error) {
	q.answer = query{}.answer
	err := q.call(q.pointerAttributes, uintptr(len(q.attributes)), addressOf(&q.attributes), addressOf(&q.targets), address)
	return q.answer.memory == memoryDevice || q.answer.managed != 0, err
}

func (d *driver) Locate(address uintptr, bytes int) (int, error) {
	q := d.newQuery()
	defer d.queries.Put(q)
	switch onDevice, err := q.ask(address); {
	case err != nil:
		return 0, err
	case onDevice:
	case q.answer.memory == memoryHost:
		return 0, fmt.Errorf("%#x is pinned host memory, not device memory", address)
	case readable(address):
		return 0, fmt.Errorf("%#x is host memory, not device memory", address)
	default:
		return 0, fmt.Errorf("%#x is not device memory: %w", address, ErrUnmapped)
	}
	ordinal := q.answer.ordinal
	if last := address + uintptr(max(bytes, 1)-1); last < address || !q.reaches(last, ordinal) {
		return 0, fmt.Errorf("%d bytes from %#x run past the end of their allocation", bytes, address)
	}
	return int(int32(ordinal)), nil
}

// reaches reports whether the memory of the last answer goes on to an address.
func (q *query) reaches(last, ordinal uintptr) bool {
	if q.answer.legacy != 0 || q.answer.managed != 0 {
		return last-q.answer.start < q.answer.size
	}
	// The range of virtual memory is only reserved, and a buffer may span its mappings.
	onDevice, err := q.ask(last)
	return err == nil && onDevice && q.answer.ordinal == ordinal
}

// readable has the kernel read a byte, which fails where the processor would fault.
func readable(address uintptr) bool {
	if address == 0 {
		return false
	}
	r, w, err := os.Pipe()
	if err != nil {
		return true
	}
	defer r.Close()
	defer w.Close()
	_, err = w.Write(unsafe.Slice(dl.At[byte](address, 0), 1))
	return !errors.Is(err, unix.EFAULT)
}

// StreamDevice goes by the stream's context, since cuStreamGetDevice is not allowed during a capture.
func (d *driver) StreamDevice(s Stream) (int, error) {
	q := d.newQuery()
	defer d.queries.Put(q)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := q.call(q.streamContext, uintptr(s), q.result()); err != nil {
		return 0, fmt.Errorf("the stream has no device: pass one that was made on a GPU, or make a GPU current on this thread: %w", err)
	}
	if err := q.call(q.pushContext, q.out); err != nil {
		return 0, err
	}
	handle, err := q.get(q.contextDevice)
	q.try(q.popContext, q.result())
	if err != nil {
		return 0, err
	}
	return slices.IndexFunc(d.devices, func(dev *device) bool { return dev.handle == handle }), nil
}
