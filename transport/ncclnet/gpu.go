package ncclnet

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weftccl/weft/transport"
)

var (
	errUnregistered = errors.New("a request names GPU memory that is not registered, or no longer")
	errNoGPU        = errors.New("the plugin does not take GPU memory at both ends")
)

const gpuSlots = 8

// gpuRings carry what the slots of a conn cannot, since the CPU copies those. They
// are on its first rail, and move one message at a time in each direction.
//
// A message from GPU memory is announced by a fragment, and then goes from out to
// the peer's in, in pieces of a slot's size. A fragment that is meant for GPU memory
// goes from loopOut to loopIn, which is a connection of the plugin to itself.
type gpuRings struct {
	out, in, loopOut, loopIn ring

	bounce       []byte // where in's pieces land if they are for host memory
	regions      []gpuRegion
	err          error // why the rings are not connected
	unregistered error // why regions lacks some memory

	sending           *transport.Request
	announced         uint64 // fragments up to the one for sending
	offered, asked    int    // bytes of the present messages that have a slot
	filled, emptied   uint64 // slots of out, and of in
	awaited, copies   uint64 // slots of in, and of the loop, that were given a buffer
	receiving         bool
	copying           bool
	peerSent, peerGot uint64 // pieces, when the peer closed
}

func (g *gpuRings) all() []*ring { return []*ring{&g.out, &g.in, &g.loopIn, &g.loopOut} }

func (g *gpuRings) failure() error {
	return cmp.Or(g.out.err, g.in.err, g.loopOut.err, g.loopIn.err)
}

// expects says that a receive can go on although the peer has closed.
func (g *gpuRings) expects() bool {
	return g.failure() == nil && (g.copying || g.receiving && g.emptied < g.peerSent)
}

func (c *conn) CarriesGPU() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.gpu.err == nil && c.gpu.unregistered == nil
}

// regionOf returns the plugin's regions for a request, or fails the connection.
func (c *conn) regionOf(r *transport.Request) (_ *gpuRegion, ok bool) {
	from := addressOf(r.Buf)
	i := slices.IndexFunc(c.gpu.regions, func(region gpuRegion) bool {
		base := addressOf(region.of.Buf)
		return base <= from && from+uintptr(len(r.Buf)) <= base+uintptr(len(region.of.Buf))
	})
	if i < 0 {
		c.gpu.out.err = cmp.Or(c.gpu.err, c.gpu.unregistered, errUnregistered)
		return nil, false
	}
	return &c.gpu.regions[i], true
}

// sendDirect advances the message from GPU memory that has been announced.
func (c *conn) sendDirect() (moved bool) {
	g := &c.gpu
	r := g.sending
	if r == nil {
		return false
	}
	region, ok := c.regionOf(r)
	if !ok {
		return false
	}
	for ; g.offered < len(r.Buf) && g.filled < g.out.finished+g.out.size(); g.filled++ {
		size := min(c.slotSize, len(r.Buf)-g.offered)
		*g.out.slot(g.filled) = slot{buf: r.Buf[g.offered:][:size], size: size, gpu: true, region: region.out}
		g.offered += size
		c.traffic[0].sent.Add(uint64(size))
	}
	g.out.post(g.filled)
	moved = g.out.collect()
	if g.offered < len(r.Buf) || max(g.out.finished, g.peerGot) < g.filled || c.retired < g.announced {
		return moved
	}
	r.Done = true
	g.sending, g.offered = nil, 0
	return true
}

// recvDirect advances a message of that length from the peer's GPU memory.
func (c *conn) recvDirect(r *transport.Request, length int) (done, moved bool) {
	g := &c.gpu
	g.in.err = cmp.Or(g.in.err, g.err)
	if g.in.err != nil {
		return false, false
	}
	fits := length <= len(r.Buf)
	g.receiving = true
	for ; g.asked < length && g.awaited < g.emptied+g.in.size(); g.awaited++ {
		size := min(c.slotSize, length-g.asked)
		s := g.in.slot(g.awaited)
		*s = slot{buf: g.bounce[int(g.awaited%g.in.size())*c.slotSize:][:size]}
		if r.GPU && fits {
			region, ok := c.regionOf(r)
			if !ok {
				return false, false
			}
			*s = slot{buf: r.Buf[g.asked:][:size], gpu: true, region: region.in}
		}
		g.asked += size
	}
	g.in.post(g.awaited)
	moved = g.in.collect()
	for ; g.emptied < g.in.finished; g.emptied++ {
		s := g.in.slot(g.emptied)
		if s.size != len(s.buf) {
			g.in.err = fmt.Errorf("the plugin %s delivered %d bytes of a piece of %d", c.plugin.file, s.size, len(s.buf))
			return false, moved
		}
		if !r.GPU && fits {
			copy(r.Buf[c.recvOffset:], s.buf)
		}
		c.recvOffset += uint64(s.size)
		c.traffic[0].received.Add(uint64(s.size))
	}
	if c.recvOffset < uint64(length) {
		return false, moved
	}
	g.receiving, g.asked = false, 0
	return true, true
}

// copyToGPU advances the copy of a fragment's payload to its place in r.
func (c *conn) copyToGPU(r *transport.Request, payload []byte) (done, moved bool) {
	g := &c.gpu
	region, ok := c.regionOf(r)
	if !ok {
		return false, false
	}
	if !g.copying {
		*g.loopIn.slot(g.copies) = slot{buf: r.Buf[c.recvOffset:][:len(payload)], gpu: true, region: region.loopIn}
		*g.loopOut.slot(g.copies) = slot{buf: payload, size: len(payload)}
		g.copies++
		g.copying = true
	}
	g.loopIn.post(g.copies)
	g.loopOut.post(g.copies)
	moved = g.loopOut.collect()
	moved = g.loopIn.collect() || moved
	g.copying = min(g.loopOut.finished, g.loopIn.finished) < g.copies
	return !g.copying, moved
}
