package cuda

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/dl"
)

// driver is NVIDIA's.
type driver struct {
	library
	version int
	devices []*device
	queries sync.Pool // of *query

	mu          sync.Mutex
	allocations map[uintptr]*allocation
}

// device is what all who open a GPU share. Its context and kernels last as long as the
// process, since loading or unloading kernels waits for every stream.
type device struct {
	Device
	handle          uintptr
	multiprocessors int
	maxPitch        int

	mu      sync.Mutex
	context uintptr
	kernels []uintptr // by entry
}

func (d *driver) newCaller() *caller { return &caller{library: &d.library} }

func (d *driver) Version() int { return d.version }

func (d *driver) Devices() ([]Device, error) {
	devices := make([]Device, len(d.devices))
	for i, dev := range d.devices {
		devices[i] = dev.Device
	}
	return devices, nil
}

func (d *driver) findDevices() error {
	c := d.newCaller()
	count, err := c.get(d.deviceCount)
	if err != nil {
		return err
	}
	for ordinal := range int(count) {
		dev, err := c.describe(ordinal)
		if err != nil {
			return err
		}
		d.devices = append(d.devices, dev)
	}
	return nil
}

func (c *caller) describe(ordinal int) (*device, error) {
	handle, err := c.get(c.device, uintptr(ordinal))
	if err != nil {
		return nil, err
	}
	text := func(f function) string {
		var b [256]byte
		dl.Call(f.address, uintptr(unsafe.Pointer(&b)), uintptr(len(b)-1), handle)
		return unix.ByteSliceToString(b[:])
	}
	// An attribute that the driver does not know is 0, which is safe.
	attribute := func(which uintptr) int {
		value, _ := c.get(c.deviceAttribute, which, handle)
		return int(value)
	}
	bytes, err := c.get(c.deviceBytes, handle)
	if err != nil {
		return nil, err
	}
	dev := &device{
		Device: Device{
			Ordinal: ordinal, Name: text(c.deviceName), BusID: strings.ToLower(text(c.deviceBusID)), Bytes: uint64(bytes),
			GPUDirect: attribute(attributeGPUDirect) != 0, DMABuf: attribute(attributeDMABuf) != 0,
		},
		handle: handle, multiprocessors: max(1, attribute(attributeMultiprocessors)), maxPitch: attribute(attributeMaxPitch),
	}
	return dev, c.call(c.deviceUUID, addressOf(&dev.UUID), handle)
}

func (d *driver) has(ordinal int) bool { return ordinal >= 0 && ordinal < len(d.devices) }

func (d *driver) CanAccess(ordinal, peer int) bool {
	if !d.has(ordinal) || !d.has(peer) {
		return false
	}
	if ordinal == peer {
		return true
	}
	can, err := d.newCaller().get(d.canAccessPeer, d.devices[ordinal].handle, d.devices[peer].handle)
	return err == nil && can != 0
}

func (d *driver) Open(ordinal int) (GPU, error) {
	if !d.has(ordinal) {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d (check CUDA_VISIBLE_DEVICES)", ordinal, len(d.devices))
	}
	g := &gpu{caller: caller{library: &d.library}, driver: d, dev: d.devices[ordinal]}
	if err := g.prepare(); err != nil {
		return nil, fmt.Errorf("opening GPU %d: %w", ordinal, err)
	}
	return g, nil
}

// prepare gives the device its context and kernels, unless it has them.
func (g *gpu) prepare() error {
	dev := g.dev
	dev.mu.Lock()
	defer dev.mu.Unlock()
	if dev.kernels != nil {
		return nil
	}
	if dev.context == 0 {
		context, err := g.get(g.retainContext, dev.handle)
		if err != nil {
			return err
		}
		dev.context = context
	}
	if err := g.Enter(); err != nil {
		return err
	}
	defer g.Leave()
	module, err := g.compile(ptx.Module())
	if err != nil {
		return err
	}
	dev.kernels, err = g.loadKernels(module, ptx.Entries())
	return err
}

func (c *caller) compile(source string) (module uintptr, err error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	text, log := append([]byte(source), 0), new([2048]byte)
	options := &[2]uint32{jitErrorLog, jitErrorLogSize}
	values := &[2]uintptr{pin(&pinner, log), uintptr(len(log) - 1)}
	module, err = c.get(c.loadModule, pin(&pinner, &text[0]), uintptr(len(options)), pin(&pinner, options), pin(&pinner, values))
	if err != nil {
		return 0, fmt.Errorf("compiling the kernels: %w %s", err, strings.TrimSpace(unix.ByteSliceToString(log[:])))
	}
	return module, nil
}

func (c *caller) loadKernels(module uintptr, entries []string) ([]uintptr, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	kernels := make([]uintptr, len(entries))
	for i, entry := range entries {
		// Before there was cuFuncLoad, looking a function up loaded it.
		kernel, err := c.get(c.moduleFunction, module, pin(&pinner, &append([]byte(entry), 0)[0]))
		if err == nil && c.loadFunction.address != 0 {
			err = c.call(c.loadFunction, kernel)
		}
		if err != nil {
			return nil, fmt.Errorf("loading the kernel %s: %w", entry, err)
		}
		kernels[i] = kernel
	}
	return kernels, nil
}

// pin returns an address that holds until pinner is unpinned.
func pin[T any](pinner *runtime.Pinner, p *T) uintptr {
	pinner.Pin(p)
	return addressOf(p)
}
