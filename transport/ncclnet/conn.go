package ncclnet

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// A message is cut into fragments of one slot each. A fragment starts with the
// message's tag and length, since a plugin reports neither.
const (
	headerSize  = 16
	slotSize    = 128 << 10
	minSlotSize = transport.EagerLimit + headerSize

	// endMark stands for the length in the fragments that end a direction. Their
	// tag counts the fragments that have reached the closing end, and their payload
	// the pieces of GPU memory that it has sent and received. A whole ring of
	// them is sent, so that every posted receive completes: plugins cannot
	// cancel one, and some take a close with open requests for a fault.
	endMark    = math.MaxUint64
	endPayload = 16

	// fromGPU is set in the length of a fragment that only announces its message.
	fromGPU = 1 << 63

	never = math.MaxUint64 >> 1 // a fragment number that is not reached
)

// closeGrace bounds the wait for the end marks of a peer that may be dead.
var closeGrace = 250 * time.Millisecond

// A conn copies messages through two rings of registered memory. Receives are
// always posted, so short sends finish early and the plugin never sees, or has
// to register, the caller's host memory.
type conn struct {
	endpoint    *endpoint
	plugin      *plugin
	peer        string
	devices     []int // one for each rail
	memory      []byte
	slotSize    int
	peerHandles []byte
	spare       []byte // the rest of their page
	traffic     []struct{ sent, received atomic.Uint64 }

	mu     sync.Mutex // between the driver and the endpoint's progress goroutine
	closed bool
	err    error // what Poll has reported

	out             ring
	sends           transport.Queue
	sendOffset      int
	staged, retired uint64               // fragments filled, and reported to the driver
	ends            []*transport.Request // by slot: the send that ends there
	endFrom         uint64

	in             ring
	recvs          transport.Queue
	recvOffset     uint64
	checked, taken uint64 // fragments found sound, and copied out
	peerEndFrom    uint64
	peerGot        uint64 // fragments that the peer had when it closed

	gpu gpuRings
}

func newConn(e *endpoint, peer string, devices []int, slotSize int, gpu bool) (*conn, error) {
	slots := max(8, 4*len(devices))
	page := unix.Getpagesize()
	ringSize := slots * slotSize
	ringSpace := (ringSize + page - 1) / page * page // some plugins register whole pages only
	size := 2*ringSpace + page
	if gpu {
		size += (gpuSlots*slotSize + page - 1) / page * page
	}
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("mapping buffers for the plugin: %w", err)
	}
	c := &conn{
		endpoint: e, plugin: e.plugin, peer: peer, devices: devices, memory: memory, slotSize: slotSize,
		out:         newRing(e.plugin, true, memory[:ringSize], slotSize, len(devices)),
		in:          newRing(e.plugin, false, memory[ringSpace:][:ringSize], slotSize, len(devices)),
		peerHandles: memory[2*ringSpace:][:len(devices)*handleSize],
		spare:       memory[2*ringSpace:][maxRails*handleSize : page],
		gpu:         gpuRings{bounce: memory[2*ringSpace+page:]},
		ends:        make([]*transport.Request, slots),
		traffic:     make([]struct{ sent, received atomic.Uint64 }, len(devices)),
		endFrom:     never, peerEndFrom: never,
	}
	for _, r := range c.gpu.all() {
		*r = ring{plugin: e.plugin, memory: memory, slots: make([]slot, gpuSlots), rails: make([]pluginComm, 1)}
	}
	c.gpu.out.sending, c.gpu.loopOut.sending = true, true
	if !gpu {
		c.gpu.err = errNoGPU
	}
	return c, nil
}

func (c *conn) Send(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sends.Push(r)
	if !c.closed {
		c.stage()
	}
}

func (c *conn) Recv(r *transport.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recvs.Push(r)
}

func (c *conn) Poll() (moved bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false, net.ErrClosed
	}
	moved = c.advance()
	moved = c.retire() || moved
	moved = c.sendDirect() || moved
	moved = c.stage() || moved
	moved = c.deliver() || moved
	if !moved && c.err == nil {
		c.err = c.failure()
	}
	return moved, c.err
}

