package cuda_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// These tests hold the real driver and the stand-in to the same contract.

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"import": testrank.WithParam(doubleImported)})
}

const (
	patience = 10 * time.Second
	moment   = 20 * time.Millisecond

	pinnedBytes = 64 << 10
)

// rig is an entered GPU with a stream and pinned shared memory.
type rig struct {
	testing.TB
	cuda.GPU
	driver cuda.Driver
	app    *testgpu.Device
	s      cuda.Stream
	host   []byte
	pinned uintptr
}

func newRig(tb testing.TB) *rig {
	testgpu.Use(tb)
	r := &rig{TB: tb}
	var err error
	r.driver, err = cuda.Load()
	r.must(err)
	r.GPU, err = r.driver.Open(0)
	r.must(err)
	r.app, err = testgpu.Open(0)
	r.must(err)
	r.s = r.app.NewStream()
	segment, err := shmem.Create(pinnedBytes)
	r.must(err)
	r.host = segment.Mem
	r.must(r.Enter())
	r.pinned, err = r.Pin(r.host)
	r.must(err)
	tb.Cleanup(func() {
		for i := range 64 { // a test that failed may have left a stream waiting
			r.word(i).Store(1 << 30)
		}
		err := r.Unpin(r.host)
		r.Leave()
		r.must(errors.Join(err, r.Close(), r.app.Close(), segment.Close()))
	})
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) word(i int) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.host[32*i])) }

func (r *rig) wordAddress(i int) uintptr { return r.pinned + 32*uintptr(i) }

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for start := time.Now(); !holds(); time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > patience {
			r.Fatalf("never happened: %s", what)
		}
	}
}

func (r *rig) reached(e cuda.Event) bool {
	r.Helper()
	reached, err := r.Reached(e)
	r.must(err)
	return reached
}

func (r *rig) newEvent() cuda.Event {
	e, err := r.NewEvent()
	r.must(err)
	r.Cleanup(func() { r.must(r.DestroyEvent(e)) })
	return e
}

func (r *rig) upload(data []byte) uintptr {
	address := r.app.Alloc(len(data))
	r.app.Upload(address, data)
	return address
}

func (r *rig) holds(address uintptr, want []byte) {
	r.Helper()
	r.must(r.Synchronize(r.s))
	if got := r.app.Download(address, len(want)); !bytes.Equal(got, want) {
		r.Errorf("the device holds %.32x, want %.32x (%v)", got, want, r.app.Err())
	}
}

func words(values ...uint32) []byte {
	data, _ := binary.Append(nil, binary.NativeEndian, values)
	return data
}

func add(to, a, b uintptr, bytes int) *ptx.Work {
	return &ptx.Work{Routine: ptx.Fold, Type: reduce.Uint32, Op: reduce.Sum, Bytes: bytes, To: ptx.Operand{to}, From: []ptx.Operand{{a}, {b}}}
}

func wantError(tb testing.TB, err error, text string) {
	tb.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		tb.Errorf("got the error %v, want one with %q", err, text)
	}
}

func TestDriverDescribesItsDevices(t *testing.T) {
	r := newRig(t)
	devices, err := r.driver.Devices()
	r.must(err)
	t.Logf("CUDA %s: %+v", cuda.VersionString(r.driver.Version()), devices)
	if d := devices[0]; d != r.Device() || d.Name == "" || len(d.BusID) != len("0000:3b:00.0") || d.Bytes < 1<<30 || d.UUID == [16]byte{} {
		t.Errorf("device 0 is %+v", d)
	}
	if !r.driver.CanAccess(0, 0) || r.driver.CanAccess(0, len(devices)) {
		t.Error("a device must reach itself, and none that is missing")
	}
	_, err = r.driver.Open(len(devices))
	wantError(t, err, "there is no GPU")
	if ordinal, err := r.driver.StreamDevice(r.s); ordinal != 0 || err != nil {
		t.Errorf("the stream is on GPU %d: %v", ordinal, err)
	}
	if capturing, err := r.Capturing(0); capturing || err != nil {
		t.Errorf("the default stream: capturing %v, %v", capturing, err)
	}
}

func TestDriverRefusesAStreamOfAnotherDevice(t *testing.T) {
	r := newRig(t)
	other, err := testgpu.Open(1)
	r.must(err)
	defer other.Close()
	if other.Ordinal == 0 {
		t.Skip("needs two GPUs")
	}
	_, err = r.Capturing(other.NewStream())
	wantError(t, err, "belongs to GPU 1")
}

