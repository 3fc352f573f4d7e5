package engine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/cgroup"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// registration is one buffer's registrations with the transports.
type registration struct {
	node       *Node
	start, end uintptr
	closers    []io.Closer
	once       sync.Once
}

// registrations holds those of the whole process, since a buffer from one job's
// Alloc may be registered with another job.
var registrations sync.Map

func (r *registration) Close() (err error) {
	r.once.Do(func() {
		for _, c := range r.closers {
			err = errors.Join(err, c.Close())
		}
		registrations.Delete(r)
	})
	return err
}

func deregister(which func(*registration) bool) (err error) {
	for key := range registrations.Range {
		if r := key.(*registration); which(r) {
			err = errors.Join(err, r.Close())
		}
	}
	return err
}

// deregisterPages is for memory that is about to get other pages. An adapter would
// stay on the old ones.
func deregisterPages(mem []byte) error {
	start, end := bounds(mem)
	return deregister(func(r *registration) bool { return r.start < end && start < r.end })
}

func bounds(mem []byte) (start, end uintptr) {
	start = uintptr(unsafe.Pointer(unsafe.SliceData(mem)))
	return start, start + uintptr(len(mem))
}

// Register registers buf with each transport that can use it without a copy.
func (c *Comm) Register(buf []byte) (io.Closer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.env.Closed.Load() {
		return nil, errs.ErrClosed
	}
	n := c.node
	r := &registration{node: n}
	r.start, r.end = bounds(buf)
	for _, name := range n.Registry.Names() {
		if registrar, ok := n.Registry.Endpoint(name).(transport.Registrar); ok && len(buf) > 0 {
			closer, err := registrar.Register(buf)
			if err != nil {
				return nil, errors.Join(fmt.Errorf("weft: registering %d bytes with %s: %w", len(buf), name, err), r.Close())
			}
			r.closers = append(r.closers, closer)
		}
	}
	registrations.Store(r, nil)
	return r, nil
}

// allocation is a buffer from Alloc. Its memory outlives the communicator.
type allocation struct{ registration, memory io.Closer }

func (a allocation) Close() error {
	err := a.registration.Close()
	if a.memory != nil {
		err = errors.Join(err, a.memory.Close())
	}
	return err
}

// Alloc returns zeroed, registered memory that the region's other ranks can map.
func (c *Comm) Alloc(bytes int) (buf []byte, _ io.Closer, err error) {
	switch {
	case c.env.Closed.Load():
		return nil, nil, errs.ErrClosed
	case bytes > physicalMemory():
		return nil, nil, &errs.ArgumentError{Call: "Alloc", Err: fmt.Errorf("%d bytes is more than this machine's memory", bytes)}
	}
	var a allocation
	buf, a.memory, err = c.allocate(bytes)
	switch {
	case errors.Is(err, os.ErrClosed):
		return nil, nil, errs.ErrClosed
	case err != nil:
		return nil, nil, fmt.Errorf("weft: Alloc: %w; ask for less, or raise the job's memory limit", err)
	}
	if a.registration, err = c.Register(buf); err != nil {
		if a.memory != nil {
			err = errors.Join(err, a.memory.Close())
		}
		return nil, nil, err
	}
	return buf, a, nil
}

// allocate takes shared memory where there is any, and otherwise the Go heap's.
func (c *Comm) allocate(bytes int) ([]byte, io.Closer, error) {
	if c.region != nil && bytes > 0 {
		shared, err := c.region.Arena.Alloc(bytes)
		if err == nil {
			shared.BeforeRemap = deregisterPages
			return shared.Mem, shared, nil
		}
		if !errors.Is(err, hostshm.ErrFull) {
			return nil, nil, err
		}
		c.env.Log.Info("Alloc gives ordinary memory, which calls will copy", "cause", err)
	}
	if err := cgroup.Own().CheckMemory(bytes); err != nil {
		return nil, nil, err
	}
	// The allocator aligns a whole number of cache lines. Pages count against a
	// limit only once they are written.
	buf := hostshm.Uncleared(bytes + -bytes&(sched.PartAlign-1))[:bytes:bytes]
	const step = 4 << 20
	for done := 0; done < bytes; done += step {
		if err := cgroup.Own().CheckMemory(bytes - done); err != nil {
			return nil, nil, err
		}
		clear(buf[done:min(done+step, bytes)])
	}
	return buf, nil, nil
}
