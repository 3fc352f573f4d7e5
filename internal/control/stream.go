package control

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
)

const (
	// maxUnread is how far a stream's writer may get ahead of its reader.
	maxUnread = 16 << 20

	maxChunk = 64 << 10
)

// streams carries byte streams between this rank and its peers.
type streams struct {
	*member
	byKey      map[streamKey]*stream
	incoming   func(peer, id int) // nil until there is an engine
	announcing sync.WaitGroup     // its calls
}

type streamKey struct{ peer, id int }

type stream struct {
	group *member
	streamKey
	ready *sync.Cond // its own, since a group may have a reader for every peer

	unread            bytes.Buffer
	announced, closed bool
	ended             bool // the peer has closed its end
}

func newStreams(m *member) *streams { return &streams{member: m, byKey: map[streamKey]*stream{}} }

// Stream returns the one reliable byte stream between this rank and peer with
// that id, which is not negative. Writes never block. Reads fail once the group
// has failed, or either end has closed the stream or left the group.
func (all *streams) Stream(peer, id int) io.ReadWriteCloser {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.stream(streamKey{peer, id})
	s.announced = true
	return s
}

func (all *streams) stream(key streamKey) *stream {
	if all.byKey[key] == nil {
		all.byKey[key] = &stream{group: all.member, streamKey: key, ready: sync.NewCond(all.mu), closed: key.peer == all.rank}
	}
	return all.byKey[key]
}

// receiveChunk takes a stream's next bytes. An empty chunk ends the stream.
func (all *streams) receiveChunk(peer int, r *wire.Reader) {
	id := r.Below(1 << 62)
	if r.Err() != nil || all.Err() != nil {
		return
	}
	s := all.stream(streamKey{peer, id})
	switch chunk := r.Rest(); {
	case s.closed:
	case len(chunk) == 0:
		s.ended = true
	case s.unread.Len()+len(chunk) > maxUnread:
		all.blame(peer, fmt.Errorf("it wrote over %d bytes that rank %d has not read", maxUnread, all.rank))
	default:
		s.unread.Write(chunk)
		all.announce(s)
	}
	s.ready.Broadcast()
}

func (all *streams) announceTo(incoming func(peer, id int)) {
	all.incoming = incoming
	for _, s := range all.byKey {
		all.announce(s)
	}
}

func (all *streams) announce(s *stream) {
	if incoming := all.incoming; incoming != nil && !all.closed && !s.announced && s.unread.Len() > 0 {
		s.announced = true
		all.announcing.Go(func() { incoming(s.peer, s.id) })
	}
}

func (all *streams) wakeReaders(from func(peer int) bool) {
	for key, s := range all.byKey {
		if from(key.peer) {
			s.ready.Broadcast()
		}
	}
}

// broken returns why no more bytes will pass, if that is so.
func (s *stream) broken() error {
	switch {
	case s.closed:
		return io.ErrClosedPipe
	case s.group.Err() == nil && s.group.left(s.peer):
		return s.group.rankError(s.peer, s.group.gone[s.peer].cause)
	}
	return s.group.Err()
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
	for chunk := range slices.Chunk(p, maxChunk) {
		s.send(chunk)
	}
	return len(p), nil
}

func (s *stream) send(chunk []byte) {
	s.group.send(s.peer, append(s.group.message(kindStream).Int(s.id), chunk...))
}

func (s *stream) Close() error {
	s.ready.L.Lock()
	defer s.ready.L.Unlock()
	if !s.closed && s.group.Err() == nil {
		s.send(nil)
	}
	s.closed = true
	s.unread = bytes.Buffer{}
	s.ready.Broadcast()
	return nil
}
