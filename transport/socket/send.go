package socket

import "github.com/weftccl/weft/transport"

const (
	maxLog = 4096 // segments that are not yet acknowledged

	// laneSpan is about how much of a full segment each lane carries.
	laneSpan = maxSpan / maxLanes

	// dealAhead bounds how far one lane runs ahead of another, so that new
	// shares take effect soon.
	dealAhead = 4

	stripeMin  = 64 << 10  // a shorter segment stays on the first lane
	streamMin  = 256 << 10 // the least that is worth another stream on a rail
	lendMin    = 64 << 10  // the shortest piece whose pages are lent to the kernel
	pieceAlign = 4096
	cutAlign   = 128 // a GPU may read whole lines of a buffer while it fills

	// piecesPerPoll bounds the work on each lane in one call.
	piecesPerPoll = 16
)

// segment is the unit that is numbered, acknowledged and resent.
type segment struct {
	data      []byte
	tag, size uint64             // the message's
	request   *transport.Request // on a message's last segment, until it is Done
	slot      slot               // zero if the data stays in the caller's buffer
	unsent    int                // pieces that the kernel has not taken yet
}

func (g *segment) copied() bool { return g.slot.end != 0 }

// sender is the sending half of a connection. It outlives sessions.
type sender struct {
	waiting transport.Queue
	cut     int // bytes of the first waiting request that are in the log

	log    ring[segment]
	replay replay

	// Counts of segments.
	first   uint64 // gone from the log
	acked   uint64 // received by the peer
	settled uint64 // that no longer need the caller's buffer
	dealt   uint64 // given to this session's lanes, or acked before it
}

func (t *sender) next() uint64 { return t.first + uint64(t.log.len) }

func (t *sender) at(seq uint64) *segment { return t.log.at(int(seq - t.first)) }

func (t *sender) open() bool { return t.settled < t.next() || t.waiting.Front() != nil }

func (t *sender) awaitsAck() bool {
	if t.acked <= t.settled && t.settled < t.dealt {
		if g := t.at(t.settled); g.unsent == 0 && !g.copied() {
			return true
		}
	}
	return t.waiting.Front() != nil
}

// settle finishes the sends that can be, in order: a Done message is then never
// behind one that Close would abandon. Only the driver calls it.
func (t *sender) settle() (finished bool) {
	for t.settled < t.dealt {
		g := t.at(t.settled)
		if g.unsent > 0 {
			break
		}
		if t.settled >= t.acked {
			if !g.copied() {
				break
			}
			// The copy comes after the write, while the message is on its way.
			copy(g.slot.buf, g.data)
			g.data = g.slot.buf
		}
		if g.request != nil {
			g.request.Done, g.request, finished = true, nil, true
		}
		t.settled++
	}
	t.trim()
	return finished
}

func (t *sender) trim() {
	for t.first < min(t.acked, t.settled) && t.log.at(0).unsent == 0 {
		t.replay.release(t.log.at(0).slot.end)
		t.log.pop()
		t.first++
	}
}

// recall takes back what was dealt to a session that has ended.
func (t *sender) recall() {
	for i := range t.log.len {
		t.log.at(i).unsent = 0
	}
	t.dealt = t.acked
}

func (c *conn) acknowledge(count uint64) error {
	t := &c.tx
	if count > t.next() {
		if !c.closing {
			return protocolError("it acknowledged %d segments of %d", count, t.next())
		}
		count = t.next() // it got some that were then abandoned
	}
	t.acked = max(t.acked, count)
	t.dealt = max(t.dealt, t.acked)
	return nil
}

// transmit takes on waiting requests, and writes. Only the driver calls it,
// since it may read a note that a sleeping driver is waiting for.
func (c *conn) transmit(s *session) (moved bool, err error) {
	if c.tx.waiting.Front() != nil && !c.peer.closing {
		if err := c.admit(s); err != nil {
			return false, err
		}
	}
	return c.write(s)
}

// write gives the kernel as much of the log as it will take.
func (c *conn) write(s *session) (moved bool, err error) {
	t := &c.tx
	if c.peer.closing {
		return false, nil
	}
	for range piecesPerPoll {
		for t.dealt < t.next() && s.hasRoom() {
			g := t.at(t.dealt)
			s.buncher.sending(len(g.data), c.e.waits.Load())
			s.deal(t.dealt, g)
			t.dealt++
		}
		if s.queued == 0 {
			break
		}
		before := s.queued
		for i := range s.lanes {
			// Lanes take turns to go first, so that none looks slow for it.
			l := s.lanes[wrap(i+s.turn, len(s.lanes))]
			if l.out.queue.len == 0 {
				continue
			}
			wrote, err := c.writeLane(s, l)
			moved = moved || wrote
			if err != nil {
				return moved, err
			}
		}
		if s.queued == before {
			break
		}
	}
	return moved, nil
}

