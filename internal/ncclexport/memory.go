//go:build linux

package ncclexport

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/transport"
)

// memory is the registration cache. NCCL registers its whole pool with every
// connection, and the kernel would count the pages each time.
//
// Only equal ranges share an entry, and none outlives NCCL's registrations of it.
// So no entry covers memory that has been freed, whose address may come back.
type memory struct {
	mu      sync.Mutex // held while the kernel pins, which would be too long for the plugin's
	lastID  uintptr
	regions map[uintptr]region
	pins    map[span]*pin
}

// GPURegion is set in the id of a registration of GPU memory, where C finds it.
const GPURegion = 1

// A span is a range of addresses, as one endpoint has it.
type span struct {
	endpoint transport.Endpoint
	from, to uintptr
	kind     uintptr // 0 or GPURegion
}

// A region is one of NCCL's registrations.
type region struct {
	span
	comm *comm
}

type pin struct {
	closer  io.Closer // nil if the transport copies
	regions int
}

// Register spares buf the staging copy, on a transport that has one.
func (p *Plugin) Register(q *Queue, buf []byte) (id uintptr, err error) {
	c, err := p.comm(q)
	if err != nil {
		return 0, err
	}
	return p.memory.register(c, buf, 0, func() (io.Closer, error) { return c.pin(buf), nil })
}

// RegisterGPU fails where Register would leave the data to be copied.
func (p *Plugin) RegisterGPU(q *Queue, gpu transport.GPUMemory) (id uintptr, err error) {
	c, err := p.comm(q)
	if err != nil {
		return 0, err
	}
	l := c.link
	registrar, registers := l.endpoint.(transport.GPURegistrar)
	if _, carries := l.conn.(transport.GPUCarrier); !registers || !carries {
		err = fmt.Errorf("the connection to %s uses the transport %s, which cannot carry GPU memory", l.peer, l.transport)
	} else {
		id, err = p.memory.register(c, gpu.Buf, GPURegion, func() (io.Closer, error) { return registrar.RegisterGPU(gpu) })
	}
	if err != nil {
		return 0, fmt.Errorf("%w; NCCL_NET_GDR_LEVEL=LOC has NCCL stage through the host", err)
	}
	return id, nil
}

// Deregister lets go of a buffer. When NCCL aborts, it frees its buffers before
// it closes the connection, so one that is still at work on them stops here.
func (p *Plugin) Deregister(q *Queue, id uintptr) error {
	c, err := p.comm(q)
	if err != nil {
		return err
	}
	m := &p.memory
	m.mu.Lock()
	r, found := m.regions[id]
	m.mu.Unlock()
	if !found {
		return misuse("no such registration")
	}
	if c.busyIn(r.from, r.to) {
		c.stop()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.deregister(id)
}

func (m *memory) register(c *comm, buf []byte, kind uintptr, open func() (io.Closer, error)) (id uintptr, _ error) {
	from := uintptr(unsafe.Pointer(unsafe.SliceData(buf)))
	s := span{c.link.endpoint, from, from + uintptr(len(buf)), kind}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pins == nil {
		m.pins = map[span]*pin{}
		m.regions = map[uintptr]region{}
	}
	if m.pins[s] == nil {
		closer, err := open()
		if err != nil {
			return 0, err
		}
		m.pins[s] = &pin{closer: closer}
	}
	m.pins[s].regions++
	c.network.Log.Info("registered", "bytes", len(buf), "connections", m.pins[s].regions, "gpu", kind == GPURegion)
	m.lastID++
	id = m.lastID<<1 | kind
	m.regions[id] = region{s, c}
	return id, nil
}

func (c *comm) pin(buf []byte) io.Closer {
	registrar, ok := c.link.endpoint.(transport.Registrar)
	if !ok || len(buf) == 0 {
		return nil
	}
	closer, err := registrar.Register(buf)
	if err != nil {
		c.network.Log.Warn("a buffer could not be registered, so its data is copied", "cause", err)
		return nil
	}
	return closer
}

// deregister needs m.mu.
func (m *memory) deregister(id uintptr) error {
	r, found := m.regions[id]
	if !found {
		return nil
	}
	delete(m.regions, id)
	p := m.pins[r.span]
	p.regions--
	if p.regions > 0 {
		return nil
	}
	delete(m.pins, r.span)
	if p.closer == nil {
		return nil
	}
	return p.closer.Close()
}

func (m *memory) deregisterAll(c *comm) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, r := range m.regions {
		if r.comm == c {
			err = errors.Join(err, m.deregister(id))
		}
	}
	return err
}
