package socket

import "github.com/weftccl/weft/transport"

// receiver is the receiving half of a connection. It outlives sessions.
//
// It takes one segment at a time. A lane that is ahead waits, and the kernel's
// buffers absorb the difference.
type receiver struct {
	posted  transport.Queue
	seq     uint64 // segments received
	filled  int    // bytes of the first posted request that they hold
	size    uint64 // of that request's message, once filled is not 0
	current arrival
	waited  bool // for the current segment
}

// arrival is the segment that is coming in.
type arrival struct {
	begun         bool
	first         header
	claimed, have uint32 // bytes in the pieces that have begun, and ended
	flags         uint32
}

// receive reads into the posted requests.
func (c *conn) receive(s *session, sweep bool) (moved bool, err error) {
	for range piecesPerPoll {
		r := c.rx.posted.Front()
		if r == nil {
			break
		}
		seq, lanes, first := c.rx.seq, s.lanes, 0
		switch {
		case len(r.Buf) < stripeMin && !sweep && !c.rx.current.begun:
			lanes = lanes[:1] // a message that fits is not striped
		case s.own == nil:
			first = int(seq % uint64(len(lanes)))
		case s.own == lanes[0]:
			first = len(lanes) - 1 // the peer's own
		}
		for i := 0; i < len(lanes) && seq == c.rx.seq; i++ {
			l := lanes[wrap(i+first, len(lanes))]
			if !c.rx.expects(&l.in) {
				continue
			}
			read, err := c.readLane(s, l, r)
			moved = moved || read
			if err != nil {
				return moved, err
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

// expects reports whether a lane may hold more of the current segment.
func (rx *receiver) expects(in *incoming) bool {
	if in.parsed {
		return in.seq <= rx.seq
	}
	return !rx.current.begun || rx.current.claimed < rx.current.first.span
}

// readLane advances the lane's piece of the current segment, which is r's.
func (c *conn) readLane(s *session, l *lane, r *transport.Request) (moved bool, err error) {
	in := &l.in
	if !in.parsed {
		if moved, err = in.readHeader(l.fd, len(r.Buf)); !in.parsed {
			return moved, err
		}
		if err := c.acknowledge(in.ack); err != nil {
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
		if in.size <= uint64(len(r.Buf)) {
			in.begin(r.Buf[c.rx.filled+int(in.offset):][:in.length], 0)
		} else {
			in.begin(nil, int(in.length))
		}
	}
	done, read, err := in.step(l.fd)
	if !done {
		return moved || read, err
	}
	in.parsed, in.begun = false, false
	l.rail.meter.received.Add(uint64(in.length))
	s.balance.arrived(l.rail.index, in.length)
	if c.rx.current.have += in.length; c.rx.current.have == in.span {
		err = c.finishSegment(s, r)
	}
	return true, err
}

// claim checks that a piece belongs to the current segment.
func (rx *receiver) claim(h *header) error {
	cur := &rx.current
	if !cur.begun {
		cur.begun, cur.first = true, *h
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
	if flags&flagLent != 0 {
		// A sender that gave up may have reused the pages while they were being
		// read. It says so, or ends the session, before it does.
		if err := c.readNotes(s); err != nil {
			return err
		}
		if c.peer.closing && rx.seq >= c.peer.last {
			return errPeerClosed
		}
	}
	rx.seq++
	rx.filled, rx.size = rx.filled+int(h.span), h.size
	if uint64(rx.filled) == h.size {
		rx.posted.Pop()
		r.N, r.Tag, r.Done, rx.filled = rx.filled, h.tag, true, 0
	}
	rx.current = arrival{}
	s.balance.end()
	s.notes.ackDue = s.notes.ackDue || flags&flagAck != 0
	return nil
}
