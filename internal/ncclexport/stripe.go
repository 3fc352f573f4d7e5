//go:build linux

package ncclexport

// MaxStreams is the most connections that one message is spread over.
const MaxStreams = 16

// minPiece is the least that pays for waking another goroutine.
const minPiece = 256 << 10

// pieceAlign keeps NCCL's 128-byte lines whole: under its LL protocols the GPU
// reads a buffer while it fills.
const pieceAlign = 4096

// A stripe says how a message is spread over the bulk workers. It travels as the
// tag of an empty notice; the tag 0 marks a message that came whole.
type stripe struct {
	size   int
	pieces int
	first  int // the worker of piece 0; the others follow, round the width
	width  int
}

func (s stripe) tag() uint64 {
	return uint64(s.size)<<24 | uint64(s.pieces)<<16 | uint64(s.first)<<8 | uint64(s.width)
}

func parseStripe(tag uint64) (s stripe, ok bool) {
	s = stripe{size: int(tag >> 24), pieces: int(uint8(tag >> 16)), first: int(uint8(tag >> 8)), width: int(uint8(tag))}
	return s, s.width <= MaxStreams && s.first < s.width && 0 < s.pieces && s.pieces <= s.width
}

func (s stripe) worker(piece int) int { return (s.first + piece) % s.width }

// bounds returns where piece i lies in the message.
func (s stripe) bounds(i int) (from, to int) {
	each := (s.size/s.pieces + pieceAlign - 1) / pieceAlign * pieceAlign
	from, to = min(i*each, s.size), min((i+1)*each, s.size)
	if i == s.pieces-1 {
		to = s.size
	}
	return from, to
}
