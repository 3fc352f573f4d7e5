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

	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/transport"
)

const (
	// burst is the most cells that one call writes, and the most that it reads.
	burst = 8

	// receiptEvery is how many inline messages share a receipt.
	receiptEvery = cellCount / 4

	// livenessEvery is how many fruitless polls pass between two looks at the
	// socket, for a driver that never arms.
	livenessEvery = 1 << 13

	// A message is cut into about chunksWanted chunks of at least minChunk bytes.
	chunksWanted = 4
	minChunk     = 8 << 10

	// A message this long would only flush the receiver's cache.
	streamFrom = 8 << 20
)

type conn struct {
	mine, theirs *lane
	pool         []byte
	slotShift    byte
	slots        slotList
	err          error

	sends      transport.Queue
	sendOffset int
	written    uint32 // cells
	peerRead   uint32 // of those, as of the last receipt
	peerFlips  uint32
	router     router

	recvs      transport.Queue
	recvOffset int
	read       uint32 // cells
	flips      uint32

	sent, received atomic.Uint64 // bytes

	idlePolls uint32
	peerGone  bool

	peer     string
	segment  *shmem.Segment
	socket   *shmem.PeerSocket
	endpoint *endpoint
}

func newConn(segment *shmem.Segment, socket *shmem.PeerSocket, slotShift byte, link transport.Link) *conn {
	lanes, side := (*[2]lane)(unsafe.Pointer(&segment.Mem[0])), uint8(1)
	if link.First {
		side = 0
	}
	c := &conn{
		mine: &lanes[side], theirs: &lanes[1-side], pool: segment.Mem[lanesSize:], slotShift: slotShift,
		peer: link.Peer, segment: segment, socket: socket,
	}
	for i := range uint8(slotCount / 2) {
		c.slots.pushCold(side*slotCount/2 + i)
	}
	return c
}

func (c *conn) Send(r *transport.Request) {
	c.sends.Push(r)
	for i := 0; i < burst && c.sends.Front() != nil && c.writeCell(); i++ {
	}
}

func (c *conn) Recv(r *transport.Request) {
	c.recvs.Push(r)
	for i := 0; i < burst && c.recvs.Front() != nil && c.readCell(); i++ {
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

// advance reads and writes by turns, so that a slot is refilled while warm.
func (c *conn) advance() (moved bool) {
	for range burst {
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
	if c.err != nil || !c.hasRoom(inline) && (!c.takeReceipt() || !c.hasRoom(inline)) {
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
		c.sendOffset, r.Done = 0, true
		if !inline && len(r.Buf) < routedFrom {
			c.warmNextSlot(len(r.Buf))
		}
	}
	return true
}

// warmNextSlot bets that the next message is like the last, and fetches its
// lines while nobody waits for them.
func (c *conn) warmNextSlot(length int) {
	if c.slots.count > 0 || c.takeReceipt() && c.slots.count > 0 {
		cacheline.Claim(unsafe.Pointer(unsafe.SliceData(c.slot(c.slots.warmest()))), length)
	}
}

func (c *conn) writeChunk(message []byte) chunk {
	size := min(max((len(message)/chunksWanted+63)&^63, minChunk), 1<<c.slotShift)
	piece := chunk{slot: c.slots.popWarm(), length: min(size, len(message)-c.sendOffset)}
	c.router.copy(c.slot(piece.slot), message[c.sendOffset:][:piece.length])
	c.sendOffset += piece.length
	return piece
}

func (c *conn) hasRoom(inline bool) bool {
	return c.written-c.peerRead < cellCount && (inline || c.slots.count > 0)
}

func (c *conn) slot(i uint8) []byte {
	return c.pool[int(i)<<c.slotShift:][:1<<c.slotShift]
}

// takeReceipt learns which cells and slots the peer has freed. It costs a cache
// miss, so it waits until this end has run out.
func (c *conn) takeReceipt() bool {
	receipt := c.theirs.receipt.Load()
	read, flips := uint32(receipt), uint32(receipt>>32)
	handed := flips ^ c.peerFlips
	if c.written-read > cellCount || uint64(handed)>>slotCount != 0 || handed&c.slots.owned != 0 {
		return c.garbled()
	}
	c.peerRead, c.peerFlips = read, flips
	for ; handed != 0; handed &= handed - 1 {
		c.slots.pushCold(uint8(bits.TrailingZeros32(handed)))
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
	case piece.length == 0, piece.length > min(1<<c.slotShift, r.N-c.recvOffset),
		piece.slot >= slotCount, c.slots.owned&(1<<piece.slot) != 0:
		return c.garbled()
	default:
		c.readChunk(r, piece)
	}
	if c.read++; piece.length > 0 || c.read%receiptEvery == 0 {
		c.mine.receipt.Store(uint64(c.read) | uint64(c.flips)<<32)
		c.wake(wantsRoom)
	}
	if c.recvOffset == r.N {
		c.recvs.Pop()
		c.received.Add(uint64(r.N))
		c.recvOffset, r.Done = 0, true
	}
	return true
}

func (c *conn) readChunk(r *transport.Request, piece chunk) {
	switch src := c.slot(piece.slot)[:piece.length]; {
	case r.N > len(r.Buf): // The message is dropped.
	case r.N >= streamFrom:
		stream(r.Buf[c.recvOffset:], src)
	default:
		copy(r.Buf[c.recvOffset:], src)
	}
	c.recvOffset += piece.length
	c.slots.pushWarm(piece.slot)
	c.flips ^= 1 << c.slots.popCold()
}

func (c *conn) garbled() bool {
	c.err = fmt.Errorf("shm: %s wrote garbage to the shared segment", c.peer)
	return false
}

// wake wake-ups if the peer sleeps for this news. The peer stores armed and then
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
	c.mine, c.theirs, c.pool, c.err = nil, nil, nil, net.ErrClosed
	c.endpoint.conns.Add(-1)
	return errors.Join(c.socket.Close(), c.segment.Close())
}
