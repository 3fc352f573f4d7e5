package engine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/transport"
)

// registration is one buffer's registrations with the transports.
type registration struct {
	node    *node
	closers []io.Closer
	once    sync.Once
}

func (r *registration) Close() (err error) {
	r.once.Do(func() {
		for _, c := range r.closers {
			err = errors.Join(err, c.Close())
		}
		r.node.mu.Lock()
		defer r.node.mu.Unlock()
		delete(r.node.registrations, r)
	})
	return err
}

// Register registers buf with each transport that can use it without a copy.
func (c *Comm) Register(buf []byte) (io.Closer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return nil, ErrClosed
	}
	n := c.node
	r := &registration{node: n}
	for _, name := range n.registry.Names() {
		if registrar, ok := n.registry.Endpoint(name).(transport.Registrar); ok && len(buf) > 0 {
			closer, err := registrar.Register(buf)
			if err != nil {
				return nil, errors.Join(fmt.Errorf("weft: registering %d bytes with %s: %w", len(buf), name, err), r.Close())
			}
			r.closers = append(r.closers, closer)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.registrations[r] = struct{}{}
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

// Alloc returns zeroed, registered memory that the board's other ranks can map.
func (c *Comm) Alloc(bytes int) (buf []byte, _ io.Closer, err error) {
	var a allocation
	var shared *hostshm.Buffer
	switch b := c.executor.board; {
	case c.closed.Load():
		return nil, nil, ErrClosed
	case bytes > physicalMemory():
		return nil, nil, fmt.Errorf("weft: Alloc: %d bytes is more than this machine's memory", bytes)
	case b != nil && bytes > 0:
		if shared, err = b.Arena.Alloc(bytes); errors.Is(err, os.ErrClosed) {
			return nil, nil, ErrClosed
		} else if err != nil {
			return nil, nil, fmt.Errorf("weft: Alloc: %w", err)
		}
		buf, a.memory = shared.Mem, shared
	default:
		buf = make([]byte, alignPart(bytes))[:bytes:bytes]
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
