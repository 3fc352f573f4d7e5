package fakecuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/shmem"
)

// host is the owner of pinned memory.
const host = -1

// region is memory that a device reaches. Its address is never mapped or used again,
// so that neither the processor nor a late stream gets away with using it.
type region struct {
	address uintptr
	memory  []byte
	owner   int
	counted bool

	file    *shmem.Segment // nil unless it can be exported
	freed   bool           // by its owner
	imports int
	peers   uint64 // a bit for each device that has imported it
}

func addressOf(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

func (d *Driver) addRegion(r *region) (uintptr, error) {
	reserved, err := unix.Mmap(-1, 0, len(r.memory)+os.Getpagesize(), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return 0, err
	}
	r.address = addressOf(reserved)
	d.regions = append(d.regions, r)
	return r.address, nil
}

func (d *Driver) dropRegion(r *region) {
	d.regions = slices.DeleteFunc(d.regions, func(other *region) bool { return other == r })
}

func (d *Driver) regionAt(address uintptr) *region {
	for _, r := range d.regions {
		if address-r.address < uintptr(len(r.memory)) {
			return r
		}
	}
	return nil
}

// pinnedAt finds pinned memory by the addresses that the host has for it.
func (d *Driver) pinnedAt(address uintptr, bytes int) *region {
	for _, r := range d.regions {
		if start := addressOf(r.memory); r.owner == host && address < start+uintptr(len(r.memory)) && start < address+uintptr(bytes) {
			return r
		}
	}
	return nil
}

// resolve returns the memory behind addresses that a device uses.
func (d *Driver) resolve(address uintptr, bytes int) ([]byte, *region, error) {
	r := d.regionAt(address)
	switch {
	case r == nil && d.pinnedAt(address, 1) != nil:
		return nil, nil, fmt.Errorf("%#x is the host's address of pinned memory: use the one that Pin returned", address)
	case r == nil:
		return nil, nil, fmt.Errorf("%#x is neither device memory nor pinned", address)
	case bytes < 0 || bytes > len(r.memory)-int(address-r.address):
		return nil, nil, fmt.Errorf("%d bytes from %#x run past the end of their allocation", bytes, address)
	}
	return r.memory[address-r.address:][:bytes], r, nil
}

// Memory returns what lies behind a device address, for a test that plays an adapter.
func (d *Driver) Memory(address uintptr, bytes int) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	memory, _, err := d.resolve(address, bytes)
	return memory, err
}

func (d *Driver) Locate(address uintptr, bytes int) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch r := d.regionAt(address); {
	case r == nil && d.pinnedAt(address, 1) == nil:
		return 0, fmt.Errorf("%#x is host memory, not device memory", address)
	case r == nil || r.owner == host:
		return 0, fmt.Errorf("%#x is pinned host memory, not device memory", address)
	default:
		_, _, err := d.resolve(address, bytes)
		return r.owner, err
	}
}

// hugePage is the length from which a test's own device memory is private, and cannot be exported.
const hugePage = 2 << 20

// newMemory makes device memory whose pages cost nothing until they are used. Both ends hold rubbish.
func newMemory(owner, bytes int, exportable bool) (r *region, err error) {
	r = &region{owner: owner}
	if exportable {
		err = r.mapFile(bytes)
	} else {
		r.memory, err = MapPrivate(bytes)
	}
	if err != nil {
		return nil, err
	}
	ends := min(bytes, 64<<10)
	fill(r.memory[:ends], 0xA5)
	fill(r.memory[bytes-ends:], 0xA5)
	return r, nil
}

// MapPrivate maps memory in huge pages where it can, since faults are most of a test's cost.
func MapPrivate(bytes int) ([]byte, error) {
	const hugePages = 14 // Linux's MADV_HUGEPAGE, which other systems refuse
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		_ = unix.Madvise(memory, hugePages)
	}
	return memory, err
}

