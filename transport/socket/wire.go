package socket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// Limits on what a peer may ask for.
const (
	maxNICs        = 32
	maxAddrs       = 4 // for each NIC
	maxRailStreams = 16
	maxStreams     = 64 // for data, in one session
	maxSpan        = 64 << 20
)

var (
	errProtocol   = errors.New("the peer broke the socket protocol")
	errPeerClosed = errors.New("the peer closed the connection")
)

func protocolError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errProtocol, fmt.Sprintf(format, args...))
}

var order = binary.LittleEndian

// header comes before each piece on a stream. It describes the piece fully, so
// the streams need no order among themselves.
type header struct {
	seq    uint64 // the segment's number
	ack    uint64 // how many segments the sender has received
	tag    uint64 // the message's
	size   uint64 // the message's length
	span   uint32 // the segment's length
	offset uint32 // where the piece starts in the segment
	length uint32 // the piece's length
	flags  uint32
}

const headerSize = 48

const (
	// flagAck asks for an acknowledgement at once. Without it, the
	// acknowledgement rides on the next header that goes the other way.
	flagAck = 1 << iota

	// flagSpliced says that the kernel reads the piece from the sender's own pages.
	flagSpliced

	// flagCoalesced says that what follows may wait for the kernel's acknowledgement.
	flagCoalesced

	// flagShared marks a notice: the message itself comes by the lanes, from the one in offset on.
	flagShared

	allFlags = 1<<iota - 1
)

func (h *header) shared() bool { return h.flags&flagShared != 0 }

func (h *header) put(b []byte) {
	_ = b[headerSize-1]
	order.PutUint64(b, h.seq)
	order.PutUint64(b[8:], h.ack)
	order.PutUint64(b[16:], h.tag)
	order.PutUint64(b[24:], h.size)
	order.PutUint32(b[32:], h.span)
	order.PutUint32(b[36:], h.offset)
	order.PutUint32(b[40:], h.length)
	order.PutUint32(b[44:], h.flags)
}

func (h *header) parse(b []byte) error {
	_ = b[headerSize-1]
	*h = header{
		seq: order.Uint64(b), ack: order.Uint64(b[8:]), tag: order.Uint64(b[16:]), size: order.Uint64(b[24:]),
		span: order.Uint32(b[32:]), offset: order.Uint32(b[36:]), length: order.Uint32(b[40:]), flags: order.Uint32(b[44:]),
	}
	fits := h.offset <= h.span && h.length <= h.span-h.offset && (h.length > 0 || h.size == 0)
	if h.shared() {
		fits = h.span == 0 && h.length == 0
	}
	if !fits || h.size > math.MaxInt || h.span > maxSpan || uint64(h.span) > h.size || h.flags&^allFlags != 0 {
		return protocolError("impossible header %+v", *h)
	}
	return nil
}

// A control frame is a kind, a rail, six spare bytes and a value. These frames have
// a stream of their own, so that none is stuck behind data that nobody has asked for.
const controlSize = 16

const (
	controlAck     = 1 + iota // this many segments have been received
	controlShare              // the rail should carry this many parts in shareScale
	controlClosing            // the sender receives no more, and sends this many segments in all
	controlBye                // the answer: those segments have been received, or never will be
	controlLanes              // the dialler has all the lanes
)

const shareScale = 1 << 20

func appendControl(b []byte, kind, rail byte, value uint64) []byte {
	return order.AppendUint64(append(b, kind, rail, 0, 0, 0, 0, 0, 0), value)
}

// hello is what the dialler says on each stream of a new session, still in TLS.
type hello struct {
	Generation uint64 // of the session; rises with each attempt
	Received   uint64 // where the listener resumes
	Index      uint8  // 0 for control, then the data streams, rail by rail
	Count      uint8
	Dialler    uint8 // the rail's NICs, as positions in the two offers
	Listener   uint8
	WithinHost bool // as the dialler sees it
}

// welcome is the listener's answer on each stream, once it has them all. Records follow.
type welcome struct {
	Received   uint64 // where the dialler resumes
	WithinHost bool   // as both ends see it

	// The listener lost its last session to a damaged record, on this rail.
	Damaged           bool
	Dialler, Listener uint8
}
