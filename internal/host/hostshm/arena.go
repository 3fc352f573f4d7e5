package hostshm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/shmem"
)

// Arena gives out buffers that the region's other ranks can map. They lie in the
// region's own sparse file, after it. Offsets are never reused, so that a peer's old
// mapping cannot show a newer buffer.
type Arena struct {
	mu      sync.Mutex
	fd      int // -1 once closed
	start   int64
	used    *atomic.Int64 // by all the ranks
	buffers []*Buffer

	views []view // other ranks' buffers, the latest used last; for the driver alone
}

// ErrFull says that the file may not grow so far.
var ErrFull = errors.New("shared memory has reached the limit on file size (ulimit -f)")

// maxViews bounds the mappings kept of other local ranks' buffers.
const maxViews = 1024

// Extent is a buffer's place in the file.
type Extent struct{ Offset, Bytes int64 }

// Location is some bytes of a buffer. The zero value is nowhere.
type Location struct {
	Extent
	Within int64
}

type view struct {
	Extent
	mem []byte
}

// Buffer is shared memory laid over a piece of the Go heap. Freeing it puts
// private pages back, so a slice kept past Close can never fault.
type Buffer struct {
	Mem []byte

	// BeforeRemap, if set, is called before any of these bytes get other pages.
	BeforeRemap func([]byte) error

	arena  *Arena
	extent Extent
	pages  []byte
}

// live keeps the collector from reusing pages that are still shared.
var live sync.Map

func newArena(fd, regionBytes int, used *atomic.Int64) *Arena {
	return &Arena{fd: fd, start: int64(roundUp(regionBytes, os.Getpagesize())), used: used}
}

// Alloc returns a zeroed buffer of at least one byte.
func (a *Arena) Alloc(bytes int) (*Buffer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	extent, err := a.reserve(bytes)
	if err != nil {
		return nil, err
	}
	pageSize := os.Getpagesize()
	heap := Uncleared(int(extent.Bytes) + pageSize)
	skip := -int(uintptr(unsafe.Pointer(&heap[0]))) & (pageSize - 1)
	b := &Buffer{arena: a, extent: extent, pages: heap[skip:][:extent.Bytes]}
	if err := share(b.pages, a.fd, extent); err != nil {
		return nil, fmt.Errorf("mapping %d bytes of shared memory: %w", bytes, err)
	}
	b.Mem = b.pages[:bytes:bytes]
	live.Store(b, nil)
	a.buffers = append(a.buffers, b)
	return b, nil
}

func (a *Arena) reserve(bytes int) (Extent, error) {
	if a.fd < 0 {
		return Extent{}, os.ErrClosed
	}
	size := int64(roundUp(bytes, os.Getpagesize()))
	extent := Extent{a.start + a.used.Add(size) - size, size}
	if extent.Offset < a.start || extent.Offset > shmem.MaxFileSize()-size {
		return Extent{}, ErrFull
	}
	if err := shmem.Reserve(a.fd, extent.Offset, extent.Bytes); err != nil {
		return Extent{}, fmt.Errorf("reserving %d bytes of shared memory: %w", bytes, err)
	}
	return extent, nil
}

// Reserve returns the offset of zeroed memory that lasts as long as the file.
func (a *Arena) Reserve(bytes int) (offset int64, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	extent, err := a.reserve(bytes)
	return extent.Offset, err
}

// Attach maps what any local rank has reserved. The mapping outlives the arena.
func (a *Arena) Attach(offset int64, bytes int) (memory []byte, detach func(), err error) {
	if offset < a.start {
		return nil, func() {}, fmt.Errorf("no memory is reserved at %d", offset)
	}
	memory, err = mapExtent(a.fd, Extent{offset, int64(bytes)})
	return memory, func() { unmap(memory) }, err
}

// Close gives the memory back. Mem then reads as zeros.
func (b *Buffer) Close() error {
	b.arena.mu.Lock()
	defer b.arena.mu.Unlock()
	if _, ok := live.Load(b); !ok {
		return nil
	}
	b.arena.buffers = slices.DeleteFunc(b.arena.buffers, func(other *Buffer) bool { return other == b })
	if err := errors.Join(b.beforeRemap(b.pages), unshare(b.pages)); err != nil {
		return fmt.Errorf("freeing shared memory: %w", err)
	}
	live.Delete(b)
	return nil
}

// Locate finds the buffer that holds the given bytes, if one does.
func (a *Arena) Locate(p unsafe.Pointer, bytes int) Location {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, b := range a.buffers {
		within := uintptr(p) - uintptr(unsafe.Pointer(&b.Mem[0]))
		if bytes <= len(b.Mem) && within <= uintptr(len(b.Mem)-bytes) {
			return Location{b.extent, int64(within)}
		}
	}
	return Location{}
}

// Detach takes the pages of some located bytes away from the peers, contents intact.
// Those still in a call that this rank has left go on with the old pages: they
// neither see what the caller now writes, nor write over it. The buffer's other
// pages stay, since another communicator's adapter may be writing to them.
func (a *Arena) Detach(at Location, bytes int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.buffers, func(b *Buffer) bool { return b.extent == at.Extent })
	if i < 0 {
		return nil
	}
	b := a.buffers[i]
	first := int(at.Within) &^ (os.Getpagesize() - 1)
	pages := b.pages[first:roundUp(int(at.Within)+bytes, os.Getpagesize())]
	return errors.Join(b.beforeRemap(pages), detach(pages, a.fd, at.Offset+int64(first)))
}

func (b *Buffer) beforeRemap(pages []byte) error {
	if b.BeforeRemap == nil {
		return nil
	}
	return b.BeforeRemap(pages)
}

// Trim unmaps the views that were used longest ago. The driver calls it before
// it maps one call's buffers, never between them.
func (a *Arena) Trim() { a.keepViews(maxViews) }

func (a *Arena) keepViews(keep int) {
	if excess := len(a.views) - keep; excess > 0 {
		for _, v := range a.views[:excess] {
			unmap(v.mem)
		}
		a.views = slices.Delete(a.views, 0, excess)
	}
}

// Map returns the address in this process of bytes that another local rank located.
func (a *Arena) Map(at Location, bytes int) (unsafe.Pointer, error) {
	if at.Offset < a.start || at.Bytes <= 0 || at.Within < 0 || at.Within > at.Bytes-int64(bytes) {
		return nil, fmt.Errorf("%d bytes do not fit in the buffer at %+v", bytes, at)
	}
	var v view
	if i := slices.IndexFunc(a.views, func(v view) bool { return v.Extent == at.Extent }); i >= 0 {
		v = a.views[i]
		a.views = slices.Delete(a.views, i, i+1)
	} else {
		mem, err := mapExtent(a.fd, at.Extent)
		if err != nil {
			return nil, err
		}
		v = view{at.Extent, mem}
	}
	a.views = append(a.views, v)
	return unsafe.Pointer(&v.mem[at.Within]), nil
}

func (a *Arena) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.keepViews(0)
	a.fd = -1
}
