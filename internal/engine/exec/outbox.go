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
	body    []byte    // or the next piece of that

	spent, limit uint64 // credit, since the link was made
	offers       int32
	reply        [acceptBytes]byte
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
	if o.conn == nil || call.window != nil || o.sending || o.queued.len() > 0 || len(buf) > o.wholeLimit || !o.spend(len(buf)) {
		return false
	}
	o.borrowed, o.body = true, buf
	o.send(seal(frameWhole, call.elem(), call.wireTag()), buf, false)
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
		o.receive(o.reply[:], false)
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
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(o.reply[i*wordBytes:]) }
	t, granted := o.offered.all()[i], word(1)
	if granted > uint64(len(t.buf)) || int(granted) <= t.granted {
		o.stop(errProtocol)
		return
	}
	if t.granted < 0 {
		t.held.Store(false)
		o.accepted.push(t)
	}
	o.limit = word(0)
	t.granted, t.cut = int(granted), int(min(word(2), uint64(len(t.buf))))
	if t.granted == len(t.buf) {
		o.offered.take(i)
	}
}

// sendNext ends the frame that has been sent or begins another, if it can.
func (o *outbox) sendNext() bool {
	switch {
	case o.sending && !o.out.Done:
		return false
	case o.hasBody:
		o.hasBody = false
		o.borrowed = true
		o.send(seal(frameBody, 0, 0), o.body, o.current.window != nil && o.current.window.OnGPU())
	case o.sending:
		o.sent()
	case o.resume():
	case o.queued.len() > 0 && o.offered.len() < maxOffers:
		o.begin(o.queued.take(0))
	default:
		return false
	}
	return true
}

// resume goes on with the oldest accepted message that has a piece to send.
func (o *outbox) resume() bool {
	for i, t := range o.accepted.all() {
		if piece, ok := t.nextPiece(); ok {
			if t.sent+len(piece) == len(t.buf) {
				o.accepted.take(i)
			}
			o.current, o.body = t, piece
			o.hasBody = true
			o.send(seal(frameResume, 0, t.offer), nil, false)
			return true
		}
	}
	return false
}

func (t *Transfer) nextPiece() (piece []byte, ok bool) {
	piece = t.buf[t.sent:t.granted]
	if t.cut > 0 {
		piece = piece[:min(len(piece), t.cut-t.sent%t.cut)]
	}
	if w := t.window; w != nil && len(piece) > 0 {
		if !w.Ready(t.sent / w.Blocks[0].Chunk) {
			return nil, false
		}
		chunk := w.Piece(&w.Blocks[0], t.sent)
		piece = chunk[:min(len(chunk), len(piece))]
	}
	return piece, len(piece) > 0 || len(t.buf) == 0
}

func (o *outbox) begin(t *Transfer) {
	switch bytes := len(t.buf); {
	case t.window != nil && bytes > 0 || !o.spend(bytes):
		t.offer, t.granted = o.offers, -1
		o.offers++
		o.offered.push(t)
		o.sendWords(seal(frameOffer, t.elem(), t.tag), uint64(bytes))
	case bytes > o.wholeLimit:
		t.held.Store(false)
		o.current, o.body = t, t.buf
		o.hasBody = true
		o.sendWords(seal(frameHead, t.elem(), t.tag), uint64(bytes))
	default:
		t.held.Store(false)
		o.current, o.body = t, t.buf
		o.borrowed = true
		o.send(seal(frameWhole, t.elem(), t.tag), t.buf, false)
	}
}

func (o *outbox) sent() {
	t, piece := o.current, len(o.body)
	o.sending, o.borrowed = false, false
	o.out.Buf, o.body = nil, nil
	if t == nil {
		return
	}
	o.current = nil
	t.sent += piece
	if t.sent == len(t.buf) {
		o.calls.add(1)
		o.bytes.add(len(t.buf))
		t.finish(nil)
	} else if w := t.window; w != nil {
		w.Pass(t.sent / w.Blocks[0].Chunk)
	}
}
