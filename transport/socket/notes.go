package socket

// noteStream is a session's stream of notes.
type noteStream struct {
	fd int

	// What is due is only turned into bytes when out is empty, which bounds out.
	ackDue, closingDue, byeDue bool
	out                        []byte
	outBuf                     []byte

	in    [32 * noteSize]byte
	inLen int
}

// farewell is what the peer has said about closing.
type farewell struct {
	closing bool
	last    uint64 // how many segments it sends in all
	bye     bool
}

// readNotes takes in the notes that have arrived, and sees whether the stream has ended.
func (c *conn) readNotes(s *session) error {
	const maxReads = 256
	n := &s.notes
	for i := 0; i < maxReads && !c.peer.bye; i++ {
		got, err := recv(n.fd, n.in[n.inLen:])
		if got == 0 {
			return err
		}
		rest := n.in[:n.inLen+got]
		for ; len(rest) >= noteSize; rest = rest[noteSize:] {
			if err := c.heed(s, rest[0], int(rest[1]), order.Uint64(rest[8:])); err != nil {
				return err
			}
		}
		n.inLen = copy(n.in[:], rest)
	}
	return nil
}

func (c *conn) heed(s *session, kind byte, rail int, value uint64) error {
	switch {
	case kind == noteAck:
		return c.acknowledge(value)
	case kind == noteShare && rail < len(s.rails) && value > 0 && value <= shareScale:
		s.rails[rail].share = float64(value) / shareScale
	case kind == noteClosing:
		c.peer.closing, c.peer.last = true, value
	case kind == noteBye && c.peer.closing:
		c.peer.bye = true
	default:
		return protocolError("unknown note %d with rail %d and value %d", kind, rail, value)
	}
	return nil
}

// writeNotes sends what is due.
func (c *conn) writeNotes(s *session) error {
	n := &s.notes
	for n.pending() && (c.closing || !c.peer.closing) {
		if len(n.out) == 0 {
			b := appendNote(n.outBuf[:0], noteAck, 0, c.rx.seq)
			b = s.balance.appendShares(b)
			if n.closingDue {
				b = appendNote(b, noteClosing, 0, c.tx.next())
			}
			if n.byeDue {
				b = appendNote(b, noteBye, 0, 0)
			}
			n.out, n.outBuf = b, b
			n.ackDue, n.closingDue, n.byeDue = false, false, false
		}
		sent, err := send(n.fd, n.out, nil)
		if n.out = n.out[sent:]; sent == 0 {
			return err
		}
	}
	return nil
}

func (n *noteStream) pending() bool { return n.ackDue || n.closingDue || n.byeDue || len(n.out) > 0 }
