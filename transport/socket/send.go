package socket

import "github.com/weftccl/weft/transport"

const (
	maxLog = 4096 // segments that are not yet acknowledged

	// askEvery makes sure that a full log holds a segment that asks for an acknowledgement.
	askEvery = maxLog / 2

	// spanPerStream is about how much of a full segment each stream carries.
	spanPerStream = maxSpan / maxStreams

	// maxQueued bounds how far one stream runs ahead of another, so that new
	// shares take effect soon.
	maxQueued = 4

	stripeMin  = 64 << 10  // a shorter segment stays on the first stream
	streamMin  = 256 << 10 // the least that is worth another stream on a rail
	spliceMin  = 64 << 10  // a shorter piece is faster to copy than to vmsplice
	pieceAlign = 4096
	cutAlign   = 128 // a GPU may read whole lines of a buffer while it fills

	// piecesPerPoll bounds the work on each stream in one call.
	piecesPerPoll = 16
)

// segment is the unit that is numbered, acknowledged and resent.
type segment struct {
	data      []byte
	tag, size uint64             // the message's
	request   *transport.Request // on a message's last segment, until it is Done
	copy      reservation        // zero if the data stays in the caller's buffer
	shared    bool               // it is a notice, and has no data
	firstLane int                // of a notice
	unsent    int                // pieces that the kernel has not taken yet
}

func (g *segment) copied() bool { return g.copy.end != 0 }

// sender is the sending half of a connection. It outlives sessions.
type sender struct {
	waiting transport.Queue
	cut     int // bytes of the first waiting request that are in the log

	log    ring[segment]
	resend resendBuffer

	// Counts of segments.
	first     uint64 // gone from the log
	acked     uint64 // received by the peer
	completed uint64 // that no longer need the caller's buffer
	striped   uint64 // given to this session's streams, or acked before it
	written   uint64 // whole, by the session that has ended; 0 unless another is awaited
}

func (t *sender) next() uint64 { return t.first + uint64(t.log.len) }

func (t *sender) at(seq uint64) *segment { return t.log.at(int(seq - t.first)) }

func (t *sender) open() bool { return t.completed < t.next() || t.waiting.Front() != nil }

func (t *sender) awaitsAck() bool {
	if t.acked <= t.completed && t.completed < t.striped {
		if g := t.at(t.completed); g.unsent == 0 && !g.copied() && !g.shared {
			return true
		}
	}
	return t.waiting.Front() != nil
}

// completeSends finishes the sends that can be, in order: a Done message is then never
// behind one that Close would abandon. Only the driver calls it.
func (c *conn) completeSends() (finished bool) {
	t := &c.tx
	for t.completed < max(t.striped, t.written) {
		g := t.at(t.completed)
		if g.unsent > 0 {
			break
		}
		if g.shared {
			if !c.sharing.sends.retire() {
				break
			}
			t.acked = max(t.acked, t.completed+1) // the peer took the chunks only after their notice
			t.striped = max(t.striped, t.acked)
		}
		if t.completed >= t.acked {
			if !g.copied() {
				break
			}
			// The copy comes after the write, while the message is on its way.
			copy(g.copy.buf, g.data)
			g.data = g.copy.buf
		}
		if g.request != nil {
			g.request.Done = true
			g.request = nil
			finished = true
		}
		t.completed++
	}
	t.trim()
	return finished
}

func (t *sender) trim() {
	for t.first < min(t.acked, t.completed) && t.log.at(0).unsent == 0 {
		t.resend.release(t.log.at(0).copy.end)
		t.log.pop()
		t.first++
	}
}

// rewind goes back to the first unacknowledged segment, for the next session. What was
// written may still complete without one, since the peer may have taken it and exited.
func (t *sender) rewind() {
	t.written = t.completed
	for t.written < t.striped && t.at(t.written).unsent == 0 {
		t.written++
	}
	for i := range t.log.len {
		t.log.at(i).unsent = 0
	}
	t.striped = t.acked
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
	t.striped = max(t.striped, t.acked)
	return nil
}

