package control

import (
	"bytes"
	"fmt"
	"io"
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
)

const (
	// maxUnread is how far a stream's writer may get ahead of its reader.
	maxUnread = 16 << 20

	maxChunk = 64 << 10
)

type streamKey struct{ peer, lane int }

type stream struct {
	group *Group
	streamKey
	ready sync.Cond // on job.mu

	unread            bytes.Buffer
	announced, closed bool
	ended             bool // the peer has closed its end
}

// Stream returns the one reliable byte stream between this rank and peer on a
// lane, which is not negative. Writes never block. Reads fail once the group has
// failed, or either end has closed the stream or left the group.
func (g *Group) Stream(peer, lane int) io.ReadWriteCloser {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	s := g.stream(streamKey{peer, lane})
	s.announced = true
	return s
}

func (g *Group) stream(key streamKey) *stream {
	s := g.streams[key]
	if s == nil {
		s = &stream{group: g, streamKey: key, closed: key.peer == g.rank}
		s.ready.L = &g.job.mu
		if !g.closed {
			g.streams[key] = s
		}
	}
	return s
}

// receiveStream takes a chunk. An empty one ends the stream.
func (g *Group) receiveStream(peer int, r *wire.Reader) {
	lane := r.Below(1 << 62)
	if r.Err() != nil || g.Err() != nil {
		return
	}
	s, chunk := g.stream(streamKey{peer, lane}), r.Rest()
	switch {
	case s.closed:
	case len(chunk) == 0:
		s.ended = true
	case s.unread.Len()+len(chunk) > maxUnread:
		g.fail(g.rankError(peer, fmt.Errorf("it wrote over %d bytes that rank %d has not read", maxUnread, g.rank)), false)
	default:
		s.unread.Write(chunk)
		if !s.announced {
			s.announced = true
			g.tell(func(e Engine) { e.Incoming(peer, lane) })
		}
	}
	s.ready.Broadcast()
}

// broken returns why no more bytes will pass, if that is so.
func (s *stream) broken() error {
	if s.closed {
		return io.ErrClosedPipe
	}
	if err := s.group.Err(); err != nil {
		return err
	}
	if d, left := s.group.gone[s.peer]; left {
		return s.group.rankError(s.peer, d.cause)
	}
	return nil
}

func (s *stream) Read(p []byte) (int, error) {
	s.ready.L.Lock()
	defer s.ready.L.Unlock()
	for s.unread.Len() == 0 {
		if s.ended && !s.closed {
			return 0, io.EOF
		}
		if err := s.broken(); err != nil {
			return 0, err
		}
		s.ready.Wait()
	}
	return s.unread.Read(p)
}

// Write drops what a peer that has left would never read, as a socket does. The
// peer may have written all that this end needs before it went.
func (s *stream) Write(p []byte) (int, error) {
	s.ready.L.Lock()
	defer s.ready.L.Unlock()
	if s.closed || s.group.Err() != nil {
		return 0, s.broken()
	}
	for rest := p; len(rest) > 0; {
		n := min(len(rest), maxChunk)
		s.send(rest[:n])
		rest = rest[n:]
	}
	return len(p), nil
}

func (s *stream) send(chunk []byte) {
	s.group.send(s.peer, append(s.group.message(kindStream).Int(s.lane), chunk...))
}

func (s *stream) Close() error {
	s.ready.L.Lock()
	defer s.ready.L.Unlock()
	if !s.closed && s.group.Err() == nil {
		s.send(nil)
	}
	s.closed, s.unread = true, bytes.Buffer{}
	s.ready.Broadcast()
	return nil
}
