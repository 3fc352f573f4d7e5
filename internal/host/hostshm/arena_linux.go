package hostshm

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/shmem"
)

const readWrite = unix.PROT_READ | unix.PROT_WRITE

func share(pages []byte, fd int, e Extent) error {
	err := mapOver(pages, fd, e.Offset, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
	if err != nil {
		return errors.Join(err, shmem.Release(fd, e.Offset, e.Bytes))
	}
	return nil
}

func unshare(pages []byte) error {
	// Failing that, the memory goes back when the last rank lets go of the file.
	_ = unix.Madvise(pages, unix.MADV_REMOVE)
	return mapOver(pages, -1, 0, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
}

// detach copies pages, one at a time and losing no write, into private memory.
func detach(pages []byte, fd int, offset int64) error {
	return mapOver(pages, fd, offset, unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_POPULATE)
}

func mapExtent(fd int, e Extent) ([]byte, error) {
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil {
		return nil, err
	}
	if e.Bytes > file.Size-e.Offset {
		return nil, fmt.Errorf("the buffer at %+v lies outside the shared file", e)
	}
	return unix.Mmap(fd, e.Offset, int(e.Bytes), readWrite, unix.MAP_SHARED)
}

func unmap(mem []byte) {
	_ = unix.Munmap(mem) // fails only for memory that Mmap did not return
}

// mapOver avoids unix.MmapPtr, whose result checkptr rejects inside the Go heap.
func mapOver(pages []byte, fd int, offset int64, flags uintptr) error {
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(pages)), readWrite, flags, uintptr(fd), uintptr(offset))
	if errno != 0 {
		return errno
	}
	return nil
}
