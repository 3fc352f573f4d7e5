package flow

import "github.com/weftccl/weft/transport"

const streamDepth = 64

// Stream is a Wire over another transport's connection, for when no RDMA path
// works. A write is one message tagged with its immediate. A piece is two, so that
// the receiver learns where the data belongs before it reads it.
type Stream struct {
	conn transport.Conn
	qps  []QP

	sends      [streamDepth]streamSend
	head, tail uint64

	recv    transport.Request
	reading bool
	piece   uint32 // the immediate of the piece that recv is for, or 0
	bounce  []byte
}

type streamSend struct {
	first, data transport.Request
	token       uint32
}

// NewStream wraps conn for a session of that layout. The caller closes conn.
func NewStream(conn transport.Conn, layout Layout) *Stream {
	return &Stream{
		conn:   conn,
		qps:    []QP{{Weight: 1, MaxWrite: maxPiece, Counter: new(Counter), AnyMemory: true}},
		bounce: make([]byte, headerSize+layout.eager()),
	}
}

func (w *Stream) QPs() []QP { return w.qps }

func (w *Stream) Room(int) bool { return w.head-w.tail < streamDepth }

func (w *Stream) Post(write *Write) {
	send := &w.sends[w.head%streamDepth]
	w.head++
	*send = streamSend{first: transport.Request{Tag: uint64(write.Imm)}, token: write.Token}
	if write.Token == 0 {
		send.first.Buf = write.Src
		send.data.Done = true // there is no second message
		w.conn.Send(&send.first)
		return
	}
	send.data.Buf = write.Src
	w.conn.Send(&send.first)
	w.conn.Send(&send.data)
}

func (w *Stream) Flush() error { return nil }

func (w *Stream) Busy() bool {
	for n := w.tail; n < w.head; n++ {
		if send := &w.sends[n%streamDepth]; send.token == 0 && !send.first.Done {
			return true
		}
	}
	return false
}

func (w *Stream) Poll(s *Session) error {
	if !w.reading {
		w.read(w.bounce)
	}
	moved, err := w.conn.Poll()
	s.moved = s.moved || moved
	for ; w.tail < w.head; w.tail++ {
		send := &w.sends[w.tail%streamDepth]
		if !send.first.Done || !send.data.Done {
			break
		}
		if send.token != 0 {
			s.Written(send.token)
		}
		s.moved = true
	}
	for n := 0; w.recv.Done && n < MaxUnanswered; n++ {
		if err := w.deliver(s); err != nil {
			return err
		}
	}
	return err
}

func (w *Stream) read(buf []byte) {
	w.recv = transport.Request{Buf: buf}
	w.reading = true
	w.conn.Recv(&w.recv)
}

// deliver does what an adapter would with the message just read, and reads on.
func (w *Stream) deliver(s *Session) error {
	imm, size := uint32(w.recv.Tag), w.recv.N
	if size > len(w.recv.Buf) || w.piece != 0 && size != len(w.recv.Buf) {
		return violation("a write of %d bytes", size)
	}
	switch kind, value := splitImm(imm); {
	case w.piece != 0:
		imm = w.piece
		w.piece = 0
	case kind == immPiece:
		p := s.awaited(value)
		if p == nil {
			return violation("piece %d was not granted", value)
		}
		w.piece = imm
		s.moved = true
		w.read(p.dst)
		return nil
	case kind == immFrame:
		copy(s.mem[s.layout.inRing()+s.layout.offset(s.rx.head):], w.bounce[:size])
	case kind == immGrant:
		copy(s.mem[inGrants+grantOffset(s.tx.granted):][:grantSize], w.bounce[:size])
	}
	if err := s.Arrived(imm); err != nil {
		return err
	}
	w.read(w.bounce)
	return nil
}
