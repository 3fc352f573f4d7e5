package cuda

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
)

// oldest is the first version whose stream memory operations are always on, and can be captured.
const oldest = 12000

// ErrNoGPU is wrapped by the error of a machine that has no driver or no device.
var ErrNoGPU = errors.New("no GPU")

var (
	installed  = sync.OnceValues(func() (Driver, error) { return loadFile("libcuda.so.1") })
	substitute atomic.Pointer[Driver]
)

// Load returns the machine's driver. Only the first call does any work. It makes no context.
func Load() (Driver, error) {
	if d := substitute.Load(); d != nil {
		return *d, nil
	}
	return installed()
}

// Substitute makes Load return d until undo is called. It is for tests.
func Substitute(d Driver) (undo func()) {
	previous := substitute.Swap(&d)
	return func() { substitute.Store(previous) }
}

// VersionString writes a driver's version as NVIDIA does, such as 12.4.
func VersionString(version int) string { return fmt.Sprintf("%d.%d", version/1000, version%1000/10) }

func loadFile(file string) (Driver, error) {
	lib, err := dl.Open(file)
	if err != nil {
		return nil, fmt.Errorf("%w: NVIDIA's driver does not load (%w): install it, or give the container its GPUs", ErrNoGPU, err)
	}
	getVersion := lib.Symbol("cuDriverGetVersion")
	if getVersion == 0 {
		return nil, fmt.Errorf("%s is not NVIDIA's driver: check LD_LIBRARY_PATH", file)
	}
	var version int32
	if int32(dl.Call(getVersion, uintptr(unsafe.Pointer(&version)))) == stubLibrary {
		return nil, fmt.Errorf("%w: %s is the toolkit's stub, not the driver: take its folder off LD_LIBRARY_PATH", ErrNoGPU, file)
	}
	if version < oldest {
		return nil, fmt.Errorf("NVIDIA's driver runs CUDA %s, and weft needs CUDA %s for stream memory operations in graphs: install driver 525 or later",
			VersionString(int(version)), VersionString(oldest))
	}
	d := &driver{version: int(version), allocations: map[uintptr]*allocation{}}
	if err := d.bind(lib); err != nil {
		return nil, fmt.Errorf("%s is of no use: %w", file, err)
	}
	switch err := d.newCaller().call(d.init, 0); {
	case failedWith(err, noDevice):
		return nil, fmt.Errorf("%w: NVIDIA's driver finds no device: check CUDA_VISIBLE_DEVICES and nvidia-smi", ErrNoGPU)
	case err != nil:
		return nil, fmt.Errorf("NVIDIA's driver does not start: %w: check nvidia-smi, and that this process was not forked from one that used CUDA", err)
	}
	if err := d.findDevices(); err != nil {
		return nil, fmt.Errorf("listing the GPUs: %w", err)
	}
	return d, nil
}
