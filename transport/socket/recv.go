package socket

import (
	"errors"

	"github.com/weftccl/weft/transport"
)

// receiver is the receiving half of a connection. It outlives sessions.
//
// It takes one segment at a time. A stream that is ahead waits, and the kernel's
// buffers absorb the difference.
type receiver struct {
	posted  transport.Queue
	held    heldMessages
	seq     uint64 // segments received
	filled  int    // bytes of the first posted request that they hold
	size    uint64 // of that request's message, once filled is not 0
	current partialSegment
	waited  bool // for the current segment

	// unfinished is the shared messages, and those that have come behind one.
	unfinished ring[arrival]
}

// arrival is a receive that has been matched with its message.
type arrival struct {
	request *transport.Request
	shared  bool
}

// partialSegment is the segment that is coming in.
type partialSegment struct {
	begun         bool
	first         header
	claimed, have uint32 // bytes in the pieces that have begun, and ended
	flags         uint32
}

// target is the request that the current segment goes to, if there is one yet.
func (rx *receiver) target() *transport.Request {
	if rx.held.filling != nil || rx.held.whole.Front() != nil {
		return rx.held.filling
	}
	return rx.posted.Front()
}

// receive reads into the posted requests.
func (c *conn) receive(s *session, sweep bool) (moved bool, err error) {
	for range piecesPerPoll {
		r := c.rx.target()
		if r == nil || c.sharing.receives.full() {
			break
		}
		seq := c.rx.seq
		streams := s.streams
		first := 0
		switch {
		case len(r.Buf) < stripeMin && !sweep && !c.rx.current.begun:
			streams = streams[:1] // a message that fits is not striped
		case s.own == nil:
			first = int(seq % uint64(len(streams)))
		case s.own == streams[0] && useStreamEachWay:
			first = len(streams) - 1 // the peer's own
		}
		for i := 0; i < len(streams) && seq == c.rx.seq; i++ {
			st := streams[wrap(i+first, len(streams))]
			if !c.rx.expects(&st.in) {
				continue
			}
			read, err := c.readStream(s, st, r)
			moved = moved || read
			if err != nil {
				return moved, c.readFailed(st, err)
			}
		}
		if seq == c.rx.seq {
			if !c.rx.waited {
				c.rx.waited = true
				c.e.waits.Add(1)
			}
			break
		}
		c.rx.waited = false
	}
	return moved, nil
}

func (c *conn) readFailed(st *dataStream, err error) error {
	st.in.over = true
	if errors.Is(err, errDamaged) {
		c.countDamage(st.rail)
	}
	return err
}

// expects reports whether a stream may hold more of the current segment.
func (rx *receiver) expects(in *incoming) bool {
	switch {
	case in.over:
		return false
	case in.parsed:
		return in.seq <= rx.seq
	default:
		return !rx.current.begun || rx.current.claimed < rx.current.first.span
	}
}

func (c *conn) readHeader(st *dataStream, expected int) (moved bool, err error) {
	moved, err = st.in.readHeader(st.fd, expected)
	if st.in.parsed {
		err = c.acknowledge(st.in.ack)
	}
	return moved, err
}

// readStream advances the stream's piece of the current segment, which is r's.
func (c *conn) readStream(s *session, st *dataStream, r *transport.Request) (moved bool, err error) {
	in := &st.in
	if !in.parsed {
		moved, err = c.readHeader(st, len(r.Buf))
		if !in.parsed || err != nil {
			return moved, err
		}
	}
	if in.seq > c.rx.seq {
		return moved, nil
	}
	if !in.begun {
		if !c.rx.current.begun {
			s.balance.begin(in.span)
		}
		if err := c.rx.claim(&in.header); err != nil {
			return moved, err
		}
		if in.size <= uint64(len(r.Buf)) && !in.shared() {
			in.begin(r.Buf[c.rx.filled+int(in.offset):][:in.length])
		} else {
			in.begin(nil)
		}
	}
	done, read, err := in.step(st.fd)
	if !done {
		return moved || read, err
	}
	in.parsed, in.begun = false, false
	st.rail.meter.received.Add(uint64(in.length))
	s.balance.arrived(st.rail.index, in.length)
	c.rx.current.have += in.length
	if c.rx.current.have == in.span {
		err = c.finishSegment(s, r)
	}
	return true, err
}

// claim checks that a piece belongs to the current segment.
func (rx *receiver) claim(h *header) error {
	cur := &rx.current
	if !cur.begun {
		cur.begun = true
		cur.first = *h
	}
	if h.seq != rx.seq || h.span != cur.first.span || h.size != cur.first.size ||
		rx.filled > 0 && h.size != rx.size ||
		uint64(rx.filled)+uint64(h.span) > h.size || h.length > h.span-cur.claimed {
		return protocolError("piece %+v does not fit segment %d", *h, rx.seq)
	}
	cur.claimed += h.length
	cur.flags |= h.flags
	return nil
}

func (c *conn) finishSegment(s *session, r *transport.Request) error {
	rx := &c.rx
	h, flags := &rx.current.first, rx.current.flags
	if flags&flagSpliced != 0 && !c.flags.peerOpen() {
		return errPeerClosed // it gave up the send, and may have reused the pages
	}
	if h.shared() {
		if err := c.takeNotice(h, r); err != nil {
			return err
		}
	} else if chunksOf(int(h.size), c.sharing.width) > 1 {
		c.wantLanes()
	}
	rx.seq++
	rx.filled += int(h.span)
	rx.size = h.size
	if uint64(rx.filled) == h.size || h.shared() {
		r.N, r.Tag = int(h.size), h.tag
		if r == rx.held.filling {
			rx.held.filling = nil
			rx.held.whole.Push(r)
		} else {
			rx.arrived(h.shared())
		}
		rx.filled = 0
	}
	rx.current = partialSegment{}
	s.balance.end()
	s.control.ackDue = s.control.ackDue || flags&flagAck != 0
	return nil
}

// arrived finishes the first posted request, unless it must wait for the lanes.
func (rx *receiver) arrived(shared bool) {
	r := rx.posted.Pop()
	if shared || rx.unfinished.len > 0 {
		rx.unfinished.push(arrival{r, shared})
	} else {
		r.Done = true
	}
}

// completeReceives finishes, in order, those that were waiting for the lanes.
func (c *conn) completeReceives() (finished bool) {
	for q := &c.rx.unfinished; q.len > 0 && (!q.at(0).shared || c.sharing.receives.retire()); q.pop() {
		q.at(0).request.Done = true
		finished = true
	}
	return finished
}
