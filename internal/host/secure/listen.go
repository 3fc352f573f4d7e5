package secure

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/forkfd"
)

const (
	// maxPending bounds the descriptors and memory that strangers can hold.
	maxPending = 256

	// grace is how long a connection is safe from being pushed out by newer
	// ones. A member that is pushed out sees a closed connection and dials again.
	grace = 250 * time.Millisecond

	// handshakeTimeout is how long a handshake may take when there is room.
	handshakeTimeout = 10 * time.Second

	// acceptPause follows a failure to accept, and exhaustedAfter is how long a
	// connection may wait for a descriptor: other code may hold one only briefly.
	acceptPause    = 25 * time.Millisecond
	exhaustedAfter = 100 * time.Millisecond
)

// unproved counts the connections of all servers that may yet be strangers'.
var unproved atomic.Int32

// OutOfDescriptors reports whether err says that the process or the host has no
// descriptor left.
func OutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// ServerConfig says whom a [Server] admits.
type ServerConfig struct {
	Lookup Lookup

	// Admit takes over a proved connection, which has no deadline set, and is a
	// [*Conn] unless it is a Unix socket. It runs on that connection's own
	// goroutine, and Close waits for it.
	Admit func(conn net.Conn, claim []byte)

	// Dropped, if set, hears of each connection turned away and, with a nil
	// address, of each failure to accept.
	Dropped func(from net.Addr, cause error)

	// Exhausted, if set, hears that a connection waits and there is no descriptor
	// for it, though no stranger holds one. It is called again while that lasts,
	// and must not block or close the server.
	Exhausted func(cause error)

	// RefuseNoTLS, if set, takes over a TCP dialler of an earlier release that has
	// proved one of NoTLSKeys, to tell it why it cannot take part.
	RefuseNoTLS func(conn net.Conn, proved Key)
	NoTLSKeys   []Key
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

// ServeAll serves each listener, until stop closes them all.
func ServeAll(listeners []net.Listener, cfg ServerConfig) (stop func()) {
	var servers []*Server
	for _, l := range listeners {
		servers = append(servers, Serve(l, cfg))
	}
	return func() {
		for _, s := range servers {
			_ = s.Close()
		}
	}
}

// Close closes the listener and every connection not yet admitted.
func (s *Server) Close() error {
	defer s.wg.Wait()
	return s.close()
}

func (s *Server) accept(ctx context.Context, l net.Listener) {
	var failing time.Time // since when a connection has waited for a descriptor
	for {
		s.takeSlot()
		conn, err := l.Accept()
		if err == nil {
			forkfd.Mark(conn)
			unproved.Add(1)
			failing = time.Time{}
			s.wg.Go(func() { s.check(ctx, conn) })
			continue
		}
		<-s.slots
		if errors.Is(err, net.ErrClosed) || ctx.Err() != nil {
			return
		}
		// Most likely descriptors have run out, and a stranger may hold one.
		s.cfg.Dropped(nil, err)
		switch {
		case !OutOfDescriptors(err) || unproved.Load() > 0 || !hasBacklog(l):
			failing = time.Time{}
		case failing.IsZero():
			failing = time.Now()
		case time.Since(failing) >= exhaustedAfter && s.cfg.Exhausted != nil:
			s.cfg.Exhausted(err)
		}
		select {
		case oldest := <-s.stale:
			_ = oldest.Close()
		case <-time.After(acceptPause):
		}
	}
}

// hasBacklog reports whether a connection waits. Without a free descriptor, accept
// fails even if none does.
func hasBacklog(l net.Listener) bool {
	waits := true
	if conn, ok := l.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				waits = ready > 0
			})
		}
	}
	return waits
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
	var handOver func()
	err := WithContext(ctx, conn, func() (err error) {
		handOver, err = s.cfg.handshake(conn)
		return err
	})
	aging.Stop()
	cancel()
	<-s.slots
	unproved.Add(-1)
	if err != nil {
		s.cfg.Dropped(conn.RemoteAddr(), err)
		_ = conn.Close()
		return
	}
	handOver()
}

// handshake runs the listener's side. If it passes, handOver gives the connection
// to its new owner.
func (cfg ServerConfig) handshake(socket net.Conn) (handOver func(), _ error) {
	_, local := socket.(*net.UnixConn)
	ours := newGreeting(tlsMagic)
	if local {
		ours = newGreeting(magic)
	}
	if _, err := socket.Write(ours); err != nil {
		return nil, err
	}
	theirs := make([]byte, greetingSize)
	start := theirs[:len(magic)]
	if _, err := io.ReadFull(socket, start); err != nil {
		return nil, err
	}
	switch plain := string(start) == magic; {
	case !plain && local:
		return nil, ErrNotWeft
	case !plain:
		return cfg.verifyTLS(socket, start)
	case !local && cfg.RefuseNoTLS == nil:
		return nil, ErrNoTLS
	}
	if _, err := io.ReadFull(socket, theirs[len(magic):]); err != nil {
		return nil, err
	}
	challenge := slices.Concat(ours, theirs)
	if local {
		claim, _, err := verify(socket, challenge, cfg.keysOf)
		return func() { cfg.Admit(socket, claim) }, err
	}
	_, key, err := verify(socket, challenge, func(claim []byte) []Key {
		if _, known := cfg.Lookup(claim); !known {
			return nil
		}
		return cfg.NoTLSKeys
	})
	return func() { cfg.RefuseNoTLS(socket, key) }, err
}

func (cfg ServerConfig) verifyTLS(socket net.Conn, read []byte) (handOver func(), _ error) {
	conn, err := startTLS(socket, false, read)
	if err != nil {
		return nil, err
	}
	var claim []byte
	claim, conn.key, err = verify(conn, conn.challenge(), cfg.keysOf)
	if err == nil {
		err = conn.answerProbe()
	}
	return func() { cfg.Admit(conn, claim) }, err
}

func (cfg ServerConfig) keysOf(claim []byte) []Key {
	if key, ok := cfg.Lookup(claim); ok {
		return []Key{key}
	}
	return nil
}
