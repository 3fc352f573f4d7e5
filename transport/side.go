package transport

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

// A frame is a stream's id (8 bytes), a kind (1), a length (2) and a payload.
const (
	frameHeader = 11
	maxPayload  = 1<<16 - 1

	// What a peer can make this end hold.
	maxUnread    = 4 << 20
	maxUnclaimed = 64

	// farewellTimeout bounds the wait to tell the peer that this end is leaving.
	farewellTimeout = 100 * time.Millisecond
)

const (
	frameData    = iota
	frameOutcome // a result byte, then text
	frameClose
)

// result is how an attempt ended. When the ends differ, the greater stands.
type result byte

const (
	connected result = iota
	followed         // it failed after the peer had
	declined         // ErrNotApplicable
	failed
	gaveUp // try no other transport
)

type outcome struct {
	result result
	text   string
}

type streamID [8]byte

// side splits a link's side stream into one stream for each attempt, so that
// what a failed attempt left unread cannot reach the next, and so that a
// fallback can connect while the first transport still uses its own stream.
//
// A goroutine reads only while some stream waits: an idle link has none.
type side struct {
	rw      io.ReadWriter
	writing sync.Mutex

	mu        sync.Mutex
	changed   *sync.Cond
	streams   map[streamID]*stream
	unclaimed int // streams that only the peer has opened so far
	unread    int
	pumping   bool
	err       error
}

// stream is the Link.Side that a back end sees. The side's mutex guards it.
type stream struct {
	side *side
	id   streamID

	claimed bool
	abort   func() // called if the peer or the side fails before the outcome is in
	inbox   bytes.Buffer
	readers int
	theirs  *outcome
	eof     bool
	err     error
}

func newSide(rw io.ReadWriter) *side {
	s := &side{rw: rw, streams: map[streamID]*stream{}}
	s.changed = sync.NewCond(&s.mu)
	return s
}

// open claims the stream that both ends know by path.
func (s *side) open(path string, abort func()) *stream {
	sum := sha256.Sum256([]byte(path))
	s.mu.Lock()
	defer s.mu.Unlock()
	st := s.lookup(streamID(sum[:]))
	s.unclaimed--
	st.claimed, st.abort = true, abort
	s.wake()
	return st
}

func (s *side) lookup(id streamID) *stream {
	st := s.streams[id]
	if st == nil {
		st = &stream{side: s, id: id}
		s.streams[id] = st
		s.unclaimed++
	}
	return st
}

// wake tells everyone of a change, and starts the pump if it is needed.
func (s *side) wake() {
	for _, st := range s.streams {
		if st.abort != nil && (s.err != nil || st.theirs != nil) {
			if st.theirs == nil || st.theirs.result != connected {
				st.abort()
			}
			st.abort = nil
		}
	}
	s.changed.Broadcast()
	if !s.pumping && s.wanted() {
		s.pumping = true
		go s.pump()
	}
}

// wanted reports whether any stream waits for a frame.
func (s *side) wanted() bool {
	if s.err != nil {
		return false
	}
	for _, st := range s.streams {
		awaitsData := st.readers > 0 && st.inbox.Len() == 0 && !st.eof && st.err == nil
		if st.claimed && (st.theirs == nil || awaitsData && st.theirs.result == connected) {
			return true
		}
	}
	return false
}

func (s *side) pump() {
	for more := true; more; {
		id, kind, payload, err := readFrame(s.rw)
		s.mu.Lock()
		if err == nil {
			err = s.deliver(id, kind, payload)
		}
		if err != nil {
			s.err = fmt.Errorf("side channel: %w", err)
		}
		s.wake()
		more = s.wanted()
		s.pumping = more
		s.mu.Unlock()
	}
}

func readFrame(r io.Reader) (id streamID, kind byte, payload []byte, err error) {
	var header [frameHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return id, 0, nil, err
	}
	payload = make([]byte, binary.BigEndian.Uint16(header[9:]))
	_, err = io.ReadFull(r, payload)
	return streamID(header[:]), header[8], payload, err
}

func (s *side) deliver(id streamID, kind byte, payload []byte) error {
	st := s.lookup(id)
	switch {
	case s.unclaimed > maxUnclaimed || s.unread+len(payload) > maxUnread:
		return errors.New("the peer sent too much that nobody asked for")
	case kind == frameData:
		if st.err == nil {
			st.inbox.Write(payload)
			s.unread += len(payload)
		}
	case kind == frameOutcome && st.theirs == nil && len(payload) > 0 && result(payload[0]) <= gaveUp:
		st.theirs = &outcome{result(payload[0]), string(payload[1:])}
	case kind == frameClose:
		st.eof = true
	default:
		return errors.New("garbled frame")
	}
	return nil
}

