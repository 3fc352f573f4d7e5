package shm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/transport"
)

const (
	// cellsPerCall is the most cells that one call writes, and the most that it reads.
	cellsPerCall = 8

	// ackEvery is how many inline messages share an ack.
	ackEvery = cellCount / 4

	// livenessEvery is how many idle polls pass between two looks at the
	// socket, for a driver that never arms.
	livenessEvery = 1 << 13

	// A message is cut into about chunksWanted chunks of at least minChunk bytes.
	chunksWanted = 4
	minChunk     = 8 << 10

	// A message this long would only flush the receiver's cache.
	streamFrom = 8 << 20
)

// The optimizations that a benchmark can turn off.
var (
	usePrefetch     = tuning.ShmPrefetch.On()
	useStreamStores = tuning.ShmStreamStores.On()
	useCopyTiming   = tuning.ShmRouteTiming.On()
)

type conn struct {
	mine, theirs *direction
	pool         []byte
	bufferShift  byte
	buffers      bufferList
	err          error

	sends      transport.Queue
	sendOffset int
	written    uint32 // cells
	peerRead   uint32 // of those, as of the last ack
	peerFlips  uint32
	copier     copier

	recvs      transport.Queue
	recvOffset int
	read       uint32 // cells
	flips      uint32 // the upper half of this end's ack

	sent, received atomic.Uint64 // bytes

	idlePolls uint32
	peerGone  bool

	peer     string
	segment  *shmem.Segment
	socket   *shmem.PeerSocket
	endpoint *endpoint
}

func newConn(segment *shmem.Segment, socket *shmem.PeerSocket, bufferShift byte, link transport.Link) *conn {
	directions := (*[2]direction)(unsafe.Pointer(&segment.Mem[0]))
	side := uint8(1)
	if link.First {
		side = 0
	}
	c := &conn{
		mine: &directions[side], theirs: &directions[1-side], pool: segment.Mem[directionsSize:], bufferShift: bufferShift,
		peer: link.Peer, segment: segment, socket: socket,
	}
	for i := range uint8(bufferCount / 2) {
		c.buffers.pushCold(side*bufferCount/2 + i)
	}
	return c
}

func (c *conn) Send(r *transport.Request) {
	c.sends.Push(r)
	for i := 0; i < cellsPerCall && c.sends.Front() != nil && c.writeCell(); i++ {
	}
}

func (c *conn) Recv(r *transport.Request) {
	c.recvs.Push(r)
	for i := 0; i < cellsPerCall && c.recvs.Front() != nil && c.readCell(); i++ {
	}
}

func (c *conn) Poll() (moved bool, err error) {
	if c.advance() {
		return true, nil
	}
	if c.err == nil && c.peerLeft() {
		// It may have written more just before it left.
		if c.advance() {
			return true, nil
		}
		if c.err == nil && (c.sends.Front() != nil || !c.cellWaits()) {
			c.err = fmt.Errorf("shm: %s closed the connection or died", c.peer)
		}
	}
	return false, c.err
}

// advance alternates reads and writes, so that a buffer is refilled while warm.
func (c *conn) advance() (moved bool) {
	for range cellsPerCall {
		got := c.recvs.Front() != nil && c.readCell()
		put := c.sends.Front() != nil && c.writeCell()
		if !got && !put {
			break
		}
		moved = true
	}
	return moved
}

func (c *conn) peerLeft() bool {
	c.idlePolls++
	if c.theirs.closed.Load() != 0 || c.idlePolls%livenessEvery == 0 && !c.socket.Alive() {
		c.peerGone = true
	}
	return c.peerGone
}

func (c *conn) cellWaits() bool {
	return uint32(c.theirs.cells[c.read%cellCount].head.Load()) == c.read+1
}

// writeCell sends the next piece of the oldest send, if there is room.
func (c *conn) writeCell() bool {
	r := c.sends.Front()
	inline := len(r.Buf) <= inlineSize
	if c.err != nil || !c.hasRoom(inline) && (!c.readAck() || !c.hasRoom(inline)) {
		return false
	}
	var piece chunk
	cell := &c.mine.cells[c.written%cellCount]
	if inline {
		copy(cell.inline[:], r.Buf)
	} else {
		piece = c.writeChunk(r.Buf)
	}
	cell.length, cell.tag = uint64(len(r.Buf)), r.Tag
	c.written++
	cell.head.Store(packHead(c.written, piece))
	c.wake(wantsCell)
	if inline || c.sendOffset == len(r.Buf) {
		c.sends.Pop()
		c.sent.Add(uint64(len(r.Buf)))
		c.sendOffset = 0
		r.Done = true
		if !inline && len(r.Buf) < timedFrom && usePrefetch {
			c.prefetchNextBuffer(len(r.Buf))
		}
	}
	return true
}

// prefetchNextBuffer takes the next buffer's cache lines for writing while nobody
// waits for them, assuming that the next message is as long as the last.
func (c *conn) prefetchNextBuffer(length int) {
	if c.buffers.count > 0 || c.readAck() && c.buffers.count > 0 {
		cacheline.Claim(unsafe.Pointer(unsafe.SliceData(c.buffer(c.buffers.warmest()))), length)
	}
}

