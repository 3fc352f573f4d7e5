package verbs

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
)

const (
	hostAccess = accessLocalWrite | accessRemoteWrite
	gpuAccess  = hostAccess | accessRemoteRead // a read flushes it
)

// Region is registered memory that peers may write to.
type Region struct {
	LKey, RKey uint32

	lib *Library
	mr  uintptr
	pin runtime.Pinner
}

// Register pins buf until the region is closed. With relaxed, and a library
// that knows the flag, the adapter may reorder its writes to the region.
func (d *Device) Register(buf []byte, relaxed bool) (*Region, error) {
	r := &Region{lib: d.lib}
	r.pin.Pin(unsafe.SliceData(buf))
	return r.adopt(d.register(uintptr(unsafe.Pointer(unsafe.SliceData(buf))), uintptr(len(buf)), hostAccess, relaxed))
}

// RegisterPeerMemory registers the pages of buf, which a kernel module finds on a GPU.
func (d *Device) RegisterPeerMemory(buf []byte, relaxed bool) (*Region, error) {
	addr, length := pagesOf(buf)
	return (&Region{lib: d.lib}).adopt(d.register(addr, length, gpuAccess, relaxed))
}

func (d *Device) register(addr, length, access uintptr, relaxed bool) (mr uintptr, _ error) {
	if relaxed && d.lib.funcs["ibv_reg_mr_iova2"] != 0 {
		return d.lib.create("ibv_reg_mr_iova2", d.pd, addr, length, addr, access|accessRelaxedOrdering)
	}
	return d.lib.create("ibv_reg_mr", d.pd, addr, length, access)
}

// TakesDMABuf asks with a bad descriptor, which only a driver that has the call looks at.
func (d *Device) TakesDMABuf() bool {
	if d.lib.funcs["ibv_reg_dmabuf_mr"] == 0 {
		return false
	}
	_, err := d.lib.create("ibv_reg_dmabuf_mr", d.pd, 0, 0, 0, ^uintptr(0), 0)
	return !errors.Is(err, syscall.EOPNOTSUPP) && !errors.Is(err, syscall.EPROTONOSUPPORT)
}

// RegisterDMABuf registers the pages of buf, which start at that offset of fd.
// It is for a device that TakesDMABuf.
func (d *Device) RegisterDMABuf(buf []byte, fd int, offset uint64, relaxed bool) (*Region, error) {
	addr, length := pagesOf(buf)
	access := uintptr(gpuAccess)
	if relaxed {
		access |= accessRelaxedOrdering
	}
	return (&Region{lib: d.lib}).adopt(d.lib.create("ibv_reg_dmabuf_mr", d.pd, uintptr(offset), length, addr, uintptr(fd), access))
}

func pagesOf(buf []byte) (addr, length uintptr) {
	mask := uintptr(os.Getpagesize() - 1)
	start := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))
	addr = start &^ mask
	return addr, (start+uintptr(len(buf))+mask)&^mask - addr
}

func (r *Region) adopt(mr uintptr, err error) (*Region, error) {
	if err != nil {
		r.pin.Unpin()
		return nil, err
	}
	r.mr = mr
	r.LKey, r.RKey = *dl.At[uint32](mr, mrLKey), *dl.At[uint32](mr, mrRKey)
	return r, nil
}

// Close ends the adapter's access to the memory.
func (r *Region) Close() error {
	defer r.pin.Unpin()
	return r.lib.do("ibv_dereg_mr", r.mr)
}