// Read returns what the peer wrote, then the reason that there will be no more.
func (st *stream) Read(p []byte) (int, error) {
	s := st.side
	s.mu.Lock()
	defer s.mu.Unlock()
	st.readers++
	defer func() { st.readers-- }()
	for {
		switch {
		case st.err != nil:
			return 0, st.err
		case st.inbox.Len() > 0 || len(p) == 0:
			n, _ := st.inbox.Read(p)
			s.unread -= n
			return n, nil
		case st.theirs != nil && st.theirs.result != connected:
			return 0, fmt.Errorf("the peer could not connect: %s", clip(st.theirs.text))
		case st.eof:
			return 0, io.EOF
		case s.err != nil:
			return 0, s.err
		}
		if !s.pumping {
			s.wake()
		}
		s.changed.Wait()
	}
}

func (st *stream) Write(p []byte) (n int, err error) {
	for piece := range slices.Chunk(p, maxPayload) {
		if err := st.failure(); err != nil {
			return n, err
		}
		sent := st.send(frameData, piece)
		if err := st.await(func() bool { return sent.done }); err != nil {
			return n, err
		}
		if sent.err != nil {
			return n, sent.err
		}
		n += len(piece)
	}
	return n, nil
}

// Close ends this end's reads and writes at once, and the peer's reads after
// they have drained. The link's other streams go on.
func (st *stream) Close() error {
	if st.failure() == nil {
		st.fail(io.ErrClosedPipe)
		st.send(frameClose, nil)
	}
	return nil
}

// transmission is a frame on its way out. The side's mutex guards it.
type transmission struct {
	done bool
	err  error
}

// send writes from a goroutine, because a plain Writer cannot be interrupted.
func (st *stream) send(kind byte, payload []byte) *transmission {
	frame := append(make([]byte, 0, frameHeader+len(payload)), st.id[:]...)
	frame = binary.BigEndian.AppendUint16(append(frame, kind), uint16(len(payload)))
	frame = append(frame, payload...)
	s, sent := st.side, &transmission{}
	go func() {
		s.writing.Lock()
		_, err := s.rw.Write(frame)
		s.writing.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		if sent.done = true; err != nil {
			sent.err = fmt.Errorf("side channel: %w", err)
		}
		s.changed.Broadcast()
	}()
	return sent
}

// await waits until ready, which runs under the mutex, or until a failure.
func (st *stream) await(ready func() bool) error {
	s := st.side
	s.mu.Lock()
	defer s.mu.Unlock()
	for !ready() {
		if st.err != nil {
			return st.err
		}
		s.changed.Wait()
	}
	return nil
}

// swapOutcomes tells the peer how this end fared, and waits to hear the same.
// It works on a stream that has failed or that the back end has closed.
func (st *stream) swapOutcomes(ctx context.Context, mine outcome) (outcome, error) {
	if len(mine.text) >= maxPayload {
		return outcome{}, errors.New("too much to say in one frame")
	}
	s := st.side
	sent := st.send(frameOutcome, append([]byte{byte(mine.result)}, mine.text...))
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), farewellTimeout)
		defer cancel()
	}
	defer context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})()

	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case st.theirs != nil && (sent.done && sent.err == nil || st.theirs.result == gaveUp):
			return *st.theirs, nil
		case sent.err != nil:
			return outcome{}, sent.err
		case st.theirs == nil && s.err != nil:
			return outcome{}, s.err
		case ctx.Err() != nil:
			return outcome{}, ctx.Err()
		}
		s.changed.Wait()
	}
}

func (st *stream) peerFailed() bool {
	st.side.mu.Lock()
	defer st.side.mu.Unlock()
	return st.theirs != nil && st.theirs.result != connected
}

func (st *stream) failure() error {
	st.side.mu.Lock()
	defer st.side.mu.Unlock()
	return st.err
}

// fail ends the stream's reads and writes, and drops what it holds.
func (st *stream) fail(err error) {
	s := st.side
	s.mu.Lock()
	defer s.mu.Unlock()
	if st.err == nil {
		st.err = err
		s.unread -= st.inbox.Len()
		st.inbox = bytes.Buffer{}
		s.changed.Broadcast()
	}
}
