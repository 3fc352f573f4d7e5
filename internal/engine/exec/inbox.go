package exec

import (
	"encoding/binary"
	"math"
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/engine/device"
)

// message is one that has begun to arrive, and is not yet in its receiver's buffer.
type message struct {
	envelope
	bytes   int
	arrival uint64 // orders the unmatched ones of all peers

	offer    int32
	granted  int // bytes; -1 until it is first accepted, and 0 if it was no offer
	filled   int
	offered  bool    // and not yet accepted
	charge   uint64  // its part of inbox.held
	data     *[]byte // if its body came before its receiver
	complete bool
	receiver *Transfer
}

var spareMessages = sync.Pool{New: func() any { return new(message) }}

// inbox receives one peer's messages. Its methods need the mailbox's lock.
type inbox struct {
	mailbox
	frame   []byte   // for any frame but a body
	filling *message // whose body is next

	waiting    fifo[*message] // offers that need only room
	toAccept   fifo[*message]
	accepted   fifo[*message]
	offers     int32
	openOffers int

	held         uint64 // the cost of the messages that are in memory, or on their way there
	spent, limit uint64 // the sender's credit

	// Messages.matching guards these.
	receives  fifo[*Transfer]
	unmatched fifo[*message]
}

func newInbox(m *Messages, peer int) *inbox {
	in := &inbox{limit: window}
	in.open(m, peer, true, in.advance)
	return in
}

// advance reads one frame at most, so that a caller takes no message but its own.
func (in *inbox) advance() (moved bool) {
	in.expectFrame()
	if !in.in.Done || in.sending && !in.out.Done {
		moved = in.poll()
	}
	if in.conn != nil && in.in.Done {
		in.receiving = false
		in.seen++
		moved = true
		if !in.read(envelope(in.in.Tag), in.in.N) {
			in.stop(errProtocol)
		}
	}
	if in.sending || in.toAccept.len() > 0 {
		moved = in.sendAccepts() || moved
	}
	return moved
}

func (in *inbox) expectFrame() {
	if in.receiving {
		return
	}
	if in.frame == nil {
		in.frame = make([]byte, in.wholeLimit)
	}
	in.receive(in.frame, false)
}

// receiveNext spins for the next frame, and takes it if it is just what a blocking receive
// asks for and nothing else has a claim. Matching would take as long as the message's trip.
func (in *inbox) receiveNext(call *Call) (taken bool) {
	if !in.mu.TryLock() {
		return false
	}
	defer in.unlock(true)
	buf := call.buffer()
	if in.conn == nil || len(buf) > in.wholeLimit || in.filling != nil || in.sending || in.toAccept.len() > 0 || !in.nothingToMatch() {
		return false
	}
	in.visited = true
	in.expectFrame()
	want := seal(frameWhole, call.elem(), call.wireTag())
	for i := 0; i < pollSpins && !in.in.Done && in.conn != nil; i++ {
		in.poll()
	}
	if in.conn == nil || !in.in.Done || envelope(in.in.Tag) != want || in.in.N != len(buf) || call.wireTag() == Any || in.spent+cost(len(buf)) > in.limit {
		return false
	}
	copy(buf, in.frame)
	in.receiving = false
	in.spent += cost(len(buf))
	in.seen++
	in.moves++
	in.calls.add(1)
	in.bytes.add(len(buf))
	return true
}

// window returns that of a receiver on a GPU. A message that could have come early does not use it.
func (m *message) window() *device.Window {
	if m.bytes <= BufferedBytes {
		return nil
	}
	return m.receiver.window
}

// room returns how much of an offer its receiver can take by now, and where its pieces must end.
func (m *message) room() (bytes, cut int) {
	w := m.window()
	if w == nil {
		return m.bytes, 0
	}
	for w.Reached < w.Chunks && w.Ready(w.Reached) {
		w.Reached++
	}
	cut = w.Blocks[0].Chunk
	return min(m.bytes, w.Reached*cut), cut
}

func (in *inbox) sendAccepts() (moved bool) {
	for i := 0; in.conn != nil && (!in.sending || in.out.Done); {
		in.sending = false
		if i == in.toAccept.len() {
			break
		}
		m := in.toAccept.all()[i]
		room, cut := m.room()
		if room < m.bytes && room <= max(m.granted, 0) {
			i++
			continue
		}
		if m.granted < 0 {
			in.accepted.push(m)
		}
		m.granted = room
		if room == m.bytes {
			in.toAccept.take(i)
			in.openOffers--
		}
		in.limit = max(in.limit, in.spent+window-min(in.held, window))
		in.sendWords(seal(frameAccept, 0, m.offer), in.limit, uint64(room), uint64(cut))
		moved = true
	}
	return moved
}

// read acts on a frame of n bytes, and reports whether the protocol allows it.
func (in *inbox) read(e envelope, n int) bool {
	if m := in.filling; m != nil {
		return e.frame() == frameBody && in.readBody(m, n)
	}
	switch f := e.frame(); {
	case f == frameWhole && n <= len(in.frame):
		return in.arrive(e, n)
	case (f == frameHead || f == frameOffer) && n == wordBytes:
		return in.arrive(e, int(min(binary.LittleEndian.Uint64(in.frame), math.MaxInt)))
	case f == frameResume:
		i := slices.IndexFunc(in.accepted.all(), func(m *message) bool {
			return m.offer == e.tag() && (m.filled < m.granted || m.bytes == 0)
		})
		if i >= 0 {
			in.fill(in.accepted.take(i))
		}
		return i >= 0
	}
	return false
}