// admit moves waiting requests into the log.
func (c *conn) admit(s *session) error {
	t := &c.tx
	for r := t.waiting.Front(); r != nil && t.log.len < maxLog; r = t.waiting.Front() {
		g := segment{tag: r.Tag, size: uint64(len(r.Buf))}
		if len(r.Buf) <= copyLimit {
			if s.buncher.on && len(t.replay.buf) < burstReplay && t.replay.budget.hasSpare(burstReplay) {
				t.replay.grow()
			}
			var ok bool
			if g.slot, ok = t.replay.reserve(len(r.Buf)); !ok {
				if err := c.readNotes(s); err != nil {
					return err
				}
				t.trim()
				if g.slot, ok = t.replay.reserve(len(r.Buf)); !ok && t.replay.grow() {
					continue
				}
			}
			if !ok && len(r.Buf) <= transport.EagerLimit {
				break // it must not come to depend on its own Recv
			}
		}
		g.data = r.Buf[t.cut:min(t.cut+laneSpan*len(s.lanes), len(r.Buf))]
		if t.cut += len(g.data); t.cut == len(r.Buf) {
			g.request, t.cut = t.waiting.Pop(), 0
		}
		t.log.push(g)
	}
	return nil
}

func (s *session) hasRoom() bool {
	if s.queued < dealAhead {
		return true
	}
	for _, l := range s.lanes {
		if l.out.queue.len >= dealAhead {
			return false
		}
	}
	return true
}

// deal cuts a segment into pieces: by share among the rails, and evenly among
// the streams of each.
func (s *session) deal(seq uint64, g *segment) {
	size := len(g.data)
	if size < stripeMin || len(s.lanes) == 1 {
		s.enqueue(s.lanes[0], g, piece{seq, 0, size})
		return
	}
	if s.own != nil {
		s.enqueue(s.own, g, piece{seq, 0, size})
		return
	}
	s.turn = wrap(s.turn+1, len(s.lanes))
	var total, sum float64
	for _, r := range s.rails {
		total += r.share
	}
	start := 0
	for i, r := range s.rails {
		sum += r.share
		end := size
		if i < len(s.rails)-1 {
			end = min(size, max(start+pieceAlign, int(sum/total*float64(size))&^(cutAlign-1)))
		}
		streams := min(len(r.lanes), max(1, (end-start)/streamMin))
		each := ((end-start)/streams + pieceAlign) &^ (pieceAlign - 1)
		for j := 0; start < end; j++ {
			n := min(each, end-start)
			s.enqueue(r.lanes[(s.turn+j)%len(r.lanes)], g, piece{seq, start, n})
			start += n
		}
	}
}

// wrap is i modulo n, for i below 2n.
func wrap(i, n int) int {
	if i >= n {
		return i - n
	}
	return i
}

func (s *session) enqueue(l *lane, g *segment, p piece) {
	l.out.queue.push(p)
	g.unsent++
	s.queued++
}

// writeLane advances the lane's first piece.
func (c *conn) writeLane(s *session, l *lane) (moved bool, err error) {
	out := &l.out
	p := out.queue.at(0)
	g := c.tx.at(p.seq)
	if !out.begun {
		h := header{
			seq: p.seq, ack: c.rx.seq, tag: g.tag, size: g.size,
			span: uint32(len(g.data)), offset: uint32(p.offset), length: uint32(p.length),
		}
		if g.slot.ask || !g.copied() {
			h.flags |= flagAck
		}
		if out.warns = s.buncher.warning && l == s.lanes[0]; out.warns {
			h.flags |= flagBunched
		}
		if s.local && !g.copied() && p.length >= lendMin {
			if out.pipe = c.e.pipes.get(); out.pipe != nil {
				h.flags |= flagLent
			}
		}
		out.begin(&h, g.data[p.offset:][:p.length])
	}
	done, moved, err := out.step(l.fd)
	if done {
		if out.warns {
			s.buncher.warned()
		}
		l.rail.meter.sent.Add(uint64(p.length))
		out.end()
		out.queue.pop()
		g.unsent--
		s.queued--
	}
	return moved, err
}
