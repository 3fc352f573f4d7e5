// Package mux splits one byte stream into named streams.
//
// A frame is a stream's name and then its data; no data means end of file. A
// goroutine reads only while some Read waits, so an idle link has none.
package mux

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
)

const (
	maxData  = 32 << 10 // in one frame
	maxFrame = 2 * maxData

	// What a peer can make this end hold.
	maxUnread   = 4 << 20
	maxUnopened = 64
)

// Mux is one end. To stop its goroutines, close the stream that it was given.
type Mux struct {
	rw      io.ReadWriter
	writing sync.Mutex

	mu      sync.Mutex // guards the rest, and the streams
	streams map[string]*Stream
	opened  int           // streams; the others have only been written to by the peer
	unread  int           // bytes, in all streams
	reading chan struct{} // closed when the frame being read is in; nil if none is
	err     error
}

// Stream is one end of a named stream. Its methods are safe for concurrent use.
type Stream struct {
	mux     *Mux
	name    string
	inbox   bytes.Buffer
	eof     bool
	err     error
	aborted chan struct{} // closed once err is set
}

// New takes over the bytes of rw.
func New(rw io.ReadWriter) *Mux { return &Mux{rw: rw, streams: map[string]*Stream{}} }

// Open returns the stream that both ends know by name. Each end opens it once.
func (m *Mux) Open(name string) *Stream {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.opened++
	return m.stream(name)
}

func (m *Mux) stream(name string) *Stream {
	if m.streams[name] == nil {
		m.streams[name] = &Stream{mux: m, name: name, aborted: make(chan struct{})}
	}
	return m.streams[name]
}

func (m *Mux) readFrame() {
	frame, err := wire.ReadFrame(m.rw, maxFrame)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil {
		err = m.deliver(wire.Read(frame))
	}
	if err != nil {
		m.err = fmt.Errorf("side channel: %w", err)
	}
	close(m.reading)
	m.reading = nil
}

func (m *Mux) deliver(frame *wire.Reader) error {
	s := m.stream(frame.Text())
	switch data := frame.Rest(); {
	case frame.Err() != nil:
		return frame.Err()
	case len(m.streams)-m.opened > maxUnopened || m.unread+len(data) > maxUnread:
		return errors.New("the peer sent too much that nobody asked for")
	case len(data) == 0:
		s.eof = true
	case s.err == nil:
		s.inbox.Write(data)
		m.unread += len(data)
	}
	return nil
}

// Read returns what the peer wrote, and then why there will be no more.
func (s *Stream) Read(p []byte) (int, error) {
	m := s.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		switch {
		case s.err != nil:
			return 0, s.err
		case s.inbox.Len() > 0 || len(p) == 0:
			n := copy(p, s.inbox.Next(len(p)))
			m.unread -= n
			return n, nil
		case s.eof:
			return 0, io.EOF
		case m.err != nil:
			return 0, m.err
		case m.reading == nil:
			m.reading = make(chan struct{})
			go m.readFrame() // not on this goroutine, which Abort must be able to release
		}
		delivered := m.reading
		m.mu.Unlock()
		select {
		case <-delivered:
		case <-s.aborted:
		}
		m.mu.Lock()
	}
}

func (s *Stream) Write(p []byte) (n int, _ error) {
	for data := range slices.Chunk(p, maxData) {
		select {
		case <-s.aborted:
			return n, s.err
		default:
		}
		select {
		case <-s.aborted:
			return n, s.err
		case err := <-s.send(data):
			if err != nil {
				return n, fmt.Errorf("side channel: %w", err)
			}
		}
		n += len(data)
	}
	return n, nil
}

// send writes a frame from a goroutine, since a plain Writer cannot be interrupted.
func (s *Stream) send(data []byte) <-chan error {
	frame := wire.AppendFrame(nil, wire.Message{}.Text(s.name), data)
	result := make(chan error, 1)
	go func() {
		s.mux.writing.Lock()
		defer s.mux.writing.Unlock()
		_, err := s.mux.rw.Write(frame)
		result <- err
	}()
	return result
}

// Abort fails this end's reads and writes at once, without telling the peer.
// The first cause stands. The other streams go on.
func (s *Stream) Abort(cause error) {
	s.mux.mu.Lock()
	defer s.mux.mu.Unlock()
	if s.err == nil {
		s.err = cause
		close(s.aborted)
		s.mux.unread -= s.inbox.Len()
		s.inbox = bytes.Buffer{}
	}
}

// Close is Abort that also gives the peer io.EOF, after what was written.
func (s *Stream) Close() error {
	s.Abort(io.ErrClosedPipe)
	s.send(nil) // if that fails, so do the peer's reads
	return nil
}
