package flow

import "github.com/weftccl/weft/transport"

type receiver struct {
	waiting  transport.Queue // buffers that have no message yet
	messages [window]incoming
	head     uint64 // ring position of the next frame

	// Counts of messages.
	arrived  uint64 // in the ring
	matched  uint64 // given a buffer
	asking   uint64 // granted in full
	received uint64 // delivered in full
	told     uint64 // received, as the peer knows it

	untoldBytes int  // of the ring, freed since the peer was told
	urgent      bool // a long send is waiting for the count

	pieces           [maxGrants]piece
	granted, retired uint64    // counts of grants
	load             []float64 // bytes granted over weight, by queue pair
	chunks           int

	toGPU    int // messages that are matched to GPU memory and not yet received
	flushing int // tokens that the loopback holds
}

type incoming struct {
	request *transport.Request
	region  *Region
	at      uint64 // ring position of its frame
	tag     uint64
	extent
	toGPU bool
	asked int // bytes granted
	have  int // bytes in the buffer, or dropped
}

type piece struct {
	message *incoming
	dst     []byte // its place in the caller's buffer
	chunk   []byte // where it lands first, unless nil
	qp      int
	state   pieceState
}

// A piece in host memory is visible as soon as it lands.
type pieceState uint8

const (
	due pieceState = iota
	landed
	flushing
	visible
)

func (s *Session) frameArrived() error {
	rx := &s.rx
	frame := s.mem[s.layout.inRing()+s.layout.offset(rx.head):]
	tag, length := order.Uint64(frame), order.Uint64(frame[8:])
	e := extent{length: int(length &^ byGrant)}
	if length&byGrant == 0 {
		e.framed = e.length
	}
	if rx.arrived-rx.received == window || e.framed > s.layout.eager() {
		return violation("message %d, of %d bytes, with %d unread", rx.arrived, e.length, rx.arrived-rx.received)
	}
	rx.messages[rx.arrived%window] = incoming{at: rx.head, tag: tag, extent: e}
	s.qps[0].Counter.Received.Add(uint64(e.framed))
	rx.head += uint64(e.frameSize())
	rx.arrived++
	return nil
}

// framed returns the bytes of m that are in its frame.
func (s *Session) framed(m *incoming) []byte {
	return s.mem[s.layout.inRing()+s.layout.offset(m.at)+headerSize:][:m.framed]
}

// awaited returns the piece that an immediate names, or nil if none is due.
func (s *Session) awaited(value uint32) *piece {
	rx := &s.rx
	n := rx.retired + uint64((value-uint32(rx.retired))&immMask)
	if p := &rx.pieces[n%maxGrants]; n < rx.granted && p.state == due {
		return p
	}
	return nil
}

func (s *Session) pieceArrived(value uint32) error {
	p := s.awaited(value)
	if p == nil {
		return violation("piece %d was not granted", value)
	}
	p.state = visible
	if p.message.toGPU {
		p.state = landed
	}
	s.qps[p.qp].Counter.Received.Add(uint64(len(p.dst)))
	return nil
}

// match gives buffers to messages, and fills those whose frame holds the data.
func (s *Session) match() {
	for rx := &s.rx; rx.matched < rx.arrived && rx.waiting.Front() != nil; rx.matched++ {
		m := &rx.messages[rx.matched%window]
		m.request = rx.waiting.Pop()
		switch buf := m.request.Buf; {
		case m.length > len(buf):
			m.asked, m.have = m.length, m.length
		case m.request.GPU && m.length > 0:
			m.toGPU = true
			rx.toGPU++
		case m.inFrame():
			copy(buf, s.framed(m))
			m.asked, m.have = m.length, m.length
		default:
			m.region = s.regions.find(buf[:m.length], false)
		}
		s.moved = true
	}
}