func TestDriverLocatesMemory(t *testing.T) {
	r := newRig(t)
	const size = 2 << 20
	address := r.app.Alloc(size)
	// The rig keeps its own thread, so this one has no context.
	testrank.Each(1, func(int) {
		if ordinal, err := r.driver.Locate(address+8, size-8); ordinal != 0 || err != nil {
			t.Errorf("device memory is on GPU %d: %v", ordinal, err)
		}
		_, err := r.driver.Locate(address+8, size-7)
		wantError(t, err, "past the end")
		_, err = r.driver.Locate(uintptr(unsafe.Pointer(&r.host[0])), 8)
		wantError(t, err, "is pinned host memory")
		_, err = r.driver.Locate(uintptr(unsafe.Pointer(r)), 8)
		wantError(t, err, "is host memory")
	})
}

func TestDriverSignalsInStreamOrder(t *testing.T) {
	r := newRig(t)
	address := r.upload(words(7, 8))
	e := r.newEvent()
	if !r.reached(e) {
		t.Error("an event that was never recorded is not reached")
	}
	r.must(r.Copy(r.s, r.pinned+4096, 0, address, 0, 8, 1))
	r.must(r.Signal(r.s, r.wordAddress(0), 5, r.wordAddress(1), 3))
	r.must(r.Copy(r.s, address, 0, r.pinned+4096, 0, 8, 1))
	r.must(r.Record(r.s, e))
	follower := r.app.NewStream()
	r.must(r.Follow(follower, e))
	r.must(r.Signal(follower, r.wordAddress(2), 1, 0, 0))

	r.eventually("the store", func() bool { return r.word(0).Load() == 5 })
	if got := r.host[4096:][:8]; !bytes.Equal(got, words(7, 8)) {
		t.Errorf("the store came before the copy: %x", got)
	}
	r.word(1).Store(2)
	time.Sleep(moment)
	if r.reached(e) || r.word(2).Load() != 0 {
		t.Error("a stream did not wait")
	}
	copy(r.host[4096:], words(9, 10))
	r.word(1).Store(4)
	r.eventually("the follower's store", func() bool { return r.word(2).Load() == 1 })
	r.holds(address, words(9, 10))
}

func TestDriverCopiesRows(t *testing.T) {
	r := newRig(t)
	source := make([]byte, 4096)
	for i := range source {
		source[i] = byte(i%251 + 1)
	}
	src := r.upload(source)
	copy(r.host[4096:], source)
	for _, c := range []struct{ dstStride, srcStride, bytes, rows int }{{512, 1024, 100, 3}, {13, 7, 5, 9}, {8, 8, 8, 4}, {16, 0, 16, 3}, {1<<31 + 8, 8, 8, 2}} {
		dst := r.app.Alloc(c.dstStride*c.rows + 2)
		for _, from := range []uintptr{src, r.pinned + 4096} {
			enqueue := func() error { return r.Copy(r.s, dst+1, c.dstStride, from+3, c.srcStride, c.bytes, c.rows) }
			graph, err := r.app.Capture(r.s, enqueue)
			r.must(err)
			for _, run := range []func(){func() { r.must(enqueue()) }, func() { r.app.Replay(graph, r.s) }} {
				for row := range c.rows {
					r.app.Upload(dst+1+uintptr(row*c.dstStride), make([]byte, c.bytes))
				}
				run()
				for row := range c.rows {
					r.holds(dst+1+uintptr(row*c.dstStride), source[3+row*c.srcStride:][:c.bytes])
				}
			}
			r.app.Destroy(graph)
		}
	}
}

func TestDriverLaunchesOnDeviceAndPinnedMemory(t *testing.T) {
	r := newRig(t)
	address := r.upload(words(1, 2, 3))
	copy(r.host[4096:], words(10, 20, 30))
	r.must(r.Launch(r.s, add(address, address, r.pinned+4096, 12)))
	r.holds(address, words(11, 22, 33))
}

