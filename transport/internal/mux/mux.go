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
	changed *sync.Cond
	streams map[string]*Stream
	opened  int // streams; the others have only been written to by the peer
	unread  int // bytes, in all streams
	reading bool
	err     error
}

// Stream is one end of a named stream. Its methods are safe for concurrent use.
type Stream struct {
	mux   *Mux
	name  string
	inbox bytes.Buffer
	eof   bool
	err   error
}

// New takes over the bytes of rw.
func New(rw io.ReadWriter) *Mux {
	m := &Mux{rw: rw, streams: map[string]*Stream{}}
	m.changed = sync.NewCond(&m.mu)
	return m
}

// Open returns the stream that both ends know by name. Each end opens it once.
func (m *Mux) Open(name string) *Stream {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.opened++
	return m.stream(name)
}

func (m *Mux) stream(name string) *Stream {
	if m.streams[name] == nil {
		m.streams[name] = &Stream{mux: m, name: name}
	}
	return m.streams[name]
}

// update makes a change under the lock, and wakes those who may wait for it.
func (m *Mux) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	m.changed.Broadcast()
}

func (m *Mux) readFrame() {
	frame, err := wire.ReadFrame(m.rw, maxFrame)
	m.update(func() {
		if err == nil {
			err = m.deliver(wire.Read(frame))
		}
		if err != nil {
			m.err = fmt.Errorf("side channel: %w", err)
		}
		m.reading = false
	})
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
		case !m.reading:
			m.reading = true
			go m.readFrame() // not on this goroutine, which Abort must be able to release
		}
		m.changed.Wait()
	}
}

func (s *Stream) Write(p []byte) (n int, err error) {
	for data := range slices.Chunk(p, maxData) {
		if err := s.writeFrame(s.frame(data)); err != nil {
			return n, err
		}
		n += len(data)
	}
	return n, nil
}

func (s *Stream) frame(data []byte) []byte {
	return wire.AppendFrame(nil, wire.Message{}.Text(s.name), data)
}

func (s *Stream) writeFrame(frame []byte) error {
	m := s.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.err != nil {
		return s.err
	}
	var written bool
	var result error
	go func() { // not on this goroutine, which Abort must be able to release
		err := m.write(frame)
		m.update(func() { written, result = true, err })
	}()
	for !written {
		if s.err != nil {
			return s.err
		}
		m.changed.Wait()
	}
	return result
}

func (m *Mux) write(frame []byte) error {
	m.writing.Lock()
	defer m.writing.Unlock()
	if _, err := m.rw.Write(frame); err != nil {
		return fmt.Errorf("side channel: %w", err)
	}
	return nil
}

// Abort fails this end's reads and writes at once, without telling the peer.
// The first cause stands. The other streams go on.
func (s *Stream) Abort(cause error) {
	s.mux.update(func() {
		if s.err == nil {
			s.err = cause
			s.mux.unread -= s.inbox.Len()
			s.inbox = bytes.Buffer{}
		}
	})
}

// Close is Abort that also gives the peer io.EOF, after what was written.
func (s *Stream) Close() error {
	s.Abort(io.ErrClosedPipe)
	go func() { _ = s.mux.write(s.frame(nil)) }() // if the link is broken, the peer's reads fail anyway
	return nil
}
