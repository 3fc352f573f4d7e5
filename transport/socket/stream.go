package socket

import "github.com/weftccl/weft/transport"

const (
	// joinLimit is the longest body that is copied in behind its header, which
	// is cheaper than having the kernel gather the two.
	joinLimit = 1024

	// framing is the most that a piece of one record adds to its body.
	framing = headerSize + 2*maxTag

	// What a stream reads when it looks for a header. Copying a message of up to
	// longReadAhead a second time is cheaper than another system call.
	minReadAhead   = framing + transport.EagerLimit
	longReadAhead  = framing + 16<<10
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

	readByPeer bool // its FIN says that it read all that had come, and acknowledges every byte
}

// piece is a stream's part of a segment.
type piece struct {
	seq            uint64
	offset, length int
}

// longestRecord is where a piece's body is cut. Unprotected, the cuts do not show.
func (p protection) longestRecord() int {
	if p == unprotected {
		return callLimit
	}
	return recordSize
}

type outgoing struct {
	queue     ring[piece]
	begun     bool // the first piece is being written
	announces bool // with flagCoalesced

	head, body, tail []byte // what is left to write of the current record
	rest             []byte // of the piece, in no record yet
	pipe             *pipe  // set while the body's pages are being spliced

	codec  codec
	sealed loan
	buf    [framing + joinLimit]byte
	tag    [sumSize]byte
}

func (o *outgoing) begin(h *header, body []byte) {
	h.put(o.buf[:])
	o.begun = true
	o.rest = body
	o.nextRecord(o.codec.seal(o.buf[:0], o.buf[:headerSize]))
}

// nextRecord puts the next record of the body behind head, which is the start of buf.
func (o *outgoing) nextRecord(head []byte) {
	data := o.rest[:min(len(o.rest), o.codec.longestRecord())]
	o.rest = o.rest[len(data):]
	switch {
	case len(data) == 0:
		o.head = head
	case len(data) <= joinLimit && useJoinedHeader:
		o.head = o.codec.seal(head, data)
	case o.codec.protection == encrypted:
		o.head = o.codec.seal(append(o.sealed.take()[:0], head...), data)
	default:
		o.head, o.body = head, data
		o.tail = o.codec.appendTag(o.tag[:0], data)
	}
}

// step writes what it can of the piece without waiting, up to about callLimit.
func (o *outgoing) step(fd int) (done, moved bool, err error) {
	for range callLimit / o.codec.longestRecord() {
		if o.written() {
			o.nextRecord(o.buf[:0])
		}
		var wrote bool
		if o.pipe != nil && len(o.body)+o.pipe.held > 0 {
			wrote, err = o.splice(fd)
		} else {
			wrote, err = o.write(fd)
		}
		moved = moved || wrote
		if !o.written() {
			break
		}
		if len(o.rest) == 0 {
			return true, moved, err
		}
	}
	return false, moved, err
}

// written reports whether the kernel has the whole of the current record.
func (o *outgoing) written() bool {
	return len(o.head)+len(o.body)+len(o.tail) == 0 && (o.pipe == nil || o.pipe.held == 0)
}

func (o *outgoing) write(fd int) (moved bool, err error) {
	n, err := sendParts(fd, len(o.rest) > 0, o.head, o.body, o.tail)
	fromHead := min(n, len(o.head))
	fromBody := min(n-fromHead, len(o.body))
	o.head = o.head[fromHead:]
	o.body = o.body[fromBody:]
	o.tail = o.tail[n-fromHead-fromBody:]
	return n > 0, err
}

func (o *outgoing) end() {
	if o.pipe != nil {
		o.pipe.release()
		o.pipe = nil
	}
	o.sealed.giveBack()
	o.begun = false
	o.body, o.rest = nil, nil
}

