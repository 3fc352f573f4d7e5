package secure

import (
	"context"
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
	cfg   ServerConfig
	close func() error
	wg    sync.WaitGroup

	slots chan struct{} // one for each handshake under way
	stale chan net.Conn // handshakes past their grace wait to send here, oldest first
}

// Serve accepts connections on l until Close.
func Serve(l net.Listener, cfg ServerConfig) *Server {
	if cfg.Dropped == nil {
		cfg.Dropped = func(net.Addr, error) {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{cfg: cfg, slots: make(chan struct{}, maxPending), stale: make(chan net.Conn)}
	s.close = sync.OnceValue(func() error {
		cancel()
		return l.Close()
	})
	forkfd.Mark(l)
	s.wg.Go(func() { s.accept(ctx, l) })
	return s
}

// Close closes the listener and every connection not yet admitted.
func (s *Server) Close() error {
	defer s.wg.Wait()
	return s.close()
}

func (s *Server) accept(ctx context.Context, l net.Listener) {
	for {
		s.takeSlot()
		conn, err := l.Accept()
		if err == nil {
			forkfd.Mark(conn)
			s.wg.Go(func() { s.check(ctx, conn) })
			continue
		}
		<-s.slots
		if errors.Is(err, net.ErrClosed) || ctx.Err() != nil {
			return
		}
		// Most likely descriptors have run out, and a stranger may hold one.
		s.cfg.Dropped(nil, err)
		select {
		case oldest := <-s.stale:
			_ = oldest.Close()
		case <-time.After(grace / 4):
		}
	}
}

// takeSlot waits until another handshake may start, and ends the oldest if it must.
func (s *Server) takeSlot() {
	var stale chan net.Conn
	if len(s.slots) == maxPending {
		stale = s.stale
	}
	select {
	case s.slots <- struct{}{}:
	case oldest := <-stale:
		_ = oldest.Close()
		s.slots <- struct{}{}
	}
}

func (s *Server) check(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	aging := time.AfterFunc(grace, func() {
		select {
		case s.stale <- conn:
		case <-ctx.Done():
		}
	})
	var claim []byte
	err := WithContext(ctx, conn, func() (err error) {
		claim, err = verify(conn, s.cfg.Lookup)
		return err
	})
	aging.Stop()
	cancel()
	<-s.slots
	if err != nil {
		s.cfg.Dropped(conn.RemoteAddr(), err)
		_ = conn.Close()
		return
	}
	s.cfg.Admit(conn, claim)
}
