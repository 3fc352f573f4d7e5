package socket

// controlStream carries a session's control frames.
type controlStream struct {
	fd int

	// What is due is only turned into bytes when out is empty, which bounds out.
	ackDue, closingDue, byeDue bool
	out                        []byte // what is left to write of outBuf
	outBuf                     []byte

	in    [32 * controlSize]byte
	inLen int
}

// peerClose is what the peer has said about closing.
type peerClose struct {
	closing bool
	last    uint64 // how many segments it sends in all
	bye     bool   // those have all reached this end's kernel
}

// readControl handles the frames that have arrived, and sees whether the stream has ended.
func (c *conn) readControl(s *session) error {
	const maxReads = 256
	cs := &s.control
	for i := 0; i < maxReads && !c.peer.bye; i++ {
		got, err := recv(cs.fd, cs.in[cs.inLen:])
		if got == 0 {
			return err
		}
		rest := cs.in[:cs.inLen+got]
		for ; len(rest) >= controlSize; rest = rest[controlSize:] {
			if err := c.handleControl(s, rest[0], int(rest[1]), order.Uint64(rest[8:])); err != nil {
				return err
			}
		}
		cs.inLen = copy(cs.in[:], rest)
	}
	return nil
}

func (c *conn) handleControl(s *session, kind byte, rail int, value uint64) error {
	switch {
	case kind == controlAck:
		return c.acknowledge(value)
	case kind == controlShare && rail < len(s.rails) && value > 0 && value <= shareScale:
		s.rails[rail].share = float64(value) / shareScale
	case kind == controlClosing:
		c.peer.closing = true
		c.peer.last = value
	case kind == controlBye && c.peer.closing:
		c.peer.bye = true
	default:
		return protocolError("unknown control frame %d with rail %d and value %d", kind, rail, value)
	}
	return nil
}

// writeControl sends what is due.
func (c *conn) writeControl(s *session) error {
	cs := &s.control
	for cs.pending() && (c.closing || !c.peer.closing) {
		if len(cs.out) == 0 {
			b := appendControl(cs.outBuf[:0], controlAck, 0, c.rx.seq)
			b = s.balance.appendShares(b)
			if cs.closingDue {
				b = appendControl(b, controlClosing, 0, c.tx.next())
			}
			if cs.byeDue {
				b = appendControl(b, controlBye, 0, 0)
			}
			cs.out, cs.outBuf = b, b
			cs.ackDue = false
			cs.closingDue = false
			cs.byeDue = false
		}
		sent, err := send(cs.fd, cs.out, nil)
		cs.out = cs.out[sent:]
		if sent == 0 {
			return err
		}
	}
	return nil
}

func (cs *controlStream) pending() bool {
	return cs.ackDue || cs.closingDue || cs.byeDue || len(cs.out) > 0
}
