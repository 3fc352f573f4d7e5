// Package testgpu plays the application in tests of GPU calls. One test runs on the
// stand-in driver, and with TESTGPU=real in the environment on the machine's GPUs.
package testgpu

import (
	"cmp"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/testing/fakecuda"
)

// Real reports whether the tests are to run on the machine's GPUs.
func Real() bool { return os.Getenv("TESTGPU") == "real" }

// Streams that share a hardware queue hold each other up, and by default there are only 8.
func init() {
	if Real() {
		_ = os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
	}
}

// Use installs a stand-in for the test and its children, and returns it. On real GPUs it returns nil.
func Use(tb testing.TB) *fakecuda.Driver {
	tb.Helper()
	if !Real() {
		return fakecuda.Install(tb, fakecuda.Options{})
	}
	if _, err := cuda.Load(); err != nil {
		tb.Fatal(err)
	}
	return nil
}

// graphs is what weft never asks of a driver.
type graphs interface {
	BeginCapture(s cuda.Stream) error
	EndCapture(s cuda.Stream) (uintptr, error)
	Replay(graph uintptr, s cuda.Stream) error
	DestroyGraph(graph uintptr) error
}

const (
	bounceBytes = 1 << 20
	gateBytes   = 64 << 10
)

// Device is an application's use of one GPU. It is safe for concurrent use. Its first error
// stops it, and comes back from Err, Synchronize and Close.
type Device struct {
	Ordinal int

	open   func() (cuda.GPU, error)
	graphs graphs

	mu      sync.Mutex
	err     error
	cleanup []func(cuda.GPU) error

	pinned  []byte // the bounce buffer, and then a word for each Stall
	address uintptr
	gates   atomic.Int32
	copying sync.Mutex
	copies  cuda.Stream
}

// Open opens a GPU of the driver that [cuda.Load] returns, counting round if there are fewer.
func Open(ordinal int) (*Device, error) {
	driver, err := cuda.Load()
	if err != nil {
		return nil, err
	}
	devices, err := driver.Devices()
	if err != nil {
		return nil, err
	}
	d := &Device{Ordinal: ordinal % len(devices), graphs: realGraphs{}}
	d.open = func() (cuda.GPU, error) { return driver.Open(d.Ordinal) }
	if fake, ok := driver.(*fakecuda.Driver); ok {
		d.graphs = fake
		d.open = func() (cuda.GPU, error) { return fake.OpenUncounted(d.Ordinal), nil }
	}
	if d.pinned, err = unix.Mmap(-1, 0, bounceBytes+gateBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return nil, err
	}
	d.do(func(g cuda.GPU) (err error) {
		d.address, err = g.Pin(d.pinned)
		return err
	})
	d.atClose(func(g cuda.GPU) error { return cmp.Or(g.Unpin(d.pinned), unix.Munmap(d.pinned)) })
	d.copies = d.NewStream()
	return d, d.Err()
}

// Err returns the first error.
func (d *Device) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.err
}

// enter opens the GPU anew, so that one goroutine may wait for a stream while another goes on.
func (d *Device) enter(f func(cuda.GPU) error) error {
	g, err := d.open()
	if err != nil {
		return err
	}
	defer g.Close()
	if err := g.Enter(); err != nil {
		return err
	}
	defer g.Leave()
	return f(g)
}

func (d *Device) do(f func(cuda.GPU) error) {
	if d.Err() != nil {
		return
	}
	err := d.enter(f)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = cmp.Or(d.err, err)
}

func (d *Device) atClose(f func(cuda.GPU) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cleanup = append(d.cleanup, f)
}

// Close frees the memory and the streams, for which it waits for every stream of the GPU.
func (d *Device) Close() error {
	for _, f := range slices.Backward(d.cleanup) {
		d.do(f)
	}
	d.cleanup = nil
	return d.Err()
}

// Alloc returns device memory, which lasts until Close.
func (d *Device) Alloc(bytes int) (address uintptr) {
	d.do(func(g cuda.GPU) (err error) {
		address, err = g.Alloc(max(bytes, 1))
		return err
	})
	d.atClose(func(g cuda.GPU) error { return g.Free(address) })
	return address
}

// HostAlloc returns host memory, which lasts until Close.
func (d *Device) HostAlloc(bytes int) []byte {
	memory, err := fakecuda.MapPrivate(bytes)
	if err != nil {
		return make([]byte, bytes)
	}
	d.atClose(func(cuda.GPU) error { return unix.Munmap(memory) })
	return memory
}