func TestDriverReplaysAndReleasesAGraph(t *testing.T) {
	r := newRig(t)
	sum, one := r.upload(words(0)), r.upload(words(1))
	before, after := r.newEvent(), r.newEvent()
	graph, err := r.app.Capture(r.s, func() error {
		if capturing, err := r.Capturing(r.s); !capturing {
			return fmt.Errorf("not capturing: %w", err)
		}
		// What a communicator's first call does, if that is captured.
		staging, err := r.Alloc(1 << 20)
		r.must(err)
		r.Cleanup(func() { r.must(r.Free(staging)) })
		page, err := shmem.Create(os.Getpagesize())
		r.must(err)
		_, err = r.Pin(page.Mem)
		r.must(err)
		r.Cleanup(func() { r.must(cmp.Or(r.Unpin(page.Mem), page.Close())) })
		own, err := r.NewStream()
		r.must(err)
		r.must(cmp.Or(r.Copy(own, staging, 0, one, 0, 4, 1), r.Synchronize(own), r.DestroyStream(own)))
		_, err = r.driver.Locate(sum, 4)
		r.must(err)
		capture, err := r.Hold(r.s, r.word(0))
		if err == nil && capture == 0 {
			err = errors.New("the capture has no number")
		}
		return errors.Join(err, r.Follow(r.s, before), r.Launch(r.s, add(sum, sum, staging, 4)),
			r.Signal(r.s, r.wordAddress(1), 1, r.wordAddress(2), 1), r.Record(r.s, after))
	})
	r.must(err)
	r.holds(sum, words(0))

	other := r.app.NewStream()
	release := r.app.Stall(other)
	defer release()
	r.must(r.Record(other, before))
	r.app.Replay(graph, r.s)
	r.app.Replay(graph, r.s)
	r.app.Destroy(graph)
	time.Sleep(moment)
	if r.word(1).Load() != 0 {
		t.Error("the graph did not follow the event")
	}
	release()
	r.eventually("the graph's store", func() bool { return r.word(1).Load() == 1 })
	time.Sleep(moment)
	if r.reached(after) || r.word(0).Load() != 0 {
		t.Errorf("while the graph waits, its event is reached (%v) or it is released (%d)", r.reached(after), r.word(0).Load())
	}
	r.word(2).Store(1)
	r.holds(sum, words(2))
	r.eventually("the release", func() bool { return r.word(0).Load() == 1 && r.reached(after) })
}

func TestDriverKeepsAnImportOfThisProcessAfterTheFree(t *testing.T) {
	r := newRig(t)
	address, err := r.Alloc(8)
	r.must(err)
	r.app.Upload(address, words(3, 4))
	h, err := r.Export(address)
	r.must(err)
	imported, err := r.Import(h)
	r.must(err)
	r.must(r.Free(address))
	r.must(r.Launch(r.s, add(imported, imported, imported, 8)))
	r.holds(imported, words(6, 8))
	r.must(r.Unimport(imported))
	if _, err := r.driver.Locate(imported, 8); err == nil {
		t.Error("the memory outlived its last user")
	}
}

func doubleImported(h cuda.Handle) error {
	driver, err := cuda.Load()
	if err != nil {
		return err
	}
	g, err := driver.Open(0)
	if err != nil {
		return err
	}
	if err := g.Enter(); err != nil {
		return err
	}
	defer g.Leave()
	address, err := g.Import(h)
	if err != nil {
		return err
	}
	return errors.Join(g.Launch(0, add(address, address, address, 8)), g.Synchronize(0), g.Unimport(address))
}

func TestDriverSharesMemoryWithAnotherProcess(t *testing.T) {
	r := newRig(t)
	address := r.upload(words(3, 4))
	h, err := r.Export(address)
	r.must(err)
	argv := testrank.Argv(t, "import", testrank.Param(t, h))
	if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	r.holds(address, words(6, 8))
}

func TestDriverExportsADMABufIfItOffersOne(t *testing.T) {
	r := newRig(t)
	fd, err := r.DMABuf(r.app.Alloc(1<<20), 1<<20)
	if (err == nil) != r.Device().DMABuf {
		t.Errorf("it offers one: %v; the export: %v", r.Device().DMABuf, err)
	}
	if err == nil {
		r.must(unix.Close(fd))
	}
}

// enqueueSmallCall does what the engine does for one.
func (r *rig) enqueueSmallCall(address uintptr) {
	r.Leave()
	err := r.Enter()
	_, streamErr := r.Capturing(r.s)
	_, inErr := r.driver.Locate(address, 64)
	_, outErr := r.driver.Locate(address+64, 64)
	err = cmp.Or(err, streamErr, inErr, outErr,
		r.Signal(r.s, 0, 0, r.wordAddress(0), 0), r.Copy(r.s, r.pinned+4096, 0, address, 0, 64, 1),
		r.Signal(r.s, r.wordAddress(0), 1, r.wordAddress(0), 1), r.Copy(r.s, address+64, 0, r.pinned+4096, 0, 64, 1),
		r.Signal(r.s, r.wordAddress(1), 1, 0, 0))
	if err != nil {
		r.Fatal(err)
	}
}

func TestDriverEnqueuesWithoutAllocating(t *testing.T) {
	r := newRig(t)
	address := r.app.Alloc(128)
	work, e := add(address, address, address+64, 64), r.newEvent()
	allocations := testing.AllocsPerRun(50, func() {
		r.enqueueSmallCall(address)
		if err := cmp.Or(r.Launch(r.s, work), r.Record(r.s, e), r.Follow(r.s, e)); err != nil {
			t.Fatal(err)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations a call", allocations)
	}
}

func BenchmarkEnqueue(b *testing.B) {
	r := newRig(b)
	address := r.app.Alloc(128)
	for i := 0; b.Loop(); i++ {
		r.enqueueSmallCall(address)
		if i%32 == 31 { // before the queue fills
			b.StopTimer()
			r.must(r.Synchronize(r.s))
			b.StartTimer()
		}
	}
}
