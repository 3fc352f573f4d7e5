package mesh

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

// A frame is: messages received so far, "answer now", message number, kind and
// body. Number 0 carries no message. A sender keeps each message until it is
// counted as received and sends it again on every new connection; the receiver
// skips the numbers that it has had.
const (
	kindData    = iota
	kindGoodbye // always the last; its body is not empty if the sender has Parted
)

const (
	maxQueued  = 2 * MaxMessage
	readBuffer = 512
)

type message struct {
	kind int
	body []byte
}

// link is everything that a node keeps for one peer.
type link struct {
	node    *Node
	rank    int      // the peer's number; see roster.go
	learned *contact // nil for a peer in the node's table

	// handlerMu is held, before mu, around each call to the handler.
	handlerMu sync.Mutex

	mu    sync.Mutex
	state State

	// The connection; see connect.go.
	conn     net.Conn
	epoch    uint64
	known    netip.Addr         // the peer's address on the latest connection
	stopDial context.CancelFunc // set while dialling
	tried    error              // why dialling has not worked yet
	refusing bool               // that is a port that keeps refusing
	backoff  backoff

	// The idle connection; see death.go.
	idle      net.Conn
	idleEpoch uint64

	// Sending.
	queue     []message // sent or not, but not yet acknowledged
	queued    int       // bytes in queue
	acked     uint64    // messages that have left the queue
	written   uint64    // number of the last one written to conn
	writer    net.Conn  // the connection that a goroutine is writing to
	wantAck   bool      // ask the peer to answer at once
	ackNow    bool      // write a frame even if there is no message
	withdrawn bool      // see Withdraw
	leaving   bool      // the goodbye is queued

	// Receiving.
	received uint64
	ackDue   bool

	// Liveness; see liveness.go.
	watchers   int
	quiet      time.Duration // since the peer was last heard
	unanswered time.Duration // the part of that in which it owed an answer
	met        bool          // it has been heard
	leftOut    bool          // see LeaveOut; until it is heard again
	starting   bool          // it may not have the table yet
}

func (l *link) ended() bool { return l.state >= Parted }

func (l *link) push(kind int, body []byte) {
	l.queue = append(l.queue, message{kind, body})
	l.queued += len(body)
}

func (l *link) send(msg []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended() || l.leaving {
		return nil
	}
	if len(msg) > MaxMessage || l.queued+len(msg) > maxQueued {
		return fmt.Errorf("a control message of %d bytes, with %d waiting, is over the limit of %d", len(msg), l.queued, MaxMessage)
	}
	l.push(kindData, msg)
	l.withdrawn = false
	l.advance()
	return nil
}

// undelivered reports whether a peer that can be reached has yet to take something.
func (l *link) undelivered() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.state == Up && len(l.queue) > 0 && !l.withdrawn && (!l.leftOut || l.unanswered < l.node.pace.redial)
}

// advance starts the dial or the write that the link's state calls for.
func (l *link) advance() {
	if l.node.closing.Load() && !l.leaving && !l.ended() {
		var parted []byte
		if l.node.parted.Load() {
			parted = []byte{1}
		}
		l.push(kindGoodbye, parted)
		l.leaving = true
	}
	switch conn := l.conn; {
	case conn == nil:
		l.dial(0)
	case l.writer != conn && l.writable():
		// Writing here and now gets a failure out even if the process exits next.
		if rest := writeNow(conn, l.takeFrames()); len(rest) > 0 {
			l.writer = conn
			l.node.spawn(func() { l.write(conn, rest) })
		}
	}
}

func (l *link) writable() bool {
	return l.ackNow || l.wantAck || l.written < l.acked+uint64(len(l.queue))
}

// write runs only while there is something to write. It leaves errors to the
// reader, which may have a goodbye still to read.
func (l *link) write(conn net.Conn, frames []byte) {
	for frames != nil {
		if _, err := conn.Write(frames); err != nil {
			_ = conn.SetReadDeadline(time.Now().Add(2 * exitGrace))
			return
		}
		l.mu.Lock()
		frames = nil
		if l.conn == conn && l.writable() {
			frames = l.takeFrames()
		} else if l.writer == conn {
			l.writer = nil
		}
		l.mu.Unlock()
	}
}