// transmit takes on waiting requests, and writes. Only the driver calls it,
// since it may read a control frame that a sleeping driver is waiting for.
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
		for t.striped < t.next() && s.hasRoom() {
			g := t.at(t.striped)
			s.coalescer.sending(int(g.size), c.e.waits.Load())
			s.stripe(t.striped, g)
			t.striped++
		}
		if s.queued == 0 {
			break
		}
		before := s.queued
		for i := range s.streams {
			st := s.streams[wrap(i+s.first, len(s.streams))]
			if st.out.queue.len == 0 {
				continue
			}
			wrote, err := c.writeStream(s, st)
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
		if t.cut == 0 && c.shares(len(r.Buf)) {
			if c.sharing.sends.full() {
				break
			}
			g.shared, g.firstLane = true, c.sharing.firstLane(len(r.Buf))
			g.request = t.waiting.Pop()
			t.log.push(g)
			c.sharing.hand(&c.sharing.sends, r.Buf, len(r.Buf), g.firstLane)
			continue
		}
		if len(r.Buf) <= copyLimit {
			if s.coalescer.on && len(t.resend.buf) < burstResend && t.resend.budget.hasSpare(burstResend) {
				t.resend.grow()
			}
			reserved, ok := t.resend.reserve(len(r.Buf))
			if !ok {
				if err := c.readControl(s); err != nil {
					return err
				}
				t.trim()
				reserved, ok = t.resend.reserve(len(r.Buf))
				if !ok && t.resend.grow() {
					continue
				}
			}
			g.copy = reserved
			if !ok && len(r.Buf) <= transport.EagerLimit {
				break // uncopied, an eager send would wait for its Recv
			}
		}
		g.data = r.Buf[t.cut:min(t.cut+spanPerStream*len(s.streams), len(r.Buf))]
		t.cut += len(g.data)
		if t.cut == len(r.Buf) {
			g.request = t.waiting.Pop()
			t.cut = 0
		}
		t.log.push(g)
	}
	return nil
}

func (s *session) hasRoom() bool {
	if s.queued < maxQueued {
		return true
	}
	for _, st := range s.streams {
		if st.out.queue.len >= maxQueued {
			return false
		}
	}
	return true
}

// stripe cuts a segment into pieces: by share among the rails, and evenly among
// the streams of each.
func (s *session) stripe(seq uint64, g *segment) {
	size := len(g.data)
	if size < stripeMin || len(s.streams) == 1 {
		s.enqueue(s.streams[0], g, piece{seq, 0, size})
		return
	}
	if s.own != nil {
		s.enqueue(s.own, g, piece{seq, 0, size})
		return
	}
	s.first = wrap(s.first+1, len(s.streams))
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
		streams := min(len(r.streams), max(1, (end-start)/streamMin))
		each := ((end-start)/streams + pieceAlign) &^ (pieceAlign - 1)
		for j := 0; start < end; j++ {
			n := min(each, end-start)
			s.enqueue(r.streams[(s.first+j)%len(r.streams)], g, piece{seq, start, n})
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

func (s *session) enqueue(st *dataStream, g *segment, p piece) {
	st.out.queue.push(p)
	g.unsent++
	s.queued++
}

// writeStream advances the stream's first piece.
func (c *conn) writeStream(s *session, st *dataStream) (moved bool, err error) {
	out := &st.out
	p := out.queue.at(0)
	g := c.tx.at(p.seq)
	if !out.begun {
		h := header{
			seq: p.seq, ack: c.rx.seq, tag: g.tag, size: g.size,
			span: uint32(len(g.data)), offset: uint32(p.offset), length: uint32(p.length),
		}
		if g.shared {
			h.flags |= flagShared
			h.offset = uint32(g.firstLane)
		} else if g.copy.ask || !g.copied() || p.seq%askEvery == askEvery-1 {
			h.flags |= flagAck
		}
		out.announces = s.coalescer.announcing && st == s.streams[0]
		if out.announces {
			h.flags |= flagCoalesced
		}
		if !g.copied() && p.length >= spliceMin && out.codec.protection == unprotected && c.flags.maySplice() {
			out.pipe = c.e.pipes.get()
			if out.pipe != nil {
				h.flags |= flagSpliced
			}
		}
		out.begin(&h, g.data[p.offset:][:p.length])
	}
	done, moved, err := out.step(st.fd)
	if done {
		if out.announces {
			s.coalescer.announced()
		}
		st.rail.meter.sent.Add(uint64(p.length))
		out.end()
		out.queue.pop()
		g.unsent--
		s.queued--
	}
	return moved, err
}
