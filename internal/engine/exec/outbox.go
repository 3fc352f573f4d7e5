package exec

import (
	"encoding/binary"
	"slices"
)

// outbox sends messages to one peer, a frame at a time. Its methods need the mailbox's lock.
type outbox struct {
	mailbox
	queued, offered, accepted fifo[*Transfer]

	current *Transfer // whose data is being sent, or is next
	hasBody bool      // its body follows the frame being sent

	spent, limit uint64 // credit, since the link was made
	offers       int32
	reply        [8]byte
}

func newOutbox(m *Messages, peer int) *outbox {
	o := &outbox{limit: window}
	o.open(m, peer, false, o.advance)
	return o
}

// sendAhead sends a short message if nothing is in its way, so that it travels while
// its Transfer is made. That must then become current.
func (o *outbox) sendAhead(call *Call) bool {
	buf := call.buffer()
	if o.conn == nil || o.sending || o.queued.len() > 0 || len(buf) > o.wholeLimit || !o.spend(len(buf)) {
		return false
	}
	o.borrowed = true
	o.send(seal(frameWhole, call.elem(), call.wireTag()), buf)
	return true
}

func (o *outbox) spend(bytes int) bool {
	if bytes > BufferedBytes || o.spent+cost(bytes) > o.limit {
		return false
	}
	o.spent += cost(bytes)
	return true
}

func (o *outbox) advance() (moved bool) {
	if !o.receiving && o.offered.len() > 0 {
		o.receive(o.reply[:])
	}
	if o.sending && !o.out.Done || o.receiving && !o.in.Done {
		moved = o.poll()
	}
	if o.conn != nil && o.receiving && o.in.Done {
		o.readAccept()
		moved = true
	}
	const framesPerStep = 8
	for i := 0; i < framesPerStep && o.conn != nil && o.sendNext(); i++ {
		moved = true
	}
	return moved
}

func (o *outbox) readAccept() {
	o.receiving = false
	o.seen++
	e := envelope(o.in.Tag)
	i := slices.IndexFunc(o.offered.all(), func(t *Transfer) bool { return t.offer == e.tag() })
	if e.frame() != frameAccept || o.in.N != len(o.reply) || i < 0 {
		o.stop(errProtocol)
		return
	}
	o.limit = binary.LittleEndian.Uint64(o.reply[:])
	o.accepted.push(o.offered.take(i))
}

// sendNext ends the frame that has been sent or begins another, if it can.
func (o *outbox) sendNext() bool {
	switch {
	case o.sending && !o.out.Done:
		return false
	case o.hasBody:
		o.hasBody = false
		o.borrowed = true
		o.send(seal(frameBody, 0, 0), o.current.buf)
	case o.sending:
		o.sent()
	case o.accepted.len() > 0:
		o.current, o.hasBody = o.accepted.take(0), true
		o.send(seal(frameResume, 0, 0), nil)
	case o.queued.len() > 0 && o.offered.len() < maxOffers:
		o.begin(o.queued.take(0))
	default:
		return false
	}
	return true
}

func (o *outbox) begin(t *Transfer) {
	switch bytes := len(t.buf); {
	case !o.spend(bytes):
		t.offer = o.offers
		o.offers++
		o.offered.push(t)
		o.sendWord(seal(frameOffer, t.elem(), t.tag), uint64(bytes))
	case bytes > o.wholeLimit:
		o.current, o.hasBody = t, true
		o.sendWord(seal(frameHead, t.elem(), t.tag), uint64(bytes))
	default:
		o.current, o.borrowed = t, true
		o.send(seal(frameWhole, t.elem(), t.tag), t.buf)
	}
}

func (o *outbox) sent() {
	o.sending, o.borrowed = false, false
	o.out.Buf = nil
	if t := o.current; t != nil {
		o.current = nil
		o.calls.add(1)
		o.bytes.add(len(t.buf))
		t.finish(nil)
	}
}
