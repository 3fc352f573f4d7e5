package device

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/shmem"
)

// Memory is some that weft owns and the GPU reaches.
type Memory struct {
	Host    []byte
	Address uintptr
	OnGPU   bool // it is the device's own, so Host is for adapters alone
}

// Slice returns a part of m.
func (m Memory) Slice(from, bytes int) Memory {
	return Memory{m.Host[from : from+bytes], m.Address + uintptr(from), m.OnGPU}
}

func onGPU(address uintptr, bytes int) Memory { return Memory{At(address, bytes), address, true} }

// At returns device memory as a slice, which the processor must not touch.
func At(address uintptr, bytes int) []byte {
	return unsafe.Slice((*byte)(*(*unsafe.Pointer)(unsafe.Pointer(&address))), bytes)
}

// pinned returns zeroed, pinned memory. It is mapped a second time just after itself, so
// that the host can read and write across its end.
func (d *Device) pinned(bytes int) (Memory, error) {
	bytes = roundUp(bytes, unix.Getpagesize())
	segment, err := shmem.Create(bytes)
	if err != nil {
		return Memory{}, fmt.Errorf("no room for the GPU's staging buffers: %w", err)
	}
	twice, err := mapTwice(segment.FD(), bytes)
	if err = errors.Join(err, segment.Close()); err != nil {
		return Memory{}, fmt.Errorf("mapping the GPU's staging buffers: %w", err)
	}
	address, err := d.Pin(twice[:bytes])
	if err != nil {
		return Memory{}, errors.Join(err, unix.Munmap(twice))
	}
	d.OnFree(func() error { return errors.Join(d.Unpin(twice[:bytes]), unix.Munmap(twice)) })
	return Memory{Host: twice[:bytes], Address: address}, nil
}

func mapTwice(fd, bytes int) ([]byte, error) {
	const readWrite = unix.PROT_READ | unix.PROT_WRITE
	twice, err := unix.Mmap(fd, 0, 2*bytes, readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	if _, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&twice[bytes]), uintptr(bytes), readWrite, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		return nil, errors.Join(err, unix.Munmap(twice))
	}
	return twice, nil
}

// Ring is the memory that a caller's buffers pass through.
type Ring struct {
	In, Out Memory // from the GPU, and to it
}

// PinRing gives a ring so many bytes each way, where it has none yet.
func (d *Device) PinRing(r *Ring, bytes int) (err error) {
	for _, half := range [...]*Memory{&r.In, &r.Out} {
		if half.Host == nil && err == nil {
			*half, err = d.pinned(bytes)
		}
	}
	return err
}

// Poison makes what a released stream copies to its caller bytes of 0xFF, which is NaN in every float.
func (r *Ring) Poison() {
	out := r.Out.Host
	if len(out) == 0 {
		return
	}
	out[0] = 0xFF
	for filled := 1; filled < len(out); filled *= 2 {
		copy(out[filled:], out[:filled])
	}
}

func roundUp(n, to int) int { return ceilDiv(n, to) * to }
func ceilDiv(a, b int) int  { return (a + b - 1) / b }
