package secure

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/forkfd"
)

const (
	// maxPending bounds the descriptors and memory that strangers can hold.
	maxPending = 256

	// grace is how long a connection is safe from being pushed out by newer
	// ones. A member that is pushed out sees a closed connection and dials again.
	grace = 100 * time.Millisecond

	// handshakeTimeout is how long a handshake may take when there is room.
	handshakeTimeout = 10 * time.Second
)

// ServerConfig says whom a [Server] admits.
type ServerConfig struct {
	Lookup Lookup

	// Admit takes over a proved connection, which has no deadline set. It runs
	// on that connection's own goroutine, and Close waits for it.
	Admit func(conn net.Conn, claim []byte)

	// Dropped, if set, hears of each connection turned away and, with a nil
	// address, of each failure to accept.
	Dropped func(from net.Addr, cause error)
}

// Server accepts connections and passes on those that prove their claim. Each
// handshake runs by itself, so a slow one delays no other.
type Server struct {
	listener net.Listener
	cfg      ServerConfig
	closed   chan struct{}
	room     chan struct{} // signalled when a handshake ends
	once     sync.Once
	wg       sync.WaitGroup

	mu      sync.Mutex
	pending list.List // of pendingConn, oldest first
}

type pendingConn struct {
	conn  net.Conn
	since time.Time
}

// Serve accepts connections on l until Close.
func Serve(l net.Listener, cfg ServerConfig) *Server {
	if cfg.Dropped == nil {
		cfg.Dropped = func(net.Addr, error) {}
	}
	s := &Server{listener: l, cfg: cfg, closed: make(chan struct{}), room: make(chan struct{}, 1)}
	forkfd.Mark(l)
	s.wg.Go(s.accept)
	return s
}

// Close closes the listener and every connection not yet admitted.
func (s *Server) Close() (err error) {
	s.once.Do(func() {
		close(s.closed)
		err = s.listener.Close()
	})
	s.wg.Wait()
	return err
}

func (s *Server) accept() {
	defer func() {
		for s.evict(0, 0) {
		}
	}()
	for s.makeRoom() {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			// Most likely descriptors have run out, and a stranger may hold one.
			s.cfg.Dropped(nil, err)
			if !s.evict(0, grace) && !s.pause() {
				return
			}
			continue
		}
		forkfd.Mark(conn)
		s.mu.Lock()
		element := s.pending.PushBack(pendingConn{conn, time.Now()})
		s.mu.Unlock()
		s.wg.Go(func() { s.check(conn, element) })
	}
}

// makeRoom waits until another handshake may start, or the server is closed.
func (s *Server) makeRoom() bool {
	for {
		s.mu.Lock()
		full := s.pending.Len() >= maxPending
		s.mu.Unlock()
		if !full || s.evict(maxPending-1, grace) {
			return true
		}
		if !s.pause() {
			return false
		}
	}
}

func (s *Server) pause() bool {
	select {
	case <-s.closed:
		return false
	case <-s.room:
	case <-time.After(grace / 4):
	}
	return true
}

// evict closes the oldest pending connection, if there are more than keep and
// it has reached the given age.
func (s *Server) evict(keep int, age time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	oldest := s.pending.Front()
	if s.pending.Len() <= keep || time.Since(oldest.Value.(pendingConn).since) < age {
		return false
	}
	_ = s.pending.Remove(oldest).(pendingConn).conn.Close()
	return true
}

func (s *Server) check(conn net.Conn, element *list.Element) {
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	claim, err := verify(conn, s.cfg.Lookup)

	s.mu.Lock()
	s.pending.Remove(element)
	s.mu.Unlock()
	select {
	case s.room <- struct{}{}:
	default:
	}

	if err == nil {
		err = conn.SetDeadline(time.Time{}) // fails if it was evicted meanwhile
	}
	if err != nil {
		s.cfg.Dropped(conn.RemoteAddr(), err)
		_ = conn.Close()
		return
	}
	s.cfg.Admit(conn, claim)
}

// Guard is the old name of Server.
type Guard = Server

// Gate is the old name of ServerConfig.
type Gate = ServerConfig