func (l *link) takeFrames() []byte {
	var frames []byte
	add := func(number uint64, m message) {
		header := wire.Message{}.Uint(l.received).Bool(l.wantAck || m.kind == kindGoodbye).Uint(number).Int(m.kind)
		frames = wire.AppendFrame(frames, header, m.body)
		l.wantAck = false
	}
	l.written = max(l.written, l.acked)
	for _, m := range l.queue[l.written-l.acked:] {
		l.written++
		add(l.written, m)
	}
	if frames == nil {
		add(0, message{})
	}
	l.ackNow, l.ackDue = false, false
	return frames
}

func (l *link) read(conn net.Conn) {
	in := bufio.NewReaderSize(progressReader{l, conn}, readBuffer)
	for {
		frame, err := wire.ReadFrame(in, maxFrame)
		if err == nil {
			err = l.take(frame)
		}
		if err != nil {
			l.reconnect(conn, err)
			return
		}
	}
}

// progressReader counts part of a long frame as a sign of life, and makes sure that
// its sender, whose pings are stuck behind it, gets one back.
type progressReader struct {
	link *link
	conn net.Conn
}

func (r progressReader) Read(p []byte) (int, error) {
	n, err := r.conn.Read(p)
	if n > 0 && len(p) > readBuffer {
		r.link.mu.Lock()
		r.link.resetSilence()
		r.link.ackDue = true
		r.link.mu.Unlock()
	}
	return n, err
}

// take acts on one frame.
func (l *link) take(frame []byte) error {
	r := wire.Read(frame)
	acked, wantAck := r.Uint(), r.Bool()
	number, kind := r.Uint(), r.Below(kindGoodbye+1)

	l.handlerMu.Lock()
	defer l.handlerMu.Unlock()
	l.mu.Lock()
	if r.Err() != nil || number > l.received+1 || !l.acknowledge(acked) {
		l.mu.Unlock()
		return wire.ErrMalformed
	}
	fresh := number == l.received+1 && !l.ended()
	if fresh {
		l.received++
	}
	l.ackDue = l.ackDue || number > 0
	l.ackNow = l.ackNow || wantAck
	revived := l.heard()
	farewell := Closed
	if len(r.Rest()) > 0 {
		farewell = Parted
	}
	if fresh && kind == kindGoodbye {
		l.end(farewell) // the peer hangs up once it has the answer
	}
	l.advance()
	l.mu.Unlock()

	if revived {
		l.node.handler.Changed(l.rank, Up, nil)
	}
	if fresh && kind == kindData {
		l.node.handler.Receive(l.rank, r.Rest())
	}
	if fresh && kind == kindGoodbye {
		l.node.handler.Changed(l.rank, farewell, errors.New("it has closed"))
	}
	return nil
}

// acknowledge drops the first count messages, if that many were ever queued.
func (l *link) acknowledge(count uint64) bool {
	if l.ended() || count <= l.acked {
		return true
	}
	done := count - l.acked
	if done > uint64(len(l.queue)) {
		return false
	}
	for _, m := range l.queue[:done] {
		l.queued -= len(m.body)
	}
	clear(l.queue[:done])
	l.queue = l.queue[done:]
	l.acked = count
	if l.leaving {
		l.node.signalDrained()
	}
	return true
}

// end puts the link in a final state, unless it is in one.
func (l *link) end(state State) (changed bool) {
	if l.ended() {
		return false
	}
	l.state = state
	l.queue, l.queued = nil, 0
	l.written = l.acked
	l.cancelDial()
	l.dropIdle()
	l.node.signalDrained()
	return true
}

// finish ends the link and its connection, without calling the handler.
func (l *link) finish(state State) (changed bool) {
	l.mu.Lock()
	conn := l.conn
	l.conn = nil
	changed = l.end(state)
	l.mu.Unlock()
	if conn != nil {
		hangUp(conn)
	}
	return changed
}

// declare ends the link and tells the handler.
func (l *link) declare(state State, cause error) {
	l.handlerMu.Lock()
	defer l.handlerMu.Unlock()
	if l.finish(state) {
		l.node.handler.Changed(l.rank, state, cause)
	}
}
