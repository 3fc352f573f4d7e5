package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"

	"golang.org/x/sys/unix"
)

// Device is an open adapter with one protection domain. Its methods are safe
// for concurrent use.
type Device struct {
	lib     *Library
	context uintptr
	pd      uintptr

	events   *os.File // nil until Watch
	watching sync.WaitGroup
}

// Open opens the adapter of that name.
func (l *Library) Open(name string) (*Device, error) {
	count := new(int32)
	list, err := l.create("ibv_get_device_list", uintptr(unsafe.Pointer(count)))
	if err != nil {
		return nil, err
	}
	defer l.call("ibv_free_device_list", list)
	for _, device := range unsafe.Slice(dl.At[uintptr](list, 0), *count) {
		if dl.String(l.call("ibv_get_device_name", device)) != name {
			continue
		}
		d := &Device{lib: l}
		if d.context, err = l.create("ibv_open_device", device); err != nil {
			return nil, err
		}
		if d.pd, err = l.create("ibv_alloc_pd", d.context); err != nil {
			l.call("ibv_close_device", d.context)
			return nil, err
		}
		return d, nil
	}
	return nil, fmt.Errorf("libibverbs has no driver for %s: install its provider (ibverbs-providers on Debian)", name)
}

// Close must follow the closing of everything made from the device.
func (d *Device) Close() error {
	if d.events != nil {
		d.events.Close()
		d.watching.Wait()
	}
	return errors.Join(d.lib.do("ibv_dealloc_pd", d.pd), d.lib.do("ibv_close_device", d.context))
}

// QueryPort reads a port's attributes, ActiveSpeedEx included where it exists.
func (d *Device) QueryPort(port int) (PortAttr, error) {
	// The exported symbol stops at byte 48 in every release, so go the way of
	// the C macro where that is open. The symbol ignores the extra argument.
	fn := cmp.Or(d.extendedQueryPort(), d.lib.funcs["ibv_query_port"])
	attr := new(PortAttr)
	result := dl.Call(fn, d.context, uintptr(port), uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
	return *attr, check("ibv_query_port", result)
}

func (d *Device) extendedQueryPort() uintptr {
	if *dl.At[uintptr](d.context, contextABICompat()) != ^uintptr(0) {
		return 0
	}
	if size := *dl.At[int](d.context, extendedSize); size < contextABICompat()+8-extendedQueryPort {
		return 0
	}
	return *dl.At[uintptr](d.context, extendedQueryPort)
}

// contextABICompat is the offset of the context's last field.
func contextABICompat() int {
	// On arm64 glibc has a longer mutex than musl.
	if runtime.GOARCH == "arm64" && dl.Process.Symbol("gnu_get_libc_version") != 0 {
		return contextMutex + 48
	}
	return contextMutex + 40
}

// QuerySpeed returns the whole port's speed in Mb/s, or 0 if the library or the
// driver cannot tell.
func (d *Device) QuerySpeed(port int) uint64 {
	fn := d.lib.funcs["ibv_query_port_speed"]
	speed := new(uint64)
	if fn == 0 || int32(dl.Call(fn, d.context, uintptr(port), uintptr(unsafe.Pointer(speed)))) != 0 {
		return 0
	}
	return *speed * 100
}

// QueryGID reads one entry of a port's GID table.
func (d *Device) QueryGID(port, index int) ([16]byte, error) {
	gid := new([16]byte)
	if int32(d.lib.call("ibv_query_gid", d.context, uintptr(port), uintptr(index), uintptr(unsafe.Pointer(gid)))) != 0 {
		return *gid, fmt.Errorf("ibv_query_gid: cannot read GID %d", index)
	}
	return *gid, nil
}

// Watch calls handle with each asynchronous event, from a goroutine of its
// own, until the device is closed.
func (d *Device) Watch(handle func(Event)) error {
	fd, err := unix.FcntlInt(uintptr(*dl.At[int32](d.context, contextAsyncFD)), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("duplicating the event descriptor: %w", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		unix.Close(fd)
		return fmt.Errorf("unblocking the event descriptor: %w", err)
	}
	d.events = os.NewFile(uintptr(fd), "verbs events")
	raw, err := d.events.SyscallConn()
	if err != nil {
		return err
	}
	event := new(asyncEvent)
	d.watching.Go(func() {
		// The only error is the closing of the file.
		_ = raw.Read(func(uintptr) bool {
			for int32(d.lib.call("ibv_get_async_event", d.context, uintptr(unsafe.Pointer(event)))) == 0 {
				// Until this, destroying the queue that the event names would block.
				d.lib.call("ibv_ack_async_event", uintptr(unsafe.Pointer(event)))
				handle(d.lib.describe(event))
			}
			return false
		})
	})
	return nil
}