// retire takes in visible pieces, in order so that what a message has is always a
// prefix, and then finishes the messages that are whole.
func (s *Session) retire() {
	rx := &s.rx
	for ; rx.retired < rx.granted && rx.pieces[rx.retired%maxGrants].state == visible; rx.retired++ {
		p := &rx.pieces[rx.retired%maxGrants]
		copy(p.dst, p.chunk)
		p.message.have += len(p.dst)
		s.release(p)
		s.pieces++
		s.moved = true
	}
	for ; rx.received < rx.matched; rx.received++ {
		m := &rx.messages[rx.received%window]
		if m.have < m.length {
			break
		}
		m.request.Tag, m.request.N = m.tag, m.length
		s.finished.Push(m.request)
		m.request, m.region = nil, nil
		if m.toGPU {
			rx.toGPU--
		}
		rx.untoldBytes += m.frameSize()
		rx.urgent = rx.urgent || !m.inFrame()
	}
	rx.asking = max(rx.asking, rx.received)
}

func (s *Session) release(p *piece) {
	if p.chunk != nil {
		s.pool.in.put(p.chunk)
		s.rx.chunks--
	}
	*p = piece{}
}

func (s *Session) postGrants() {
	rx := &s.rx
	for rx.asking < rx.matched && rx.granted-rx.retired < maxGrants {
		m := &rx.messages[rx.asking%window]
		if m.asked == m.length || m.inFrame() {
			rx.asking++
			continue
		}
		if !s.wire.Room(0) {
			return
		}
		p := piece{message: m, qp: rx.leastLoaded()}
		qp := &s.qps[p.qp]
		dst, keys, direct := m.region.reach(qp, m.request.Buf[m.asked:m.length])
		if m.toGPU {
			keys, direct = s.gpuKeys(&m.region, m.request.Buf[:m.length], qp)
			if !direct {
				return
			}
		}
		p.dst = dst[:min(len(dst), pieceSize(m.length, len(s.qps), direct))]
		addr := Address(p.dst)
		if !direct {
			p.chunk = s.take(&s.pool.in, &rx.chunks)
			if p.chunk == nil {
				return
			}
			addr, keys = Address(p.chunk), qp.Pool
		}
		g := grant{
			message: rx.asking, offset: uint64(m.asked), size: uint32(len(p.dst)),
			addr: addr, key: keys.Remote, qp: uint32(p.qp),
		}
		offset := grantOffset(rx.granted)
		g.put(s.mem[outGrants+offset:])
		s.post(immGrant, outGrants+offset, inGrants+offset, grantSize)
		rx.pieces[rx.granted%maxGrants] = p
		rx.granted++
		rx.load[p.qp] += float64(len(p.dst)) / qp.Weight
		m.asked += len(p.dst)
	}
}

func (rx *receiver) leastLoaded() (best int) {
	for qp, load := range rx.load {
		if load < rx.load[best] {
			best = qp
		}
	}
	return best
}

// pieceSize cuts a message so that every queue pair gets some, and so that staged
// copies overlap with the transfer.
func pieceSize(length, qps int, direct bool) int {
	parts, limit := qps, maxPiece
	if !direct {
		parts, limit = max(qps, 4), ChunkSize
	}
	const page = 4096
	return min(max((length/parts+page)&^(page-1), minPiece), limit)
}

// postCount sends the count alone if the peer waits for it or soon would.
func (s *Session) postCount() {
	rx := &s.rx
	if (rx.urgent || rx.received-rx.told >= window/4 || rx.untoldBytes >= int(s.layout)/4) && s.wire.Room(0) {
		s.post(immCount, 0, 0, 0)
	}
}

// dropGrants rewinds each message to the bytes that it has.
func (s *Session) dropGrants() {
	rx := &s.rx
	s.retire()
	for n := rx.retired; n < rx.granted; n++ {
		p := &rx.pieces[n%maxGrants]
		p.message.asked = p.message.have
		s.release(p)
	}
	rx.granted, rx.retired = 0, 0
	rx.asking = rx.received
}
