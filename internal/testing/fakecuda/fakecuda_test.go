package fakecuda_test

import (
	"errors"
	"runtime/debug"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/dl"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// Package cuda tests what the stand-in has in common with the driver. Here is what it catches.

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func start(t *testing.T, o fakecuda.Options) (*fakecuda.Driver, cuda.GPU, *testgpu.Device) {
	d := fakecuda.Install(t, o)
	app, err := testgpu.Open(0)
	must(t, err)
	g, err := d.Open(0)
	must(t, err)
	must(t, g.Enter())
	t.Cleanup(func() {
		g.Leave()
		must(t, g.Close(), app.Close())
	})
	return d, g, app
}

func TestTheProcessorFaultsOnDeviceMemory(t *testing.T) {
	_, _, app := start(t, fakecuda.Options{})
	address := app.Alloc(8)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault, ok := recover().(interface{ Addr() uintptr }); !ok || fault.Addr() != address {
			t.Error("no fault at the address")
		}
	}()
	t.Log(*dl.At[byte](address, 0))
}

func TestItRefusesMemoryThatTheDeviceCannotReach(t *testing.T) {
	d, g, app := start(t, fakecuda.Options{})
	address := app.Alloc(8)
	wantError(t, g.Copy(0, address, 0, uintptr(unsafe.Pointer(t)), 0, 8, 1), "neither device memory nor pinned")
	wantError(t, g.Copy(0, address, 0, app.Alloc(16), 0, 9, 1), "past the end")

	other, err := testgpu.Open(1)
	must(t, err)
	must(t, g.Launch(0, &ptx.Work{Bytes: 8, To: ptx.Operand{address}, From: []ptx.Operand{{other.Alloc(8)}}}))
	wantError(t, g.Synchronize(0), "has not imported it")
	wantError(t, d.Faults(), "illegal address")
	must(t, other.Close())
}

func TestAFreeAndAFullQueueWaitForAStalledStream(t *testing.T) {
	_, g, app := start(t, fakecuda.Options{Queue: 4})
	address, err := g.Alloc(8)
	must(t, err)
	s := app.NewStream()
	fillQueue := func() (err error) {
		for range 4 {
			err = errors.Join(err, g.Signal(s, address, 1, 0, 0))
		}
		return err
	}
	for _, call := range []func() error{fillQueue, func() error { return g.Free(address) }} {
		release, done := app.Stall(s), make(chan error, 1)
		go func() { done <- call() }()
		time.Sleep(20 * time.Millisecond)
		if len(done) > 0 {
			t.Error("the call did not wait")
		}
		release()
		must(t, <-done)
	}
}

func TestItCountsPeaksAndLeaks(t *testing.T) {
	d, g, app := start(t, fakecuda.Options{})
	app.Alloc(1000)
	a, errA := g.Alloc(100)
	b, errB := g.Alloc(20)
	must(t, errA, errB, g.Free(a))
	if got, want := d.Usage(), (fakecuda.Usage{Device: 20, PeakDevice: 120}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	wantError(t, d.Leaks(), "20 bytes of device memory")
	must(t, g.Free(b))
}

func TestItMisbehavesOnRequest(t *testing.T) {
	d, g, app := start(t, fakecuda.Options{RefuseAlloc: true, RefusePeer: true})
	_, err := g.Alloc(8)
	wantError(t, err, "no room")
	address := app.Alloc(4)
	app.Upload(address, []byte("weft"))
	h, err := g.Export(address)
	must(t, err)
	_, err = g.Import(h)
	wantError(t, err, "not supported")

	d.Set(func(o *fakecuda.Options) { *o = fakecuda.Options{WrongImports: true} })
	imported, err := g.Import(h)
	must(t, err)
	if string(app.Download(imported, 4)) == "weft" {
		t.Error("the import shows the right memory")
	}
	must(t, g.Unimport(imported))
}
