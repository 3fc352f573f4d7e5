package flow

import (
	"encoding/binary"

	"github.com/weftccl/weft/transport"
)

const (
	window    = 32 // messages sent and not yet counted
	maxGrants = 16 // pieces granted and not yet retired
	maxWrites = 32 // writes of pieces that have not completed
	maxChunks = 8  // staging chunks that one direction of a session may hold

	minPiece = 32 << 10
	maxPiece = 1 << 20

	headerSize = 16 // tag, length
	grantSize  = 40
	lineSize   = 64

	// gpuLine is what no write may split: NCCL's LL128 reads a buffer while it fills.
	gpuLine = 128

	// MaxUnanswered is the most immediates that a queue pair can get before its
	// owner has answered any: frames, counts, grants and pieces.
	MaxUnanswered = 2*window + 2*maxGrants

	// ScratchSize is the length of the area, at the start of a session's memory,
	// that the protocol leaves for proving a path: one packet of the largest MTU.
	ScratchSize = 4096
)

// Layout is the size of a session's rings in bytes, which both ends must share.
type Layout int

// The layouts that exist.
const (
	Small  Layout = 8 << 10
	Medium Layout = 32 << 10
	Large  Layout = 128 << 10
)

// Valid says that l is one of the layouts.
func (l Layout) Valid() bool { return l == Small || l == Medium || l == Large }

// Size is the memory that a session needs.
func (l Layout) Size() int { return l.inRing() + l.ringSpan() }

// eager is the longest message that travels inside its frame.
func (l Layout) eager() int { return max(transport.EagerLimit, int(l)/4) }

// byGrant is set in the length of a frame that does not hold its message.
const byGrant = 1 << 63

// extent is a message's length, and the bytes of it in its frame: all or none.
type extent struct{ length, framed int }

func (e extent) inFrame() bool { return e.framed == e.length }

func (e extent) frameSize() int { return (headerSize + e.framed + lineSize - 1) &^ (lineSize - 1) }

// ringSpan leaves room past the ring's end, so that no frame has to wrap.
func (l Layout) ringSpan() int { return int(l) + extent{framed: l.eager()}.frameSize() }

func (l Layout) offset(position uint64) int { return int(position & uint64(l-1)) }

// Where the parts lie. Each "out" area is written to the peer's "in" area.
const (
	outGrants = ScratchSize
	inGrants  = outGrants + maxGrants*grantSize
	outRing   = inGrants + maxGrants*grantSize
)

func (l Layout) inRing() int { return outRing + l.ringSpan() }

func grantOffset(n uint64) int { return int(n%maxGrants) * grantSize }

// A write's immediate data is two bits of kind, then the low bits of the
// grant's number for a piece, and of the count of messages received otherwise.
const (
	immFrame = iota
	immGrant
	immCount
	immPiece

	immBits = 30
	immMask = 1<<immBits - 1
)

func makeImm(kind uint32, value uint64) uint32 { return kind<<immBits | uint32(value)&immMask }

func splitImm(imm uint32) (kind, value uint32) { return imm >> immBits, imm & immMask }

// grant asks for bytes [offset, offset+size) of a message.
type grant struct {
	message, offset, addr uint64
	size, key, qp         uint32
}

var order = binary.LittleEndian

func (g *grant) put(b []byte) {
	order.PutUint64(b, g.message)
	order.PutUint64(b[8:], g.offset)
	order.PutUint64(b[16:], g.addr)
	order.PutUint32(b[24:], g.size)
	order.PutUint32(b[28:], g.key)
	order.PutUint32(b[32:], g.qp)
}

func readGrant(b []byte) grant {
	return grant{
		message: order.Uint64(b), offset: order.Uint64(b[8:]), addr: order.Uint64(b[16:]),
		size: order.Uint32(b[24:]), key: order.Uint32(b[28:]), qp: order.Uint32(b[32:]),
	}
}