func (in *inbox) readBody(m *message, n int) bool {
	partial := m.filled+n < m.bytes
	if n > len(in.in.Buf) || partial && (n == 0 || m.granted == 0) {
		return false
	}
	in.filling, in.in.Buf = nil, nil
	in.borrowed = false
	m.filled += n
	m.complete = !partial
	switch {
	case partial:
		in.accepted.push(m)
		if w := m.window(); w != nil {
			w.Pass(m.filled / w.Blocks[0].Chunk)
		}
	case m.receiver != nil:
		in.deliver(m)
	}
	return true
}

// arrive matches a new message, or keeps it for a later receive.
func (in *inbox) arrive(e envelope, bytes int) bool {
	if size := e.elem().Size(); size == 0 || bytes&(size-1) != 0 || e.tag() < 0 && e.tag() != plainTag || !in.permits(e, bytes) {
		return false
	}
	t, m := in.matchMessage(in, e, bytes)
	if t != nil && !in.fits(t, e, bytes) {
		return true
	}
	if t != nil && e.frame() == frameWhole {
		copy(t.buf, in.frame[:bytes])
		in.received(t, e, bytes)
		return true
	}
	if t != nil {
		m = newMessage(e, bytes)
		m.receiver = t
	}
	if e.frame() == frameOffer {
		in.consider(m)
		return true
	}
	if t == nil {
		in.reserve(m)
	}
	if e.frame() == frameHead {
		in.fill(m)
		return true
	}
	m.data, m.complete = getBuffer(bytes), true
	copy(*m.data, in.frame[:bytes])
	return true
}

func newMessage(e envelope, bytes int) *message {
	m := spareMessages.Get().(*message)
	*m = message{envelope: e, bytes: bytes}
	return m
}

// permits counts a message against the sender's bounds.
func (in *inbox) permits(e envelope, bytes int) bool {
	if e.frame() == frameOffer {
		in.openOffers++
		return in.openOffers <= maxOffers
	}
	in.spent += cost(bytes)
	return bytes <= BufferedBytes && in.spent <= in.limit
}

func (in *inbox) reserve(m *message) {
	m.charge = cost(m.bytes)
	in.held += m.charge
}

func (in *inbox) consider(m *message) {
	m.offer, m.offered = in.offers, true
	m.granted = -1
	in.offers++
	if m.receiver != nil {
		in.accept(m)
	} else if m.bytes <= BufferedBytes {
		in.waiting.push(m)
		in.acceptWaiting()
	}
}

func (in *inbox) accept(m *message) {
	m.offered = false
	in.toAccept.push(m)
}

func (in *inbox) acceptWaiting() {
	for in.waiting.len() > 0 && in.held+cost(in.waiting.all()[0].bytes) <= window {
		m := in.waiting.take(0)
		in.reserve(m)
		in.accept(m)
	}
}

// fill posts the buffer for what is left of a message's body.
func (in *inbox) fill(m *message) {
	in.filling = m
	if m.receiver == nil && m.data == nil {
		m.data = getBuffer(m.bytes)
	}
	in.borrowed = m.data == nil
	switch w := m.window(); {
	case m.data != nil:
		in.receive((*m.data)[m.filled:m.bytes], false)
	case w != nil:
		in.receive(w.Piece(&w.Blocks[0], m.filled), w.OnGPU())
	default:
		in.receive(m.receiver.buf[m.filled:m.bytes], false)
	}
}

// claim gives a message that came first to its receiver.
func (in *inbox) claim(m *message, t *Transfer) {
	if !in.fits(t, m.envelope, m.bytes) {
		return
	}
	m.receiver = t
	if m.complete {
		in.deliver(m)
	} else if m.offered {
		if m.bytes <= BufferedBytes {
			in.waiting.take(slices.Index(in.waiting.all(), m))
		}
		in.accept(m)
		in.acceptWaiting()
	}
	in.sendAccepts()
}

// fits breaks the communicator unless a receive can take the message that it has matched.
func (in *inbox) fits(t *Transfer, e envelope, bytes int) bool {
	if e.elem() == t.elem() && (bytes == len(t.buf) || bytes < len(t.buf) && t.tag != plainTag && t.window == nil) {
		return true
	}
	kind := SendTagged
	if e.tag() == plainTag {
		kind = Send
	}
	sent := Sign(kind, e.elem(), 0, in.Rank, bytes/e.elem().Size())
	err := in.disagree(in.link.Peer, t.String(), sent.withTag(e.tag()))
	in.stop(nil)
	in.Abandoned.Store(true)
	t.finish(err)
	return false
}

func (in *inbox) deliver(m *message) {
	if m.data != nil {
		copy(m.receiver.buf, (*m.data)[:m.bytes])
		putBuffer(m.data)
	}
	in.held -= m.charge
	in.received(m.receiver, m.envelope, m.bytes)
	*m = message{}
	spareMessages.Put(m)
	in.acceptWaiting()
}

func (in *inbox) received(t *Transfer, e envelope, bytes int) {
	if t.tag != plainTag {
		t.status = Status{Rank: in.link.Peer, Tag: int(e.tag()), Count: t.Count}
		if bytes < len(t.buf) {
			t.status.Count = bytes / e.elem().Size()
		}
	}
	in.calls.add(1)
	in.bytes.add(bytes)
	t.finish(nil)
}