// Arm has nothing to offer: a plugin shows no descriptor.
func (c *conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) { return watch, false }

// advance works the plugin, and touches no request of the driver's.
func (c *conn) advance() (moved bool) {
	c.in.post(min(c.taken, c.peerEndFrom) + c.in.size())
	moved = c.in.collect()
	c.check()
	if c.peerEndFrom != never {
		c.sendEndMarks()
	}
	c.out.post(c.staged)
	return c.out.collect() || moved
}

// stage copies queued sends into free slots.
func (c *conn) stage() (moved bool) {
	for r := c.sends.Front(); r != nil && c.staged < c.retired+c.out.size() && c.endFrom == never; r = c.sends.Front() {
		if c.gpu.sending != nil { // a later send that finished first could not be delivered without it
			break
		}
		s := c.out.slot(c.staged)
		if r.GPU && len(r.Buf) > 0 {
			s.setHeader(r.Tag, uint64(len(r.Buf))|fromGPU, 0)
			c.gpu.sending, c.gpu.announced = c.sends.Pop(), c.staged+1
		} else {
			c.fill(s, r)
		}
		c.staged++
		c.out.post(c.staged)
		moved = true
	}
	return moved
}

func (c *conn) fill(s *slot, r *transport.Request) {
	n := copy(s.buf[headerSize:], r.Buf[c.sendOffset:])
	s.setHeader(r.Tag, uint64(len(r.Buf)), n)
	c.traffic[c.staged%uint64(len(c.traffic))].sent.Add(uint64(n))
	c.sendOffset += n
	if c.sendOffset == len(r.Buf) {
		c.ends[c.staged%c.out.size()] = c.sends.Pop()
		c.sendOffset = 0
	}
}

// retire finishes the sends that the plugin, or a closing peer, has confirmed.
func (c *conn) retire() (moved bool) {
	for ; c.retired < min(max(c.out.finished, c.peerGot), c.endFrom); c.retired++ {
		if end := &c.ends[c.retired%c.out.size()]; *end != nil {
			(*end).Done = true
			*end = nil
		}
		moved = true
	}
	return moved
}

// check looks over the fragments that have arrived, up to the first end mark.
func (c *conn) check() {
	for ; c.checked < c.in.finished && c.peerEndFrom == never; c.checked++ {
		s := c.in.slot(c.checked)
		if s.size < headerSize || s.size > len(s.buf) {
			c.in.err = fmt.Errorf("the plugin %s delivered a fragment of %d bytes", c.plugin.file, s.size)
			return
		}
		if tag, length := s.header(); length == endMark {
			c.peerEndFrom = c.checked
			c.peerGot = min(tag, c.out.posted)
			c.gpu.peerSent = binary.LittleEndian.Uint64(s.buf[headerSize:])
			c.gpu.peerGot = min(binary.LittleEndian.Uint64(s.buf[headerSize+8:]), c.gpu.out.posted)
			c.sendEndMarks()
			return
		}
	}
}

// deliver copies fragments into the queued receives.
func (c *conn) deliver() (moved bool) {
	for r := c.recvs.Front(); r != nil && c.taken < c.checked; r = c.recvs.Front() {
		s := c.in.slot(c.taken)
		tag, length := s.header()
		var done, advanced bool
		if length&fromGPU != 0 {
			length &^= fromGPU
			done, advanced = c.recvDirect(r, int(length))
		} else {
			done, advanced = c.empty(s, r, length)
		}
		moved = moved || advanced
		if !done {
			break
		}
		if c.recvOffset == length {
			c.recvs.Pop()
			r.Tag, r.N = tag, int(length)
			r.Done = true
			c.recvOffset = 0
		}
		c.taken++
	}
	if moved {
		c.in.post(min(c.taken, c.peerEndFrom) + c.in.size())
	}
	return moved
}

