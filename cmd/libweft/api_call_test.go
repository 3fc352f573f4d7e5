package main

import (
	"bytes"
	"testing"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// A test cannot import C, so these follow weft.h.
const float32s, cudaMemory, block, start = 10, 1, 0, 1

type cCall struct {
	kind, elem, op, root int32
	dst, src             uintptr
	count                int
	_                    [4]int64
	memory               int64
	stream               uintptr
	_                    [4]int64
}

func alone(t *testing.T) *comm {
	t.Helper()
	c, err := weft.Join(t.Context(), weft.Config{Size: 1, Addr: "127.0.0.1:1"})
	if err != nil {
		t.Fatal(err)
	}
	return &comm{Comm: c}
}

// onHost is an output and an input, which do not move.
var onHost = [2]float32{1: 7}

func TestBlockingCallAllocatesNothing(t *testing.T) {
	lastHandle.Add(1000) // Go boxes small numbers without allocating
	handle := newHandle(alone(t))
	defer weftClose(handle)

	sum := cCall{elem: float32s, dst: uintptr(unsafe.Pointer(&onHost[0])), src: uintptr(unsafe.Pointer(&onHost[1])), count: 1}
	allocs := testing.AllocsPerRun(100, func() {
		if result := weftBatch(handle, unsafe.Pointer(&sum), 1, block); result != 0 {
			t.Fatalf("result %d", result)
		}
	})
	if allocs != 0 || onHost[0] != 7 {
		t.Errorf("%v allocations for the sum %v", allocs, onHost[0])
	}
}

func TestCallsOnCUDAMemory(t *testing.T) {
	testgpu.Use(t)
	gpu, err := testgpu.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	defer gpu.Close()
	c := alone(t)
	handle := newHandle(c)
	defer weftClose(handle)

	at, stream := gpu.Alloc(8), gpu.NewStream()
	sum := cCall{elem: float32s, dst: at, src: at + 4, count: 1, memory: cudaMemory, stream: uintptr(stream)}
	for name, change := range map[string]func(*cCall){
		"a host pointer":            func(c *cCall) { c.src = uintptr(unsafe.Pointer(&onHost[1])) },
		"host memory with a stream": func(c *cCall) { c.memory = 0 },
		"an unknown memory":         func(c *cCall) { c.memory = 2 },
	} {
		bad := sum
		change(&bad)
		if weftBatch(handle, unsafe.Pointer(&bad), 1, block) == 0 {
			t.Errorf("%s was taken", name)
		}
	}
	if result := weftWait(weftBatch(handle, unsafe.Pointer(&sum), 1, start), 60); result != 0 {
		t.Fatalf("a started call gave %d", result)
	}

	// The input comes only after the call has returned.
	release := gpu.Stall(stream)
	enqueued := weftBatch(handle, unsafe.Pointer(&sum), 1, block)
	gpu.Upload(at+4, []byte{1, 2, 3, 4})
	release()
	if err := gpu.Synchronize(stream); err != nil || enqueued != 0 || weftError(handle) != 0 || !bytes.Equal(gpu.Download(at, 4), []byte{1, 2, 3, 4}) {
		t.Errorf("%v, %d and %v, with the output %v", err, enqueued, c.Err(), gpu.Download(at, 4))
	}

	release = gpu.Stall(stream)
	open := weftBatch(handle, unsafe.Pointer(&sum), 1, start)
	weftCancel(open)
	ended := weftWait(open, 60)
	release()
	if err := gpu.Synchronize(stream); err != nil || ended == 0 || weftError(handle) == 0 {
		t.Errorf("a cancelled call gave %v, %d and %v", err, ended, c.Err())
	}
}