func (c *conn) writeChunk(message []byte) chunk {
	size := min(max((len(message)/chunksWanted+63)&^63, minChunk), 1<<c.bufferShift)
	piece := chunk{buffer: c.buffers.popWarm(), length: min(size, len(message)-c.sendOffset)}
	c.copier.copy(c.buffer(piece.buffer), message[c.sendOffset:][:piece.length])
	c.sendOffset += piece.length
	return piece
}

func (c *conn) hasRoom(inline bool) bool {
	return c.written-c.peerRead < cellCount && (inline || c.buffers.count > 0)
}

func (c *conn) buffer(i uint8) []byte {
	return c.pool[int(i)<<c.bufferShift:][:1<<c.bufferShift]
}

// readAck learns which cells and buffers the peer has freed. It costs a cache
// miss, so it waits until this end has run out.
func (c *conn) readAck() bool {
	ack := c.theirs.ack.Load()
	read, flips := uint32(ack), uint32(ack>>32)
	handed := flips ^ c.peerFlips
	if c.written-read > cellCount || uint64(handed)>>bufferCount != 0 || handed&c.buffers.owned != 0 {
		return c.garbled()
	}
	c.peerRead, c.peerFlips = read, flips
	for ; handed != 0; handed &= handed - 1 {
		c.buffers.pushCold(uint8(bits.TrailingZeros32(handed)))
	}
	return true
}

// readCell takes the next piece of the oldest receive, if it has come. The peer
// can write to the cell at any time, so each field is read once and checked.
func (c *conn) readCell() bool {
	if c.err != nil {
		return false
	}
	cell := &c.theirs.cells[c.read%cellCount]
	number, piece := unpackHead(cell.head.Load())
	if number != c.read+1 {
		return false
	}
	r := c.recvs.Front()
	if c.recvOffset == 0 {
		r.N, r.Tag = int(min(cell.length, math.MaxInt)), cell.tag
	}
	switch {
	case piece.length == 0 && r.N <= inlineSize:
		copy(r.Buf, cell.inline[:r.N])
		c.recvOffset = r.N
	case piece.length == 0, piece.length > min(1<<c.bufferShift, r.N-c.recvOffset),
		piece.buffer >= bufferCount, c.buffers.owned&(1<<piece.buffer) != 0:
		return c.garbled()
	default:
		c.readChunk(r, piece)
	}
	c.read++
	if piece.length > 0 || c.read%ackEvery == 0 {
		c.mine.ack.Store(uint64(c.read) | uint64(c.flips)<<32)
		c.wake(wantsRoom)
	}
	if c.recvOffset == r.N {
		c.recvs.Pop()
		c.received.Add(uint64(r.N))
		c.recvOffset = 0
		r.Done = true
	}
	return true
}

func (c *conn) readChunk(r *transport.Request, piece chunk) {
	switch src := c.buffer(piece.buffer)[:piece.length]; {
	case r.N > len(r.Buf): // The message is dropped.
	case r.N >= streamFrom && useStreamStores:
		stream(r.Buf[c.recvOffset:], src)
	default:
		copy(r.Buf[c.recvOffset:], src)
	}
	c.recvOffset += piece.length
	c.buffers.pushWarm(piece.buffer)
	c.flips ^= 1 << c.buffers.popCold()
}

func (c *conn) garbled() bool {
	c.err = fmt.Errorf("shm: %s wrote garbage to the shared segment", c.peer)
	return false
}

// wake wakes the peer if it sleeps for this news. The peer stores armed and then
// looks for news; this end has stored the news and now looks at armed. Go's
// atomics are sequentially consistent, so one of them sees the other.
func (c *conn) wake(news uint32) {
	if c.theirs.armed.Load()&news != 0 && c.theirs.armed.Swap(0) != 0 {
		c.socket.Wake()
	}
}

func (c *conn) Arm(watch []transport.Watch) ([]transport.Watch, bool) {
	if c.err != nil {
		return watch, false
	}
	if !c.socket.Drain() {
		c.peerGone = true
	}
	var wants uint32
	if c.recvs.Front() != nil {
		wants |= wantsCell
	}
	if c.sends.Front() != nil {
		wants |= wantsRoom
	}
	c.mine.armed.Store(wants)
	return append(watch, transport.Watch{FD: c.socket.FD()}), true
}

func (c *conn) Traffic() []transport.Traffic {
	return []transport.Traffic{{Device: deviceName, Sent: c.sent.Load(), Received: c.received.Load()}}
}

// Close need not wait: the peer's mapping keeps what was sent.
func (c *conn) Close(context.Context) error {
	if c.mine == nil {
		return nil
	}
	c.mine.closed.Store(1)
	c.mine, c.theirs = nil, nil
	c.pool = nil
	c.err = net.ErrClosed
	c.endpoint.conns.Add(-1)
	return errors.Join(c.socket.Close(), c.segment.Close())
}
