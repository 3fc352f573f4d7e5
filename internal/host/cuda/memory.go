package cuda

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/weftccl/weft/internal/base/human"
)

// block is the least that the driver maps. It packs smaller allocations together, so that
// they would not start on a page, and exporting one would export its neighbours.
const block = 2 << 20

// localOnly starts the handle of an allocation that the driver would not export.
const localOnly = "weft: no CUDA IPC"

// allocation is device memory of this process. CUDA cannot import that, so its users share it.
type allocation struct {
	owner  *device
	users  int
	handle *Handle // once exported
}

func (g *gpu) Alloc(bytes int) (uintptr, error) {
	address, err := g.get(g.alloc, uintptr(bytes+block-1)&^(block-1))
	if failedWith(err, outOfMemory) {
		return 0, fmt.Errorf("GPU %d has no room for %v: free some of its memory, such as a framework's cache: %w", g.dev.Ordinal, human.Size(bytes), err)
	}
	if err != nil {
		return 0, err
	}
	g.driver.mu.Lock()
	defer g.driver.mu.Unlock()
	g.driver.allocations[address] = &allocation{owner: g.dev, users: 1}
	return address, nil
}

func (g *gpu) Free(address uintptr) error { return g.release(address, g.free) }

func (g *gpu) Unimport(address uintptr) error { return g.release(address, g.ipcClose) }

// release frees an allocation of this process after its last user, and passes any other to foreign.
func (g *gpu) release(address uintptr, foreign function) error {
	switch own, last := g.driver.dropUser(address); {
	case !own:
		return g.call(foreign, address)
	case last:
		return g.call(g.free, address)
	}
	return nil
}

func (d *driver) dropUser(address uintptr) (own, last bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	a := d.allocations[address]
	if a == nil {
		return false, false
	}
	a.users--
	if a.users == 0 {
		delete(d.allocations, address)
	}
	return true, a.users == 0
}

func (g *gpu) Pin(memory []byte) (uintptr, error) {
	start := addressOf(unsafe.SliceData(memory))
	if err := g.call(g.register, start, uintptr(len(memory)), registerPortable|registerDeviceMap); err != nil {
		return 0, fmt.Errorf("cannot pin %v of host memory: free some, or raise the container's or WSL's limit: %w", human.Size(len(memory)), err)
	}
	address, err := g.get(g.registeredAddress, start, 0)
	if err != nil {
		return 0, errors.Join(err, g.Unpin(memory))
	}
	return address, nil
}

func (g *gpu) Unpin(memory []byte) error {
	return g.call(g.unregister, addressOf(unsafe.SliceData(memory)))
}

func (g *gpu) Export(address uintptr) (Handle, error) {
	h := new(Handle)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	if g.try(g.ipcHandle, pin(&pinner, h), address) != 0 {
		copy(h[:], localOnly+rand.Text())
	}
	g.driver.mu.Lock()
	defer g.driver.mu.Unlock()
	a := g.driver.allocations[address]
	if a == nil {
		return Handle{}, fmt.Errorf("%#x is not the start of an allocation", address)
	}
	if a.handle == nil {
		a.handle = h
	}
	return *a.handle, nil
}

func (g *gpu) Import(h Handle) (uintptr, error) {
	address, owner := g.driver.addUser(h)
	if owner == nil {
		return g.importForeign(h)
	}
	if owner == g.dev {
		return address, nil
	}
	if err := g.call(g.enablePeer, owner.context, 0); err != nil && !failedWith(err, peerAlreadyEnabled) {
		return 0, errors.Join(err, g.Unimport(address))
	}
	return address, nil
}

func (d *driver) addUser(h Handle) (address uintptr, owner *device) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for address, a := range d.allocations {
		if a.handle != nil && *a.handle == h {
			a.users++
			return address, a.owner
		}
	}
	return 0, nil
}

// importForeign passes the handle by value, which each processor does in its own way.
func (g *gpu) importForeign(h Handle) (uintptr, error) {
	if bytes.HasPrefix(h[:], []byte(localOnly)) {
		return 0, errors.New("the peer's driver does not share memory between processes")
	}
	var words [8]uintptr
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&words)), len(h)), h[:])
	if runtime.GOARCH == "arm64" { // the address of a copy
		var pinner runtime.Pinner
		defer pinner.Unpin()
		return g.get(g.ipcOpen, pin(&pinner, &words), ipcEnablePeer)
	}
	// On the stack, which follows six registers. The flags take the second of those.
	return g.get(g.ipcOpen, append([]uintptr{ipcEnablePeer, 0, 0, 0, 0}, words[:]...)...)
}

func (g *gpu) DMABuf(address uintptr, bytes int) (int, error) {
	fd, err := g.get(g.rangeHandle, address, uintptr(bytes), rangeDMABuf, 0)
	if err != nil {
		return -1, err
	}
	return int(fd), nil
}
