package flow

import "errors"

// ErrUnregistered is the error of a GPU request that no region covers.
var ErrUnregistered = errors.New("a request names GPU memory that is not registered, or no longer")

// MaxLoopback is the most work requests that a session has open on a Loopback.
const MaxLoopback = maxGrants + 2*window

// Loopback has this end's adapters work on this end's GPU memory. The completion of
// a write does not show that it has crossed PCIe; a later read by that adapter does.
type Loopback interface {
	// QPs are those of the wire whose adapters it uses.
	QPs() []QP

	// Post has the queue pair's adapter copy src to dst, unless src is nil, and
	// then read from dst. Poll passes the token to s.Flushed after that.
	Post(qp int, src, dst []byte, key, token uint32) error
	Poll(s *Session) error
}

// SetLoopback replaces the loopback, which must no longer touch any memory. One
// is attached with its wire, and may outlast it to deliver what the ring holds.
func (s *Session) SetLoopback(l Loopback) {
	s.loopback = l
	s.rx.flushing = 0
	for n := s.rx.received; n < s.rx.matched; n++ {
		if m := &s.rx.messages[n%window]; m.inFrame() {
			m.asked = m.have
		}
	}
}

// Flushing says that the loopback has work open.
func (s *Session) Flushing() bool { return s.rx.flushing > 0 }

// Stalled says that a message waits for a wire that reaches its GPU memory.
func (s *Session) Stalled() bool { return s.stalled }

// gpuKeys returns the queue pair's keys to buf, and keeps buf's region in *r.
func (s *Session) gpuKeys(r **Region, buf []byte, qp *QP) (_ Keys, ok bool) {
	if *r == nil {
		*r = s.regions.find(buf, true)
	}
	if *r == nil {
		s.refusal = ErrUnregistered
		return Keys{}, false
	}
	p := (*r).Pinned[qp.Adapter].Load()
	if p == nil || qp.AnyMemory {
		s.stalled = true
		return Keys{}, false
	}
	return p.Keys, true
}

// postFlushes flushes the pieces that have landed in GPU memory, and copies there
// the messages that came inside their frames.
func (s *Session) postFlushes() error {
	rx := &s.rx
	if s.loopback == nil {
		s.stalled = true
		return nil
	}
	for n := rx.retired; n < rx.granted; n++ {
		if p := &rx.pieces[n%maxGrants]; p.state == landed {
			if posted, err := s.postFlush(p.message, p.qp, nil, p.dst, n%maxGrants); !posted {
				return err
			}
			p.state = flushing
		}
	}
	for n := rx.received; n < rx.matched; n++ {
		if m := &rx.messages[n%window]; m.inFrame() && m.asked < m.length {
			if posted, err := s.postFlush(m, 0, s.framed(m), m.request.Buf[:m.length], maxGrants+n%window); !posted {
				return err
			}
			m.asked = m.length
		}
	}
	return nil
}

func (s *Session) postFlush(m *incoming, qp int, src, dst []byte, token uint64) (posted bool, _ error) {
	keys, ok := s.gpuKeys(&m.region, m.request.Buf[:m.length], &s.loopback.QPs()[qp])
	if !ok {
		return false, nil
	}
	if err := s.loopback.Post(qp, src, dst, keys.Remote, uint32(token)); err != nil {
		return false, err
	}
	s.rx.flushing++
	s.moved = true
	return true, nil
}

// Flushed handles the completion of the loopback's work that had this token.
func (s *Session) Flushed(token uint32) {
	s.rx.flushing--
	s.moved = true
	if token < maxGrants {
		s.rx.pieces[token].state = visible
		return
	}
	m := &s.rx.messages[token-maxGrants]
	m.have = m.length
}