func (r *region) mapFile(bytes int) (err error) {
	if r.file, err = shmem.Create(1); err != nil {
		return err
	}
	page := os.Getpagesize()
	if err = unix.Ftruncate(r.file.FD(), int64((bytes+page-1)/page*page)); err == nil {
		r.memory, err = unix.Mmap(r.file.FD(), 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return errors.Join(err, r.file.Close())
	}
	return nil
}

func fill(memory []byte, value byte) {
	memory[0] = value
	for done := 1; done < len(memory); done *= 2 {
		copy(memory[done:], memory[:done])
	}
}

func (g *gpu) Alloc(bytes int) (uintptr, error) {
	d := g.lock()
	defer d.unlock()
	if g.counted && d.options.RefuseAlloc {
		return 0, fmt.Errorf("GPU %d has no room for %v", g.ordinal, human.Size(bytes))
	}
	r, err := newMemory(g.ordinal, bytes, g.counted || bytes < hugePage)
	if err != nil {
		return 0, err
	}
	r.counted = g.counted
	d.account(r, 1)
	return d.addRegion(r)
}

func (d *Driver) account(r *region, sign int) {
	now, peak := &d.usage.Device, &d.usage.PeakDevice
	if r.owner == host {
		now, peak = &d.usage.Pinned, &d.usage.PeakPinned
	}
	*now += sign * len(r.memory) * count(r.counted)
	*peak = max(*peak, *now)
}

func (g *gpu) Free(address uintptr) error {
	d := g.lock()
	defer d.unlock()
	d.drain(g.ordinal)
	r := d.regionAt(address)
	if r == nil || r.address != address || r.owner == host || r.freed {
		return d.fault(fmt.Errorf("freeing %#x, which is not an allocation", address))
	}
	r.freed = true
	return d.collect(r)
}

// collect unmaps device memory that nobody holds.
func (d *Driver) collect(r *region) error {
	if !r.freed || r.imports > 0 {
		return nil
	}
	d.account(r, -1)
	d.dropRegion(r)
	err := unix.Munmap(r.memory)
	if r.file != nil {
		err = errors.Join(err, r.file.Close())
	}
	return err
}

func (g *gpu) Pin(memory []byte) (uintptr, error) {
	d := g.lock()
	defer d.unlock()
	switch start := addressOf(memory); {
	case len(memory) == 0 || (start|uintptr(len(memory)))%uintptr(os.Getpagesize()) != 0:
		return 0, d.fault(fmt.Errorf("pinning %d bytes at %#x, which are not whole pages", len(memory), start))
	case d.pinnedAt(start, len(memory)) != nil:
		return 0, fmt.Errorf("cannot pin %#x, which is pinned already", start)
	case g.counted && (d.options.RefusePin || d.options.MostPinned > 0 && d.usage.Pinned+len(memory) > d.options.MostPinned):
		return 0, fmt.Errorf("cannot pin %v of host memory", human.Size(len(memory)))
	}
	r := &region{memory: memory, owner: host, counted: g.counted}
	d.account(r, 1)
	return d.addRegion(r)
}

func (g *gpu) Unpin(memory []byte) error {
	d := g.lock()
	defer d.unlock()
	d.drain(g.ordinal)
	r := d.pinnedAt(addressOf(memory), 1)
	if r == nil || addressOf(r.memory) != addressOf(memory) {
		return d.fault(fmt.Errorf("unpinning %#x, which was not pinned", addressOf(memory)))
	}
	d.account(r, -1)
	d.dropRegion(r)
	return nil
}

// handle is what a [cuda.Handle] holds.
type handle struct{ Process, FD, Inode, Address, Bytes, Owner uint64 }

func (h handle) path() string { return fmt.Sprintf("/proc/%d/fd/%d", h.Process, h.FD) }

func (r *region) handle() (handle, error) {
	var stat unix.Stat_t
	err := unix.Fstat(r.file.FD(), &stat)
	return handle{uint64(os.Getpid()), uint64(r.file.FD()), stat.Ino, uint64(r.address), uint64(len(r.memory)), uint64(r.owner)}, err
}

func (g *gpu) Export(address uintptr) (exported cuda.Handle, err error) {
	d := g.lock()
	defer d.unlock()
	r := d.regionAt(address)
	if r == nil || r.address != address || r.file == nil {
		return exported, fmt.Errorf("%#x is not the start of an allocation", address)
	}
	h, err := r.handle()
	if err == nil {
		_, err = binary.Encode(exported[:], binary.LittleEndian, h)
	}
	return exported, err
}

func (g *gpu) Import(exported cuda.Handle) (uintptr, error) {
	d := g.lock()
	defer d.unlock()
	if d.options.RefusePeer {
		return 0, errors.New("peer access is not supported")
	}
	var h handle
	if _, err := binary.Decode(exported[:], binary.LittleEndian, &h); err != nil {
		return 0, err
	}
	r, err := d.find(h)
	if err != nil {
		return 0, fmt.Errorf("invalid handle: %w", err)
	}
	if r.address == 0 {
		r.freed = true
		if _, err := d.addRegion(r); err != nil {
			return 0, err
		}
	}
	r.imports++
	r.peers |= 1 << g.ordinal
	d.usage.Imports++
	return r.address, nil
}

// find returns the memory that a handle names. That of another process has no address yet.
func (d *Driver) find(h handle) (*region, error) {
	if d.options.WrongImports {
		return newMemory(int(h.Owner), int(h.Bytes), false)
	}
	if r := d.regionAt(uintptr(h.Address)); r != nil && h.Process == uint64(os.Getpid()) {
		return r, nil
	}
	var stat unix.Stat_t
	if err := unix.Stat(h.path(), &stat); err != nil || stat.Ino != h.Inode {
		return nil, errors.New("no process that this one can see has that memory")
	}
	file, err := os.OpenFile(h.path(), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, int(h.Bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return &region{memory: memory, owner: int(h.Owner)}, err
}

func (g *gpu) Unimport(address uintptr) error {
	d := g.lock()
	defer d.unlock()
	d.drain(g.ordinal)
	r := d.regionAt(address)
	if r == nil || r.address != address || r.imports == 0 {
		return d.fault(fmt.Errorf("unimporting %#x, which was not imported", address))
	}
	r.imports--
	d.usage.Imports--
	return d.collect(r)
}

// DMABuf returns the allocation's whole file, positioned at the address.
func (g *gpu) DMABuf(address uintptr, bytes int) (int, error) {
	d := g.lock()
	defer d.unlock()
	if !d.options.DMABuf {
		return -1, errors.New("dma-buf is not supported")
	}
	page := os.Getpagesize()
	_, r, err := d.resolve(address, bytes-page+1) // allocations end with their last page
	if err != nil || r.file == nil || (address|uintptr(bytes))%uintptr(page) != 0 {
		return -1, fmt.Errorf("%d bytes at %#x are not whole pages of an allocation", bytes, address)
	}
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", r.file.FD()), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Seek(fd, int64(address-r.address), io.SeekStart)
	}
	return fd, err
}
