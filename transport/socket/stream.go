package socket

import "github.com/weftccl/weft/transport"

const (
	// joinLimit is the longest body that is copied in behind its header, which
	// is cheaper than having the kernel gather the two.
	joinLimit = 1024

	// What a stream reads when it looks for a header. Copying a message of up to
	// longReadAhead a second time is cheaper than another system call.
	minReadAhead   = headerSize + transport.EagerLimit
	longReadAhead  = headerSize + 16<<10
	burstReadAhead = 64 << 10

	// callLimit bounds one system call, which the Go scheduler cannot interrupt.
	callLimit = 1 << 20
)

// dataStream is one TCP stream that carries pieces both ways.
type dataStream struct {
	fd   int
	rail *rail
	out  outgoing
	in   incoming
}

// piece is a stream's part of a segment.
type piece struct {
	seq            uint64
	offset, length int
}

type outgoing struct {
	queue     ring[piece]
	begun     bool // the first piece is in head and body
	announces bool // with flagCoalesced

	head, body []byte // what is left to write
	pipe       *pipe  // set while the body's pages are being spliced
	buf        [headerSize + joinLimit]byte
}

func (o *outgoing) begin(h *header, body []byte) {
	h.put(o.buf[:])
	o.begun = true
	o.head, o.body = o.buf[:headerSize], body
	if len(body) <= joinLimit && useJoinedHeader {
		o.head, o.body = append(o.head, body...), nil
	}
}

// step writes what it can of the piece without waiting.
func (o *outgoing) step(fd int) (done, moved bool, err error) {
	body := o.body[:min(len(o.body), callLimit)]
	if o.pipe != nil {
		return o.splice(fd, body)
	}
	n, err := send(fd, o.head, body)
	fromHead := min(n, len(o.head))
	o.head, o.body = o.head[fromHead:], o.body[n-fromHead:]
	return len(o.head)+len(o.body) == 0, n > 0, err
}

func (o *outgoing) end() {
	if o.pipe != nil {
		o.pipe.release()
	}
	o.begun = false
	o.body, o.pipe = nil, nil
}

type incoming struct {
	header
	parsed bool // header is the next piece's
	begun  bool // body and skip say where that piece goes

	body []byte // what is left to fill
	skip int    // what is left of a message that does not fit

	start, end int // the part of buf that was read ahead
	buf        []byte
	budget     *budget // pays for buf beyond minReadAhead
	burst      burstReader
}

// readHeader reads ahead, so that a message of about the expected length takes
// one call if it is short.
func (in *incoming) readHeader(fd, expected int) (moved bool, err error) {
	if in.end-in.start < headerSize {
		if in.burst.pausing() {
			return false, nil
		}
		rest := in.buf[in.start:in.end]
		room := in.grow(in.readAhead(expected))
		in.start, in.end = 0, copy(in.buf, rest)
		n, err := in.burst.read(fd, in.buf[in.end:room])
		in.end += n
		if in.end < headerSize {
			return n > 0, err
		}
	}
	err = in.parse(in.buf[in.start:])
	in.start += headerSize
	in.parsed = err == nil
	in.burst.active = in.flags&flagCoalesced != 0
	return true, err
}

func (in *incoming) readAhead(expected int) int {
	switch whole := headerSize + expected; {
	case whole > longReadAhead:
		return minReadAhead
	case in.burst.active:
		return burstReadAhead
	case whole > minReadAhead && useReadAhead:
		return longReadAhead
	default:
		return minReadAhead
	}
}

// grow makes room in buf, as far as the budget allows, and returns how much.
func (in *incoming) grow(room int) int {
	if len(in.buf) < room && in.budget.takeSpare(room-len(in.buf)) {
		in.buf = make([]byte, room)
	}
	return min(room, len(in.buf))
}

func (in *incoming) free() {
	if spare := len(in.buf) - minReadAhead; spare > 0 {
		in.budget.add(spare)
	}
	in.buf = nil
}

func (in *incoming) begin(body []byte, skip int) {
	copied := copy(body, in.buf[in.start:in.end])
	skipped := min(skip, in.end-in.start)
	in.start += copied + skipped
	in.begun = true
	in.body = body[copied:]
	in.skip = skip - skipped
}

// step reads what it can of the piece without waiting.
func (in *incoming) step(fd int) (done, moved bool, err error) {
	var n int
	switch {
	case len(in.body) > 0:
		n, err = in.burst.read(fd, in.body[:min(len(in.body), callLimit)])
		in.body = in.body[n:]
	case in.skip > 0:
		n, err = in.burst.read(fd, in.buf[:min(in.skip, len(in.buf))])
		in.skip -= n
	}
	done = len(in.body)+in.skip == 0
	if done {
		in.body = nil
	}
	return done, n > 0, err
}
