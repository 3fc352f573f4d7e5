package socket

import "slices"

// controlStream carries a session's control frames.
type controlStream struct {
	fd int

	// What is due is only turned into bytes when out is empty, which bounds out.
	ackDue, closingDue bool
	saidBye, saidLanes bool
	out                []byte // what is left to write of outBuf
	outBuf             []byte
	sealer             codec

	in      [32 * (controlSize + maxTag)]byte
	inLen   int
	opener  codec
	damaged bool
}

// peerClose is what the peer has said about closing.
type peerClose struct {
	closing bool
	last    uint64 // how many segments it sends in all
	bye     bool   // it has answered this end's controlClosing
}

// readControl handles the frames that have arrived, and sees whether the stream has ended.
func (c *conn) readControl(s *session) error {
	const maxReads = 256
	cs := &s.control
	size := controlSize + cs.opener.tagSize()
	for i := 0; i < maxReads && !cs.damaged; i++ {
		got, err := recv(cs.fd, cs.in[cs.inLen:], nil)
		if got == 0 {
			return err
		}
		rest := cs.in[:cs.inLen+got]
		for ; len(rest) >= size; rest = rest[size:] {
			if err := cs.opener.open(rest, rest[:size]); err != nil {
				cs.damaged = true
				c.countDamage(s.rails[0])
				return err
			}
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
	case kind == controlBye && c.closing:
		c.peer.bye = true
	case kind == controlLanes && c.sharing.width > 0 && len(c.sharing.lanes) == c.sharing.width && !c.dials:
		c.useLanes()
	default:
		return protocolError("unknown control frame %d with rail %d and value %d", kind, rail, value)
	}
	return nil
}

// writeControl sends what is due.
func (c *conn) writeControl(s *session) error {
	cs := &s.control
	for c.owesControl(cs) {
		if len(cs.out) == 0 {
			cs.out = cs.outBuf[:0]
			cs.add(controlAck, 0, c.rx.seq)
			s.balance.addShares(cs)
			if c.announcesLanes() && !cs.saidLanes {
				cs.add(controlLanes, 0, 0)
				cs.saidLanes = true
			}
			if cs.closingDue {
				cs.add(controlClosing, 0, c.tx.next())
			}
			if c.owesBye(cs) {
				cs.add(controlBye, 0, 0)
				cs.saidBye = true
			}
			cs.outBuf = cs.out
			cs.ackDue = false
			cs.closingDue = false
		}
		sent, err := send(cs.fd, cs.out)
		cs.out = cs.out[sent:]
		if sent == 0 {
			return err
		}
	}
	return nil
}

func (cs *controlStream) add(kind, rail byte, value uint64) {
	start := len(cs.out)
	frames := appendControl(slices.Grow(cs.out, controlSize+maxTag), kind, rail, value)
	cs.out = cs.sealer.seal(frames[:start], frames[start:])
}

func (c *conn) owesControl(cs *controlStream) bool {
	return cs.ackDue || cs.closingDue || len(cs.out) > 0 || c.owesBye(cs)
}

func (c *conn) owesBye(cs *controlStream) bool {
	return c.peer.closing && !cs.saidBye && (c.closing || c.rx.seq >= c.peer.last)
}
