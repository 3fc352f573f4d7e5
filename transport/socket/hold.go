package socket

import (
	"time"

	"github.com/weftccl/weft/transport"
)

// A peer that is closing waits to hear that its messages came undamaged, and the
// kernel of one that has exited does not keep offering them for long. So what they
// have sent is read into memory, without waiting for receives.
const (
	// holdLimit is more than a peer can have Done and not acknowledged.
	holdLimit    = 2*maxResend + maxLog*holdOverhead
	holdOverhead = reserveAlign // charged for each message
)

// heldMessages come before those still in the streams.
type heldMessages struct {
	whole   transport.Queue
	filling *transport.Request // the next one, while it is being read
	bytes   int
}

// hold reads the messages that have come, unless the driver is about to. A long one
// is never Done before it is received, so it stays.
func (c *conn) hold(s *session) error {
	held := &c.rx.held
	for !c.closing && c.rx.posted.Front() == nil {
		if held.filling == nil {
			h, err := c.nextHeader(s)
			if h == nil || h.size > copyLimit || held.bytes > holdLimit {
				return err
			}
			held.filling = &transport.Request{Buf: make([]byte, h.size)}
			held.bytes += int(h.size) + holdOverhead
		}
		if moved, err := c.receive(s, true); !moved || err != nil {
			return err
		}
	}
	return nil
}

// nextHeader returns a header of the next segment, or nil if none has come.
func (c *conn) nextHeader(s *session) (*header, error) {
	for _, st := range s.streams {
		in := &st.in
		in.burst.emptied = time.Time{}
		if !in.parsed && !in.over {
			if _, err := c.readHeader(st, 0); err != nil {
				return nil, c.readFailed(st, err)
			}
		}
		if in.parsed && in.seq == c.rx.seq && !in.over {
			return &in.header, nil
		}
	}
	return nil, nil
}

// deliverHeld fills posted requests. Only the driver calls it.
func (c *conn) deliverHeld() (moved bool) {
	h, posted := &c.rx.held, &c.rx.posted
	for h.whole.Front() != nil && posted.Front() != nil {
		message, r := h.whole.Pop(), posted.Front()
		h.bytes -= len(message.Buf) + holdOverhead
		copy(r.Buf, message.Buf)
		r.N, r.Tag = message.N, message.Tag
		c.rx.arrived(false)
		moved = true
	}
	return moved
}
