package fakecuda

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

// AdapterMemory is device memory for tests of a transport, with no driver. It maps one file twice.
// Any access through m.Buf faults; view shows the same bytes. The file stands for the dma-buf,
// and m.Buf starts one page into it.
func AdapterMemory(tb testing.TB, size int) (m transport.GPUMemory, view []byte) {
	tb.Helper()
	check := func(err error) {
		if err != nil {
			tb.Helper()
			tb.Fatalf("making GPU memory: %v", err)
		}
	}
	fd, err := unix.MemfdCreate("fakecuda", unix.MFD_CLOEXEC)
	check(err)
	tb.Cleanup(func() { _ = unix.Close(fd) })
	page := unix.Getpagesize()
	check(unix.Ftruncate(fd, int64(size+2*page)))
	mapAs := func(protection int) []byte {
		mapping, err := unix.Mmap(fd, int64(page), size, protection, unix.MAP_SHARED)
		check(err)
		tb.Cleanup(func() { _ = unix.Munmap(mapping) })
		return mapping
	}
	m = transport.GPUMemory{Buf: mapAs(unix.PROT_NONE), Exported: true, FD: fd, Offset: uint64(page)}
	return m, mapAs(unix.PROT_READ | unix.PROT_WRITE)
}

// AdapterGPU gives [AdapterMemory] to package transporttest.
type AdapterGPU struct{}

// AllocGPU is AdapterMemory.
func (AdapterGPU) AllocGPU(tb testing.TB, size int) (m transport.GPUMemory, view []byte) {
	tb.Helper()
	return AdapterMemory(tb, size)
}