// NewStream returns a stream, which lasts until Close.
func (d *Device) NewStream() (s cuda.Stream) {
	d.do(func(g cuda.GPU) (err error) {
		s, err = g.NewStream()
		return err
	})
	d.atClose(func(g cuda.GPU) error { return g.DestroyStream(s) })
	return s
}

// Upload copies to the device now, without waiting for any of the test's streams.
func (d *Device) Upload(address uintptr, data []byte) {
	d.inPieces(data, func(g cuda.GPU, offset uintptr, piece []byte) error {
		copy(d.pinned, piece)
		return cmp.Or(g.Copy(d.copies, address+offset, 0, d.address, 0, len(piece), 1), g.Synchronize(d.copies))
	})
}

// Download copies from the device now, without waiting for any of the test's streams.
func (d *Device) Download(address uintptr, bytes int) []byte {
	return d.DownloadInto(make([]byte, bytes), address)
}

// DownloadInto is Download into data, which it returns.
func (d *Device) DownloadInto(data []byte, address uintptr) []byte {
	d.inPieces(data, func(g cuda.GPU, offset uintptr, piece []byte) error {
		err := cmp.Or(g.Copy(d.copies, d.address, 0, address+offset, 0, len(piece), 1), g.Synchronize(d.copies))
		copy(piece, d.pinned)
		return err
	})
	return data
}

func (d *Device) inPieces(data []byte, move func(g cuda.GPU, offset uintptr, piece []byte) error) {
	d.copying.Lock()
	defer d.copying.Unlock()
	for offset := 0; offset < len(data); offset += bounceBytes {
		d.do(func(g cuda.GPU) error {
			return move(g, uintptr(offset), data[offset:min(offset+bounceBytes, len(data))])
		})
	}
}

// Copy enqueues a copy within the device: the application's own work, before or after a call.
func (d *Device) Copy(s cuda.Stream, dst, src uintptr, bytes int) {
	d.do(func(g cuda.GPU) error { return g.Copy(s, dst, 0, src, 0, bytes, 1) })
}

// Stall holds up a stream's later work until release is called, which must be before Close.
func (d *Device) Stall(s cuda.Stream) (release func()) {
	offset := bounceBytes + 4*int(d.gates.Add(1))
	gate := (*atomic.Uint32)(unsafe.Pointer(&d.pinned[offset]))
	d.do(func(g cuda.GPU) error { return g.Signal(s, 0, 0, d.address+uintptr(offset), 1) })
	return sync.OnceFunc(func() { gate.Store(1) })
}

// Delay holds up a stream's later work for some time from now.
func (d *Device) Delay(s cuda.Stream, by time.Duration) { time.AfterFunc(by, d.Stall(s)) }

// Idle reports whether a stream does all its work within some time.
func (d *Device) Idle(s cuda.Stream, within time.Duration) (idle bool) {
	d.do(func(g cuda.GPU) error {
		e, err := g.NewEvent()
		if err != nil {
			return err
		}
		err = g.Record(s, e)
		for start := time.Now(); err == nil && !idle && time.Since(start) < within; time.Sleep(100 * time.Microsecond) {
			idle, err = g.Reached(e)
		}
		return cmp.Or(err, g.DestroyEvent(e))
	})
	return idle
}

// Synchronize waits for a stream.
func (d *Device) Synchronize(s cuda.Stream) error {
	d.do(func(g cuda.GPU) error { return g.Synchronize(s) })
	return d.Err()
}

// Graph is captured work.
type Graph uintptr

// Capture makes a graph of what enqueue puts on s, in the strict mode that PyTorch uses.
// The graph is to be destroyed even if enqueue failed.
func (d *Device) Capture(s cuda.Stream, enqueue func() error) (Graph, error) {
	runtime.LockOSThread() // a capture ends on the thread that began it
	defer runtime.UnlockOSThread()
	d.do(func(cuda.GPU) error { return d.graphs.BeginCapture(s) })
	if err := d.Err(); err != nil {
		return 0, err
	}
	var graph uintptr
	err := enqueue()
	d.do(func(cuda.GPU) (err error) {
		graph, err = d.graphs.EndCapture(s)
		return err
	})
	return Graph(graph), cmp.Or(err, d.Err())
}

// Replay enqueues a graph.
func (d *Device) Replay(graph Graph, s cuda.Stream) {
	d.do(func(cuda.GPU) error { return d.graphs.Replay(uintptr(graph), s) })
}

// Destroy frees a graph, once it has stopped running.
func (d *Device) Destroy(graph Graph) {
	d.do(func(cuda.GPU) error { return d.graphs.DestroyGraph(uintptr(graph)) })
}
