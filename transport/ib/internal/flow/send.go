package flow

import (
	"math/bits"

	"github.com/weftccl/weft/transport"
)

type sender struct {
	waiting  transport.Queue // not yet in the window
	messages [window]outgoing
	head     uint64 // ring position of the next frame

	// Counts of messages.
	admitted uint64 // framed in the ring
	posted   uint64 // handed to a wire; falls back when one fails
	left     uint64 // need no more polling to get out
	acked    uint64 // received in full by the peer
	finished uint64 // given back to the caller

	granted, served uint64 // counts of grants
	partial         int    // bytes already written of the next grant

	writes [maxWrites]pieceWrite
	busy   uint32 // a bit for each element of writes
	chunks int
}

type outgoing struct {
	request *transport.Request
	region  *Region
	at      uint64 // ring position of its frame
	extent
	writes int // how many of its pieces the adapter may still read
}

type pieceWrite struct {
	message *outgoing
	chunk   []byte // nil if it reads the caller's buffer
}

// Acknowledge records that the peer has received that many messages.
func (s *Session) Acknowledge(count uint64) error {
	if count < s.tx.acked || count > s.tx.admitted {
		return violation("a count of %d, outside %d to %d", count, s.tx.acked, s.tx.admitted)
	}
	s.tx.acked = count
	return nil
}

// admit frames the next waiting message, if the window and the ring have room.
func (s *Session) admit() bool {
	tx := &s.tx
	r := tx.waiting.Front()
	if r == nil || tx.admitted-min(tx.acked, tx.finished) == window {
		return false
	}
	e := extent{length: len(r.Buf)}
	if e.length <= s.layout.eager() && !r.GPU {
		e.framed = e.length
	}
	size := uint64(e.frameSize())
	if tx.acked < tx.admitted && tx.head+size-tx.messages[tx.acked%window].at > uint64(s.layout) {
		return false
	}
	tx.waiting.Pop()
	m := &tx.messages[tx.admitted%window]
	*m = outgoing{request: r, at: tx.head, extent: e}
	frame := s.mem[outRing+s.layout.offset(tx.head):]
	order.PutUint64(frame, r.Tag)
	if m.inFrame() {
		order.PutUint64(frame[8:], uint64(m.length))
		copy(frame[headerSize:], r.Buf)
	} else {
		order.PutUint64(frame[8:], uint64(m.length)|byGrant)
		m.region = s.regions.find(r.Buf, r.GPU)
	}
	tx.head += size
	tx.admitted++
	return true
}

func (s *Session) postFrames() {
	tx := &s.tx
	for (tx.posted < tx.admitted || s.admit()) && s.wire.Room(0) {
		m := &tx.messages[tx.posted%window]
		s.qps[0].Counter.Sent.Add(uint64(m.framed))
		offset := s.layout.offset(m.at)
		s.post(immFrame, outRing+offset, s.layout.inRing()+offset, headerSize+m.framed)
		tx.posted++
	}
}

// serveGrants writes the pieces that the peer has asked for. A piece becomes
// several writes where it exceeds a chunk or the port's largest message.
func (s *Session) serveGrants() error {
	tx := &s.tx
	for tx.served < tx.granted && tx.busy != 1<<maxWrites-1 {
		g := readGrant(s.mem[inGrants+grantOffset(tx.served):])
		m := &tx.messages[g.message%window]
		if g.message < max(tx.acked, tx.finished) || g.message >= tx.posted || m.inFrame() ||
			int(g.qp) >= len(s.qps) || g.size == 0 || g.size > maxPiece || int(g.size) <= tx.partial ||
			g.offset > uint64(m.length) || uint64(g.size) > uint64(m.length)-g.offset {
			return violation("a grant for %d bytes at %d of message %d", g.size, g.offset, g.message)
		}
		qp := &s.qps[g.qp]
		if !s.wire.Room(int(g.qp)) {
			break
		}
		src := m.request.Buf[g.offset:][tx.partial:g.size]
		src, keys, direct := m.region.reach(qp, src[:min(len(src), qp.MaxWrite&^(gpuLine-1))])
		if m.request.GPU {
			keys, direct = s.gpuKeys(&m.region, m.request.Buf, qp)
			if !direct {
				break
			}
		}
		var chunk []byte
		if !direct {
			chunk = s.take(&s.pool.out, &tx.chunks)
			if chunk == nil {
				break
			}
			src = chunk[:copy(chunk, src)]
			keys = qp.Pool
		}
		slot := bits.TrailingZeros32(^tx.busy)
		tx.busy |= 1 << slot
		tx.writes[slot] = pieceWrite{m, chunk}
		m.writes++
		s.write = Write{
			QP: int(g.qp), Src: src, LocalKey: keys.Local, Addr: g.addr + uint64(tx.partial), RemoteKey: g.key,
			Imm: makeImm(immPiece, tx.served), Token: uint32(slot) + 1, GPU: m.request.GPU,
		}
		tx.partial += len(src)
		if tx.partial == int(g.size) {
			s.write.WithImm = true
			tx.partial = 0
			tx.served++
		}
		s.wire.Post(&s.write)
		qp.Counter.Sent.Add(uint64(len(src)))
		s.moved = true
		if !direct {
			// Let the adapter work on this chunk during the copy of the next.
			if err := s.wire.Flush(); err != nil {
				return err
			}
		}
	}
	return nil
}

// take returns a chunk and counts it in held, or returns nil.
func (s *Session) take(from *chunks, held *int) []byte {
	if *held == maxChunks {
		return nil
	}
	chunk := from.get()
	if chunk != nil {
		*held++
	} else if *held == 0 {
		s.starved = true
	}
	return chunk
}

// Written handles the completion of the write that had this token.
func (s *Session) Written(token uint32) {
	s.endWrite(token)
	s.pieces++
	s.moved = true
}

func (s *Session) endWrite(token uint32) {
	w := &s.tx.writes[token-1]
	w.message.writes--
	if w.chunk != nil {
		s.pool.out.put(w.chunk)
		s.tx.chunks--
	}
	s.tx.busy &^= 1 << (token - 1)
}

// finishSends goes in order: a short message that overtook a long one, which
// Close then abandoned, could never be delivered.
func (s *Session) finishSends() {
	for tx := &s.tx; tx.finished < tx.admitted; tx.finished++ {
		m := &tx.messages[tx.finished%window]
		buffered := m.inFrame() && tx.finished < tx.left
		if !buffered && (tx.finished >= tx.acked || m.writes > 0) {
			return
		}
		s.finished.Push(m.request)
		m.request, m.region = nil, nil
		s.moved = true
	}
}

func (s *Session) dropWrites() {
	for s.tx.busy != 0 {
		s.endWrite(uint32(bits.TrailingZeros32(s.tx.busy)) + 1)
	}
	s.tx.granted, s.tx.served = 0, 0
	s.tx.partial = 0
}