type incoming struct {
	header
	parsed bool // header is the next piece's
	begun  bool // body and left say where that piece goes
	over   bool // a read has failed

	body []byte // what is left to fill; nil for a message that does not fit
	left int    // bytes of the piece that are not yet checked

	// The current record is read into body if it can be checked there, with its tag
	// in buf, and else into staged.
	record     []byte
	got        int
	staged     loan
	checkFirst bool // see Options
	codec      codec

	start, end int // the part of buf that was read ahead
	buf        []byte
	budget     *budget // pays for buf beyond minReadAhead
	burst      burstReader
}

// readHeader reads ahead, so that a message of about the expected length takes
// one call if it is short.
func (in *incoming) readHeader(fd, expected int) (moved bool, err error) {
	size := headerSize + in.codec.tagSize()
	if in.end-in.start < size {
		if in.burst.pausing() {
			return false, nil
		}
		rest := in.buf[in.start:in.end]
		room := in.grow(in.readAhead(expected))
		in.start, in.end = 0, copy(in.buf, rest)
		n, err := in.burst.read(fd, in.buf[in.end:room], nil)
		in.end += n
		if in.end < size {
			return n > 0, err
		}
	}
	record := in.consume(size)
	if err = in.codec.open(record, record); err == nil {
		err = in.parse(record)
	}
	in.parsed = err == nil
	in.burst.active = in.flags&flagCoalesced != 0
	return true, err
}

// consume takes bytes that were read ahead.
func (in *incoming) consume(n int) []byte {
	in.start += n
	return in.buf[in.start-n : in.start]
}

func (in *incoming) readAhead(expected int) int {
	switch whole := framing + expected; {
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

// begin says where the piece goes. With no body, it is checked and dropped.
func (in *incoming) begin(body []byte) {
	in.begun = true
	in.body = body
	in.left = int(in.length)
}

// step reads what it can of the piece without waiting, up to about callLimit.
func (in *incoming) step(fd int) (done, moved bool, err error) {
	for checked := 0; in.left > 0; {
		n := min(in.left, recordSize)
		if in.body != nil {
			n = min(in.left, in.codec.longestRecord())
		}
		whole, read, err := in.readRecord(fd, n)
		moved = moved || read
		if !whole || err != nil {
			return false, moved, err
		}
		in.body = in.body[min(n, len(in.body)):]
		in.left -= n
		checked += n
		if checked >= callLimit && in.left > 0 {
			return false, true, nil
		}
	}
	in.endPiece()
	return true, moved, nil
}

func (in *incoming) endPiece() {
	in.body, in.record = nil, nil
	in.staged.giveBack()
}

// readRecord advances the record that holds the next n bytes of the piece.
func (in *incoming) readRecord(fd, n int) (whole, moved bool, err error) {
	size := n + in.codec.tagSize()
	if in.record == nil {
		if in.end-in.start >= size {
			return true, true, in.open(in.consume(size), n)
		}
		if p := in.codec.protection; in.body != nil && (p == unprotected || p == checksummed && !in.checkFirst) {
			in.record = in.body[:n]
		} else {
			in.record = in.staged.take()[:size]
		}
		in.got = copy(in.record, in.buf[in.start:in.end])
		in.start, in.end = 0, copy(in.buf, in.buf[in.start+in.got:in.end])
	}
	// The same call brings the tag, and the start of what follows.
	ahead := in.buf[in.end:minReadAhead]
	if in.codec.protection == unprotected {
		ahead = nil
	}
	read, err := in.burst.read(fd, in.record[in.got:], ahead)
	inRecord := min(read, len(in.record)-in.got)
	in.got += inRecord
	in.end += read - inRecord
	if in.got+in.end < size {
		return false, read > 0, err
	}
	record := in.record
	in.record = nil
	if len(record) == size && in.staged.buffer != nil {
		return true, true, in.open(record, n)
	}
	return true, true, in.codec.checkTag(record, in.consume(size-n))
}

// open checks a record of n bytes, and puts them in body.
func (in *incoming) open(record []byte, n int) error {
	if in.body != nil && !in.checkFirst {
		return in.codec.open(in.body[:n], record)
	}
	err := in.codec.open(record, record)
	if err == nil {
		copy(in.body, record[:n])
	}
	return err
}
