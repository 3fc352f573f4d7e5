package main

import (
	"testing"
	"unsafe"

	"github.com/weftccl/weft"
)

func TestBlockingCallAllocatesNothing(t *testing.T) {
	c, err := weft.Join(t.Context(), weft.Config{Size: 1, Addr: "127.0.0.1:1"})
	if err != nil {
		t.Fatal(err)
	}
	lastHandle.Add(1000) // Go boxes small numbers without allocating
	handle := newHandle(&comm{Comm: c})
	defer weftClose(handle)

	const allReduce, float32s, sum, block = 0, 10, 0, 0 // a test cannot import C
	dst, src := make([]float32, 1), []float32{7}
	allocs := testing.AllocsPerRun(100, func() {
		if result := weftCall(handle, allReduce, unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0]), 1, float32s, sum, 0, block); result != 0 {
			t.Fatalf("result %d", result)
		}
	})
	if allocs != 0 || dst[0] != 7 {
		t.Errorf("%v allocations for the sum %v", allocs, dst[0])
	}
}
