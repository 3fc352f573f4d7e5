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

	// patience is how long a handshake may take when there is room.
	patience = 10 * time.Second
)

// Gate says who may pass a [Guard].
type Gate struct {
	Lookup Lookup

	// Admit takes over a proved connection, which has no deadline set. It runs
	// on that connection's own goroutine, and Close waits for it.
	Admit func(conn net.Conn, claim []byte)

	// Dropped, if set, hears of each connection turned away and, with a nil
	// address, of each failure to accept.
	Dropped func(from net.Addr, cause error)
}

// Guard accepts connections and passes on those that prove their claim. Each
// handshake runs by itself, so a slow one delays no other.
type Guard struct {
	listener net.Listener
	gate     Gate
	closed   chan struct{}
	room     chan struct{} // signalled when a handshake ends
	once     sync.Once
	wg       sync.WaitGroup

	mu      sync.Mutex
	pending list.List // of visitor, oldest first
}

type visitor struct {
	conn  net.Conn
	since time.Time
}

// Serve guards l until Close.
func Serve(l net.Listener, gate Gate) *Guard {
	if gate.Dropped == nil {
		gate.Dropped = func(net.Addr, error) {}
	}
	g := &Guard{listener: l, gate: gate, closed: make(chan struct{}), room: make(chan struct{}, 1)}
	forkfd.Mark(l)
	g.wg.Go(g.accept)
	return g
}

// Close closes the listener and every connection not yet admitted.
func (g *Guard) Close() (err error) {
	g.once.Do(func() {
		close(g.closed)
		err = g.listener.Close()
	})
	g.wg.Wait()
	return err
}

func (g *Guard) accept() {
	defer func() {
		for g.evict(0, 0) {
		}
	}()
	for g.makeRoom() {
		conn, err := g.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			// Most likely descriptors have run out, and a stranger may hold one.
			g.gate.Dropped(nil, err)
			if !g.evict(0, grace) && !g.pause() {
				return
			}
			continue
		}
		forkfd.Mark(conn)
		g.mu.Lock()
		place := g.pending.PushBack(visitor{conn, time.Now()})
		g.mu.Unlock()
		g.wg.Go(func() { g.check(conn, place) })
	}
}

// makeRoom waits until another handshake may start, or the guard is closed.
func (g *Guard) makeRoom() bool {
	for {
		g.mu.Lock()
		full := g.pending.Len() >= maxPending
		g.mu.Unlock()
		if !full || g.evict(maxPending-1, grace) {
			return true
		}
		if !g.pause() {
			return false
		}
	}
}

func (g *Guard) pause() bool {
	select {
	case <-g.closed:
		return false
	case <-g.room:
	case <-time.After(grace / 4):
	}
	return true
}

// evict closes the oldest pending connection, if there are more than keep and
// it has reached the given age.
func (g *Guard) evict(keep int, age time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	oldest := g.pending.Front()
	if g.pending.Len() <= keep || time.Since(oldest.Value.(visitor).since) < age {
		return false
	}
	_ = g.pending.Remove(oldest).(visitor).conn.Close()
	return true
}

func (g *Guard) check(conn net.Conn, place *list.Element) {
	_ = conn.SetDeadline(time.Now().Add(patience))
	claim, err := verify(conn, g.gate.Lookup)

	g.mu.Lock()
	g.pending.Remove(place)
	g.mu.Unlock()
	select {
	case g.room <- struct{}{}:
	default:
	}

	if err == nil {
		err = conn.SetDeadline(time.Time{}) // fails if it was evicted meanwhile
	}
	if err != nil {
		g.gate.Dropped(conn.RemoteAddr(), err)
		_ = conn.Close()
		return
	}
	g.gate.Admit(conn, claim)
}
