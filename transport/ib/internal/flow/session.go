// Package flow is the message protocol of the verbs back end. It turns RDMA
// writes into ordered messages, and carries on over another wire when one fails.
//
// Each message puts a frame in the receiver's ring. A short message is inside
// its frame. For a long one the frame gives only the length; once the receiver
// has a buffer, it grants the message piece by piece, each grant naming a queue
// pair and a place to write to: the buffer itself if that is registered,
// otherwise a staging chunk. The count of messages received goes back with other
// traffic, or alone when it must. It frees the ring and finishes long sends.
//
// The CPU never touches GPU memory. A message from it is granted whatever its length.
// One to it is flushed by a Loopback, which also copies it out of its frame.
//
// The sender keeps each frame until it is counted, and the receiver knows which
// pieces it lacks. So the two ends resume on a new wire from one Position each.
package flow

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/weftccl/weft/transport"
)

// Session is one end of a connection. It is not safe for concurrent use.
type Session struct {
	layout  Layout
	mem     []byte
	pool    *Pool
	regions *Regions

	wire  Wire // nil between wires
	qps   []QP
	write Write // kept here so that passing it to the wire allocates nothing

	loopback Loopback // nil where no adapter serves the session

	tx sender
	rx receiver

	finished transport.Queue
	pieces   uint64 // written or retired, over all wires
	moved    bool
	starved  bool // waiting for a chunk that another session holds
	stalled  bool
	refusal  error // of a request; no other wire would mend it
}

// NewSession makes a session in mem, which has layout.Size() bytes that every
// wire's queue pairs can write from and the peer can write to.
func NewSession(layout Layout, mem []byte, pool *Pool, regions *Regions) *Session {
	return &Session{layout: layout, mem: mem, pool: pool, regions: regions}
}

// ErrProtocol marks traffic that no weft peer would send.
var ErrProtocol = errors.New("protocol violation")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// Position is how far one end has come, in messages.
type Position struct {
	Sent     uint64 // frames put on a wire
	Arrived  uint64 // frames that reached the ring
	Received uint64 // messages delivered in full
}

// Position tells the peer where to resume, once the last wire is detached.
func (s *Session) Position() Position {
	return Position{Sent: s.tx.posted, Arrived: s.rx.arrived, Received: s.rx.received}
}

// Progress is a number that grows whenever the peer confirms or supplies data.
func (s *Session) Progress() uint64 { return s.tx.acked + s.rx.arrived + s.pieces }

// Attach resumes on w, from where the peer stood when it lost the last wire.
func (s *Session) Attach(w Wire, peer Position) error {
	if peer.Arrived < peer.Received || peer.Arrived > s.tx.admitted {
		return violation("the peer has %d of %d messages", peer.Arrived, s.tx.admitted)
	}
	if err := s.Acknowledge(peer.Received); err != nil {
		return err
	}
	s.wire, s.qps = w, w.QPs()
	s.tx.posted = peer.Arrived
	s.rx.load = make([]float64, len(s.qps))
	return nil
}

// Detach forgets the wire, which must no longer touch any memory.
func (s *Session) Detach() {
	s.wire, s.qps = nil, nil
	s.dropWrites()
	s.dropGrants()
}

// Send queues a message.
func (s *Session) Send(r *transport.Request) { s.tx.waiting.Push(r) }

// Recv queues a buffer.
func (s *Session) Recv(r *transport.Request) { s.rx.waiting.Push(r) }

// Advance does a bounded amount of work, first polling the wire if asked to.
// It sets no request's Done. After an error the wire is spent.
func (s *Session) Advance(poll bool) (moved bool, err error) {
	s.moved = false
	s.starved = false
	s.stalled = false
	if s.wire != nil && poll {
		err = s.wire.Poll(s)
	}
	if s.Flushing() && poll && err == nil {
		err = s.loopback.Poll(s)
	}
	s.match()
	s.retire()
	if s.rx.toGPU > 0 && err == nil {
		err = s.postFlushes()
	}
	if s.wire != nil && err == nil {
		// Frames and grants go first, as they carry the count at no extra cost.
		s.postFrames()
		s.postGrants()
		s.postCount()
		if err = s.serveGrants(); err == nil {
			err = s.wire.Flush()
		}
		if err == nil && !s.wire.Busy() {
			s.tx.left = max(s.tx.left, s.tx.posted)
		}
	}
	s.finishSends()
	return s.moved, cmp.Or(s.refusal, err)
}

// Reap sets Done on the requests that have finished, and says if there were any.
func (s *Session) Reap() bool {
	found := s.finished.Front() != nil
	for r := s.finished.Pop(); r != nil; r = s.finished.Pop() {
		r.Done = true
	}
	return found
}

// Starved says that progress depends on other sessions, so no event will come.
func (s *Session) Starved() bool { return s.starved }

// Undelivered says that a finished send may not have reached the peer.
func (s *Session) Undelivered() bool { return s.tx.acked < s.tx.finished }

// Posted says that every finished send is on the present wire or past it.
func (s *Session) Posted() bool { return s.tx.posted >= s.tx.finished }

// OnlyUnread says that nothing is open, and a message waits for a buffer.
func (s *Session) OnlyUnread() bool {
	return s.tx.waiting.Front() == nil && s.tx.finished == s.tx.admitted &&
		s.rx.received == s.rx.matched && s.rx.matched < s.rx.arrived
}

// Arrived handles the immediate data of a write that has landed here.
func (s *Session) Arrived(imm uint32) error {
	s.moved = true
	kind, value := splitImm(imm)
	if kind == immPiece {
		return s.pieceArrived(value)
	}
	if err := s.Acknowledge(s.tx.acked + uint64((value-uint32(s.tx.acked))&immMask)); err != nil {
		return err
	}
	switch kind {
	case immFrame:
		return s.frameArrived()
	case immGrant:
		s.tx.granted++
		if s.tx.granted-s.tx.served > maxGrants {
			return violation("more than %d grants", maxGrants)
		}
	}
	return nil
}

// post sends part of the session's memory, with the count, down the first queue
// pair. Using only that one keeps frames, grants and counts in order.
func (s *Session) post(kind uint32, from, to, size int) {
	qp := &s.qps[0]
	s.write = Write{
		Src: s.mem[from : from+size], LocalKey: qp.Session.Local,
		Addr: qp.PeerAddr + uint64(to), RemoteKey: qp.PeerKey,
		Imm: makeImm(kind, s.rx.received), WithImm: true,
	}
	s.wire.Post(&s.write)
	s.rx.told = s.rx.received
	s.rx.untoldBytes = 0
	s.rx.urgent = false
	s.moved = true
}