// empty moves a fragment of a message of that length to its place in r.
func (c *conn) empty(s *slot, r *transport.Request, length uint64) (done, moved bool) {
	payload := s.buf[headerSize:s.size]
	end := c.recvOffset + uint64(len(payload))
	switch {
	case end > length || end < length && s.size < len(s.buf):
		c.in.err = fmt.Errorf("the plugin %s delivered %d bytes of a message of %d", c.plugin.file, end, length)
		return false, false
	case length == 0 || length > uint64(len(r.Buf)):
	case r.GPU:
		done, moved = c.copyToGPU(r, payload)
		if !done {
			return false, moved
		}
	default:
		copy(r.Buf[c.recvOffset:], payload)
	}
	c.traffic[c.taken%uint64(len(c.traffic))].received.Add(uint64(len(payload)))
	c.recvOffset = end
	return true, true
}

// failure says why an open request will never finish, if that is so.
func (c *conn) failure() error {
	var err error
	sending := c.sends.Front() != nil || c.gpu.sending != nil || c.retired < min(c.staged, c.endFrom)
	switch {
	case !sending && c.recvs.Front() == nil, c.gpu.expects():
	case c.peerEndFrom != never:
		return fmt.Errorf("%s closed the connection", c.peer)
	case c.gpu.failure() != nil:
		err = c.gpu.failure()
	case sending:
		err = cmp.Or(c.out.err, c.in.err)
	default:
		err = c.in.err
	}
	if err != nil {
		return fmt.Errorf("connection to %s: %w", c.peer, err)
	}
	return nil
}

// sendEndMarks ends the outward direction, as far as there are free slots.
func (c *conn) sendEndMarks() {
	c.endFrom = min(c.endFrom, c.staged)
	for ; c.staged < min(c.endFrom, c.out.finished)+c.out.size(); c.staged++ {
		s := c.out.slot(c.staged)
		s.setHeader(c.checked, endMark, endPayload)
		binary.LittleEndian.PutUint64(s.buf[headerSize:], c.gpu.out.finished)
		binary.LittleEndian.PutUint64(s.buf[headerSize+8:], c.gpu.in.finished)
	}
}

// progress keeps receives posted and answers an end mark while the driver is away.
func (c *conn) progress() {
	if c.mu.TryLock() {
		defer c.mu.Unlock()
		for !c.closed && c.advance() {
		}
	}
}

func (c *conn) Close(ctx context.Context) error {
	c.endpoint.forget(c)
	err := c.endpoint.removeCarrier(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	ctx, cancel := context.WithTimeout(ctx, closeGrace)
	defer cancel()
	// Sends that are Done are the plugin's to deliver, so giving up loses nothing.
	_ = wait.Until(ctx, func() (bool, error) {
		c.sendEndMarks()
		c.advance()
		c.taken = c.checked
		return c.out.finished == c.endFrom+c.out.size() && c.in.finished == c.peerEndFrom+c.in.size(), cmp.Or(c.out.err, c.in.err)
	})
	return errors.Join(err, c.release())
}

func (c *conn) release() error {
	err := errors.Join(c.out.close(), c.in.close())
	for _, r := range c.gpu.all() {
		err = errors.Join(err, r.close())
	}
	if err != nil {
		return err // the plugin may still write to the memory, so it stays
	}
	return unix.Munmap(c.memory)
}

func (c *conn) Traffic() []transport.Traffic {
	all := make([]transport.Traffic, len(c.devices))
	for i, device := range c.devices {
		all[i] = transport.Traffic{Device: c.endpoint.devices[device].Name, Sent: c.traffic[i].sent.Load(), Received: c.traffic[i].received.Load()}
	}
	return all
}

func (s *slot) setHeader(tag, length uint64, payload int) {
	binary.LittleEndian.PutUint64(s.buf, tag)
	binary.LittleEndian.PutUint64(s.buf[8:], length)
	s.size = headerSize + payload
}

func (s *slot) header() (tag, length uint64) {
	return binary.LittleEndian.Uint64(s.buf), binary.LittleEndian.Uint64(s.buf[8:])
}
