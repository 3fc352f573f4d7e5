package cuda_test

import (
	"errors"
	"testing"
	"unsafe"

	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// These tests are of what only NVIDIA's driver has.

func newRealRig(t *testing.T) *rig {
	if !testgpu.Real() {
		t.Skip("needs a GPU, and TESTGPU=real")
	}
	return newRig(t)
}

func (r *rig) locates(address uintptr, bytes int) {
	r.Helper()
	if ordinal, err := r.driver.Locate(address, bytes); ordinal != 0 || err != nil {
		r.Errorf("%d bytes from %#x are on GPU %d: %v", bytes, address, ordinal, err)
	}
}

func TestRealDriverLocatesPooledAndManagedMemory(t *testing.T) {
	r := newRealRig(t)
	const size, attachGlobal = 3 << 20, 1
	var pooled, managed uintptr
	r.must(testgpu.Call("cuMemAllocAsync", uintptr(unsafe.Pointer(&pooled)), size, uintptr(r.s)))
	r.locates(pooled, size)
	r.must(testgpu.Call("cuMemFreeAsync", pooled, uintptr(r.s)))
	r.must(testgpu.Call("cuMemAllocManaged", uintptr(unsafe.Pointer(&managed)), size, attachGlobal))
	r.locates(managed+8, size-8)
	r.must(testgpu.Call("cuMemFree_v2", managed))
}

func TestRealDriverLocatesWhatAGraphAllocates(t *testing.T) {
	r := newRealRig(t)
	const size = 3 << 20
	graph, err := r.app.Capture(r.s, func() error {
		var address uintptr
		r.must(testgpu.Call("cuMemAllocAsync", uintptr(unsafe.Pointer(&address)), size, uintptr(r.s)))
		ordinal, err := r.driver.Locate(address, size)
		t.Logf("on GPU %d: %v", ordinal, err)
		if err != nil && !errors.Is(err, cuda.ErrUnmapped) {
			t.Error(err)
		}
		return testgpu.Call("cuMemFreeAsync", address, uintptr(r.s))
	})
	r.must(err)
	r.app.Destroy(graph)
}

// PyTorch's expandable segments are made like this.
func TestRealDriverTakesARangeOverSeveralMappings(t *testing.T) {
	r := newRealRig(t)
	const page = 2 << 20
	var base uintptr
	r.must(testgpu.Call("cuMemAddressReserve", uintptr(unsafe.Pointer(&base)), 8*page, 0, 0, 0))
	properties := [8]uint32{0: 1, 2: 1} // pinned, on device 0
	access := [3]uint32{1, 0, 3}        // device 0 reads and writes
	for i := range uintptr(3) {
		var handle uintptr
		r.must(testgpu.Call("cuMemCreate", uintptr(unsafe.Pointer(&handle)), page, uintptr(unsafe.Pointer(&properties)), 0))
		r.must(testgpu.Call("cuMemMap", base+i*page, page, 0, handle, 0))
		r.must(testgpu.Call("cuMemRelease", handle))
	}
	r.must(testgpu.Call("cuMemSetAccess", base, 3*page, uintptr(unsafe.Pointer(&access)), 1))
	r.locates(base+8, 3*page-8)
	_, err := r.driver.Locate(base+8, 3*page)
	wantError(t, err, "past the end")
	r.must(r.Copy(r.s, base+page-4, page, r.upload(words(1, 2, 3, 4)), 8, 8, 2))
	r.holds(base+2*page-4, words(3, 4))
	r.must(testgpu.Call("cuMemUnmap", base, 3*page))
	r.must(testgpu.Call("cuMemAddressFree", base, 8*page))
}

func TestRealDriverSaysWhenThereIsNoRoom(t *testing.T) {
	r := newRealRig(t)
	_, err := r.Alloc(2 * int(r.Device().Bytes))
	wantError(t, err, "has no room")
	_, err = r.Pin(r.host)
	wantError(t, err, "cannot pin")
}
