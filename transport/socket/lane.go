package socket

import (
	"time"

	"github.com/weftccl/weft/transport"
)

const (
	// joinLimit is the longest body that is copied in behind its header, which
	// is cheaper than having the kernel gather the two.
	joinLimit = 1024

	// callLimit bounds one system call, which the Go scheduler cannot interrupt.
	callLimit = 1 << 20
)

// lane is one TCP stream that carries pieces both ways.
type lane struct {
	fd   int
	rail *rail
	out  outgoing
	in   incoming
}

// piece is a lane's part of a segment.
type piece struct {
	seq            uint64
	offset, length int
}

type outgoing struct {
	queue ring[piece]
	begun bool // the first piece is in head and body

	timed bool          // the piece could go either way, as a copy or lent
	spent time.Duration // in the calls that moved it

	head, body []byte // what is left to write
	pipe       *pipe  // set while the body's pages are being lent
	buf        [headerSize + joinLimit]byte
}

func (o *outgoing) begin(h *header, body []byte) {
	h.put(o.buf[:])
	o.begun, o.head, o.body = true, o.buf[:headerSize], body
	if len(body) <= joinLimit {
		o.head, o.body = append(o.head, body...), nil
	}
}

// step writes what it can of the piece without waiting.
func (o *outgoing) step(fd int) (done, moved bool, err error) {
	if !o.timed {
		return o.write(fd)
	}
	start := time.Now()
	if done, moved, err = o.write(fd); moved {
		o.spent += time.Since(start)
	}
	return done, moved, err
}

func (o *outgoing) write(fd int) (done, moved bool, err error) {
	body := o.body[:min(len(o.body), callLimit)]
	if o.pipe != nil {
		return o.lend(fd, body)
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
	o.begun, o.body, o.pipe, o.spent = false, nil, nil, 0
}

type incoming struct {
	header
	parsed bool // header is the next piece's
	begun  bool // body and skip say where that piece goes

	body []byte // what is left to fill
	skip int    // what is left of a message that does not fit

	start, end int // the part of buf that was read ahead
	buf        [headerSize + transport.EagerLimit]byte
}

// readHeader reads ahead, so that a short message takes one call.
func (in *incoming) readHeader(fd int) (moved bool, err error) {
	if in.end-in.start < headerSize {
		in.start, in.end = 0, copy(in.buf[:], in.buf[in.start:in.end])
		n, err := recv(fd, in.buf[in.end:])
		if in.end += n; in.end < headerSize {
			return n > 0, err
		}
	}
	err = in.parse(in.buf[in.start:])
	in.start += headerSize
	in.parsed = err == nil
	return true, err
}

func (in *incoming) begin(body []byte, skip int) {
	copied := copy(body, in.buf[in.start:in.end])
	skipped := min(skip, in.end-in.start)
	in.start += copied + skipped
	in.begun, in.body, in.skip = true, body[copied:], skip-skipped
}

// step reads what it can of the piece without waiting.
func (in *incoming) step(fd int) (done, moved bool, err error) {
	var n int
	switch {
	case len(in.body) > 0:
		n, err = recv(fd, in.body[:min(len(in.body), callLimit)])
		in.body = in.body[n:]
	case in.skip > 0:
		n, err = recv(fd, in.buf[:min(in.skip, len(in.buf))])
		in.skip -= n
	}
	if done = len(in.body)+in.skip == 0; done {
		in.body = nil
	}
	return done, n > 0, err
}
