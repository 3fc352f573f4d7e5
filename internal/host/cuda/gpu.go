package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
)

// gpu is one user's view of a device. It holds the arguments that the driver takes by address.
type gpu struct {
	caller
	driver *driver
	dev    *device

	mode       uint32 // of capture, for the thread outside Enter
	operations [2]memoryOperation
	rows       copy2D
	launcher   ptx.Launcher
	params     *byte
	graph      uintptr
	capture    uint64
}

func (g *gpu) Device() Device { return g.dev.Device }

func (g *gpu) Close() error { return nil }

func (g *gpu) Enter() error {
	runtime.LockOSThread()
	if err := g.call(g.pushContext, g.dev.context); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	g.mode = captureRelaxed
	g.try(g.captureMode, addressOf(&g.mode)) // fails only for an unknown mode
	return nil
}

func (g *gpu) Leave() {
	g.try(g.captureMode, addressOf(&g.mode))
	g.try(g.popContext, g.result())
	runtime.UnlockOSThread()
}

func (g *gpu) Capturing(s Stream) (bool, error) {
	if err := g.owns(s); err != nil {
		return false, err
	}
	return g.capturing(s)
}

func (g *gpu) capturing(s Stream) (bool, error) {
	if err := g.call(g.isCapturing, uintptr(s), g.result()); err != nil {
		return false, err
	}
	if g.out != captureNone && g.out != captureActive {
		return false, errors.New("an earlier error has invalidated the stream's capture")
	}
	return g.out == captureActive, nil
}

func (g *gpu) owns(s Stream) error {
	if err := g.call(g.streamContext, uintptr(s), g.result()); err != nil || g.out == g.dev.context {
		return err
	}
	ordinal, err := g.driver.StreamDevice(s)
	if err != nil || ordinal == g.dev.Ordinal {
		return err
	}
	return fmt.Errorf("the stream belongs to GPU %d, not to GPU %d: pass a stream of the buffers' device", ordinal, g.dev.Ordinal)
}

func (g *gpu) Hold(s Stream, released *atomic.Uint32) (uint64, error) {
	if err := g.call(g.captureInfo, uintptr(s), g.result(), addressOf(&g.capture), addressOf(&g.graph), 0, 0); err != nil {
		return 0, err
	}
	if g.out != captureActive {
		return 0, errors.New("the stream is not being captured")
	}
	// Zeroed memory is a semaphore whose first word is its value. So no Go code runs on the
	// driver's thread, which may outlast the runtime.
	object, err := g.get(g.newObject, addressOf(released), g.semPost, 1, objectNoSync)
	if err != nil {
		return 0, err
	}
	// If this fails the object is left alive, or it would write to the word later.
	return g.capture, g.call(g.retainObject, g.graph, object, 1, objectMove)
}

func (g *gpu) NewStream() (Stream, error) {
	s, err := g.get(g.newStream, streamNonBlocking)
	return Stream(s), err
}

func (g *gpu) Synchronize(s Stream) error { return g.call(g.synchronize, uintptr(s)) }

func (g *gpu) DestroyStream(s Stream) error { return g.call(g.destroyStream, uintptr(s)) }

func (g *gpu) NewEvent() (Event, error) {
	e, err := g.get(g.newEvent, eventNoTiming)
	return Event(e), err
}

func (g *gpu) Record(s Stream, e Event) error {
	flags, err := g.eventFlags(s)
	if err != nil {
		return err
	}
	return g.call(g.record, uintptr(e), uintptr(s), flags)
}

func (g *gpu) Follow(s Stream, e Event) error {
	flags, err := g.eventFlags(s)
	if err != nil {
		return err
	}
	return g.call(g.waitEvent, uintptr(s), uintptr(e), flags)
}

// eventFlags asks for an external event only during a capture, outside which that is an error.
func (g *gpu) eventFlags(s Stream) (uintptr, error) {
	capturing, err := g.capturing(s)
	if capturing {
		return eventExternal, nil
	}
	return 0, err
}

func (g *gpu) Reached(e Event) (bool, error) {
	code := g.try(g.queryEvent, uintptr(e))
	if code == notReady {
		return false, nil
	}
	return code == 0, g.check(g.queryEvent, code)
}

func (g *gpu) DestroyEvent(e Event) error { return g.call(g.destroyEvent, uintptr(e)) }

func (g *gpu) Copy(s Stream, dst uintptr, dstStride int, src uintptr, srcStride, bytes, rows int) error {
	if bytes == 0 {
		return nil
	}
	if rows > 1 && dstStride == bytes && srcStride == bytes {
		bytes, rows = bytes*rows, 1
	}
	if rows > 1 && min(dstStride, srcStride) >= bytes && max(dstStride, srcStride) <= g.dev.maxPitch {
		g.rows = copy2D{
			src:   copySide{memory: memoryUnified, address: src, pitch: uintptr(srcStride)},
			dst:   copySide{memory: memoryUnified, address: dst, pitch: uintptr(dstStride)},
			bytes: uintptr(bytes), rows: uintptr(rows),
		}
		// The driver may refuse a pitch that it did not choose.
		if code := g.try(g.copy2D, addressOf(&g.rows), uintptr(s)); code != invalidValue {
			return g.check(g.copy2D, code)
		}
	}
	for row := range rows {
		if err := g.call(g.copy, dst+uintptr(row*dstStride), src+uintptr(row*srcStride), uintptr(bytes), uintptr(s)); err != nil {
			return err
		}
	}
	return nil
}

func (g *gpu) Signal(s Stream, store uintptr, value uint32, await uintptr, until uint32) error {
	operations := g.operations[:0]
	if store != 0 {
		operations = append(operations, memoryOperation{operation: operationWrite32, address: store, value: uint64(value)})
	}
	if await != 0 {
		operations = append(operations, memoryOperation{operation: operationWait32, address: await, value: uint64(until)})
	}
	if len(operations) == 0 {
		return nil
	}
	return g.call(g.memoryOperations, uintptr(s), uintptr(len(operations)), addressOf(&g.operations), 0)
}

func (g *gpu) Launch(s Stream, w *ptx.Work) error {
	if w.Bytes == 0 {
		return nil
	}
	entry, blocks, threads, params := g.launcher.Prepare(w, g.dev.multiprocessors)
	g.params = &params[0]
	return g.call(g.launch, g.dev.kernels[entry], uintptr(blocks), 1, 1, uintptr(threads), 1, 1, 0, uintptr(s), addressOf(&g.params), 0)
}
