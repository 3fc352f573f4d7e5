package ncclnet

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

var (
	_ transport.GPURegistrar = (*endpoint)(nil)
	_ transport.GPUCarrier   = (*conn)(nil)
)

// A registration is GPU memory that every connection gives to the plugin.
type registration struct {
	transport.GPUMemory // with a descriptor of its own, for connections to come
	endpoint            *endpoint
}

// A gpuRegion is what the plugin calls a registration on each ring of one connection.
type gpuRegion struct {
	of              *registration
	out, in, loopIn uintptr
}

func (e *endpoint) RegisterGPU(m transport.GPUMemory) (_ io.Closer, err error) {
	switch {
	case len(m.Buf) == 0:
		return nil, errors.New("registering GPU memory: the range is empty")
	case !slices.ContainsFunc(e.devices, func(d transport.Device) bool { return m.Via(d.GPU) != 0 }):
		return nil, fmt.Errorf("no device of the plugin %s takes this GPU memory", e.plugin.file)
	case m.Exported:
		if m.FD, err = unix.FcntlInt(uintptr(m.FD), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return nil, fmt.Errorf("duplicating a dma-buf: %w", err)
		}
	}
	r := &registration{m, e}
	e.registering.Lock()
	e.registrations[r] = true
	for c := range e.carriers {
		if err == nil {
			err = c.register(r)
		}
	}
	e.registering.Unlock()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("registering GPU memory: %w", err), r.Close())
	}
	return r, nil
}

func (r *registration) Close() (err error) {
	e := r.endpoint
	e.registering.Lock()
	defer e.registering.Unlock()
	if !e.registrations[r] {
		return nil
	}
	delete(e.registrations, r)
	for c := range e.carriers {
		err = errors.Join(err, c.deregister(r))
	}
	if r.Exported {
		err = errors.Join(err, unix.Close(r.FD))
	}
	return err
}

// addCarrier gives a new connection the GPU memory that is registered.
func (e *endpoint) addCarrier(c *conn) error {
	e.registering.Lock()
	defer e.registering.Unlock()
	e.carriers[c] = true
	for r := range e.registrations {
		if err := c.register(r); err != nil {
			return err
		}
	}
	return nil
}

func (e *endpoint) removeCarrier(c *conn) (err error) {
	e.registering.Lock()
	defer e.registering.Unlock()
	delete(e.carriers, c)
	for r := range e.registrations {
		err = errors.Join(err, c.deregister(r))
	}
	return err
}

func (c *conn) register(r *registration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	via := r.Via(c.endpoint.devices[c.devices[0]].GPU)
	if via == 0 {
		return fmt.Errorf("%s does not take it", c.endpoint.devices[c.devices[0]].Name)
	}
	var made []uintptr
	for _, ring := range c.gpu.all()[:3] {
		region, err := c.plugin.registerGPU(ring.rails[0].comm, r.GPUMemory, via)
		if err != nil {
			return errors.Join(err, c.releaseRegions(made...))
		}
		made = append(made, region)
	}
	c.gpu.regions = append(c.gpu.regions, gpuRegion{r, made[0], made[1], made[2]})
	return nil
}

// deregister fails the connection if the plugin has a request on r, which it cannot cancel.
func (c *conn) deregister(r *registration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := &c.gpu
	i := slices.IndexFunc(g.regions, func(region gpuRegion) bool { return region.of == r })
	if i < 0 {
		return nil
	}
	regions := []uintptr{g.regions[i].out, g.regions[i].in, g.regions[i].loopIn}
	g.regions = slices.Delete(g.regions, i, i+1)
	for i, ring := range g.all()[:3] {
		if slices.ContainsFunc(ring.slots, func(s slot) bool { return s.gpu && s.region == regions[i] }) {
			ring.err = errUnregistered
		}
	}
	return c.releaseRegions(regions...)
}

// releaseRegions takes them in the order of the rings.
func (c *conn) releaseRegions(regions ...uintptr) (err error) {
	for i, region := range regions {
		err = errors.Join(err, c.plugin.do(entryDeregMr, c.gpu.all()[i].rails[0].comm, region))
	}
	return err
}
