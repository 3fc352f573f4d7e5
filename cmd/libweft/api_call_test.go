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

	const float32s, block = 10, 0 // a test cannot import C
	dst, src := make([]float32, 1), []float32{7}
	sum := struct {
		kind, elem, op, root int32
		dst, src             *float32
		count                int
		_                    [10]int64
	}{elem: float32s, dst: &dst[0], src: &src[0], count: 1}
	allocs := testing.AllocsPerRun(100, func() {
		if result := weftBatch(handle, unsafe.Pointer(&sum), 1, block); result != 0 {
			t.Fatalf("result %d", result)
		}
	})
	if allocs != 0 || dst[0] != 7 {
		t.Errorf("%v allocations for the sum %v", allocs, dst[0])
	}
}
