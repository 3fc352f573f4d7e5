package exec

import (
	"errors"
	"math/bits"
	"sync"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A buffer that is posted on a connection cannot be taken back, so a receiver posts
// its caller's only for a message that has matched. A message travels in one of three ways:
//
//	whole                           if it is short
//	head, body                      if the sender has credit for it
//	offer, (accept), resume, body   otherwise
//
// Credit is for memory, so a receiver can always read on, and no message holds up
// another. It accepts an offer once that has matched, or there is room for it. An accept
// renews the credit, and is all that ever travels back: so a sender that exits leaves
// nothing unread, which would make TCP drop what it has sent.
//
// A GPU's buffer is seen through a window. Its sender always offers, and its receiver
// accepts again as room is freed. Either way the body comes in pieces, each behind a resume.
type frameKind uint8

const (
	frameWhole  frameKind = iota + 1
	frameHead             // holds the length
	frameOffer            // holds the length; offers are numbered from 0
	frameAccept           // has an offer's number for a tag
	frameResume           // has the number of the offer whose body, or next piece of it, follows
	frameBody
)

const (
	// BufferedBytes is the longest message that is sent before it has matched.
	BufferedBytes = 1 << 20

	// window is the most credit that a sender has, and the most that a receiver fills
	// with offers. So one peer's unmatched messages take at most twice this.
	window = 2 << 20

	// maxOffers bounds the offers to one peer that are not yet accepted.
	maxOffers = 1 << 16

	messageOverhead = 128
)

// An accept holds three words: the new limit of the credit, how much of the message may
// be sent, and the length at whose multiples pieces must end, or 0.
const (
	wordBytes   = 8
	acceptBytes = 3 * wordBytes
)

var errProtocol = errors.New("it broke the protocol for messages")

// wholeLimit is the longest message for which a copy costs less than a second frame.
func wholeLimit(transportName string) int {
	if transportName == SharedMemory {
		return 4 << 10
	}
	return 128 << 10
}

// envelope is a frame's transport.Request.Tag.
type envelope uint64

func seal(f frameKind, elem reduce.Type, tag int32) envelope {
	return envelope(f)<<40 | envelope(elem)<<32 | envelope(uint32(tag))
}

func (e envelope) frame() frameKind  { return frameKind(e >> 40) }
func (e envelope) elem() reduce.Type { return reduce.Type(e >> 32) }
func (e envelope) tag() int32        { return int32(e) }

// sizeClass returns the power of two that a message is kept in.
func sizeClass(bytes int) int { return bits.Len(uint(max(bytes, 64) - 1)) }

// cost is the credit that a message takes.
func cost(bytes int) uint64 { return 1<<sizeClass(bytes) + messageOverhead }

// spareBuffers holds *[]byte by size class, up to that of BufferedBytes.
var spareBuffers [21]sync.Pool

func getBuffer(bytes int) *[]byte {
	class := sizeClass(bytes)
	if buf, ok := spareBuffers[class].Get().(*[]byte); ok {
		return buf
	}
	return new(make([]byte, 1<<class))
}

func putBuffer(buf *[]byte) { spareBuffers[sizeClass(len(*buf))].Put(buf) }
