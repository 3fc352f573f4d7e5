package engine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// registration is one buffer's registrations with the transports.
type registration struct {
	node    *Node
	closers []io.Closer
	once    sync.Once
}

func (r *registration) Close() (err error) {
	r.once.Do(func() {
		for _, c := range r.closers {
			err = errors.Join(err, c.Close())
		}
		r.node.registrations.Delete(r)
	})
	return err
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
	for _, name := range n.Registry.Names() {
		if registrar, ok := n.Registry.Endpoint(name).(transport.Registrar); ok && len(buf) > 0 {
			closer, err := registrar.Register(buf)
			if err != nil {
				return nil, errors.Join(fmt.Errorf("weft: registering %d bytes with %s: %w", len(buf), name, err), r.Close())
			}
			r.closers = append(r.closers, closer)
		}
	}
	n.registrations.Store(r, nil)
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
	var a allocation
	var shared *hostshm.Buffer
	switch b := c.region; {
	case c.env.Closed.Load():
		return nil, nil, errs.ErrClosed
	case bytes > physicalMemory():
		return nil, nil, &errs.ArgumentError{Call: "Alloc", Err: fmt.Errorf("%d bytes is more than this machine's memory", bytes)}
	case b != nil && bytes > 0:
		shared, err = b.Arena.Alloc(bytes)
		if errors.Is(err, os.ErrClosed) {
			return nil, nil, errs.ErrClosed
		} else if err != nil {
			return nil, nil, fmt.Errorf("weft: Alloc: %w", err)
		}
		buf, a.memory = shared.Mem, shared
	default:
		buf = make([]byte, bytes+-bytes&(sched.PartAlign-1))[:bytes:bytes] // the allocator aligns a whole number of cache lines
	}
	if a.registration, err = c.Register(buf); err != nil {
		if a.memory != nil {
			err = errors.Join(err, a.memory.Close())
		}
		return nil, nil, err
	}
	if shared != nil {
		shared.Registration = a.registration
	}
	return buf, a, nil
}
