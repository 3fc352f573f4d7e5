//go:build linux

package ib

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

var errDeregistered = errors.New("a buffer's registration was closed while it was in use")

// registration is a caller's buffer, pinned on every adapter in use.
type registration struct {
	endpoint *endpoint
	region   flow.Region
	gpu      transport.GPUMemory // with a descriptor of its own
	pins     []*pinned
}

func (e *endpoint) newRegistration(buf []byte) *registration {
	return &registration{endpoint: e, region: flow.Region{Buf: buf, Pinned: make([]atomic.Pointer[flow.Pinned], len(e.adapters))}}
}

func (e *endpoint) Register(buf []byte) (io.Closer, error) {
	r := e.newRegistration(buf)
	if err := r.open(); err != nil {
		return nil, fmt.Errorf("registering %s: %w", inUnits(uint64(len(buf))), err)
	}
	return r, nil
}

func (r *registration) open() error {
	e := r.endpoint
	e.closing.RLock()
	defer e.closing.RUnlock()
	if e.closed {
		return net.ErrClosed
	}
	e.registering.Lock()
	defer e.registering.Unlock()
	adapters := filter(e.adapters, func(a *adapter) bool { return a.role >= r.needs() })
	for i, a := range adapters {
		if err := r.pinOn(a, len(adapters)-i); err != nil {
			return errors.Join(err, r.unpin())
		}
	}
	e.regions.Add(&r.region)
	e.registrations[r] = struct{}{}
	return nil
}

// needs is the least role in which an adapter gets r.
func (r *registration) needs() role {
	if r.region.GPU {
		return asSpare
	}
	return fully
}

// use gives an adapter the registered buffers that go with a new role.
func (e *endpoint) use(a *adapter, next role) {
	e.registering.Lock()
	defer e.registering.Unlock()
	last := a.role
	a.role = max(last, next)
	for r := range e.registrations {
		if r.needs() <= last || r.needs() > next {
			continue
		}
		if err := r.pinOn(a, 1); err != nil {
			e.log.Warn("a buffer could not be registered with one more adapter, so it does not move directly there", "gpu", r.region.GPU, "cause", err)
		}
	}
}

// pinOn pins only whole pages where a forked child would lack them: the rest of a
// page belongs to the heap, which the child needs. Hiding part of a huge page gives
// EINVAL. What is left at each end is staged.
func (r *registration) pinOn(a *adapter, times int) error {
	if r.region.GPU {
		return r.pinGPU(a)
	}
	unit := 1
	if r.endpoint.hidesPages {
		unit = unix.Getpagesize()
	}
	var err error
	for _, unit := range []int{unit, 2 << 20, 1 << 30} {
		buf := wholeUnits(r.region.Buf, unit)
		if len(buf) == 0 {
			return nil
		}
		var p *pinned
		if p, err = r.endpoint.pin(a, buf, times); err == nil {
			r.add(a, buf, p)
		}
		if !errors.Is(err, syscall.EINVAL) {
			break
		}
	}
	return err
}

func (r *registration) add(a *adapter, part []byte, p *pinned) {
	r.pins = append(r.pins, p)
	from := flow.Address(part)
	r.region.Pinned[a.index].Store(&flow.Pinned{From: from, To: from + uint64(len(part)), Keys: p.keys()})
}

// wholeUnits returns the part of buf that starts and ends at multiples of unit.
func wholeUnits(buf []byte, unit int) []byte {
	buf = buf[min(int(-flow.Address(buf)%uint64(unit)), len(buf)):]
	return buf[:len(buf)-len(buf)%unit]
}

// Close leaves no adapter on the buffer's pages, so the caller may replace them. A
// request that is open on a host buffer carries on through staging, on a new path.
func (r *registration) Close() error {
	e := r.endpoint
	e.registering.Lock()
	defer e.registering.Unlock()
	delete(e.registrations, r)
	e.regions.Remove(&r.region)
	for _, c := range e.appendConns(nil) {
		c.forget(&r.region)
	}
	return r.unpin()
}

func (r *registration) unpin() (err error) {
	for _, p := range r.pins {
		err = errors.Join(err, p.Close())
	}
	r.pins = nil
	if r.gpu.Exported {
		r.gpu.Exported = false
		err = errors.Join(err, unix.Close(r.gpu.FD))
	}
	return err
}

func (c *conn) forget(region *flow.Region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil && c.session.Forget(region) {
		c.pathFailed(errDeregistered)
	}
}
