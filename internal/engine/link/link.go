// Package link holds a communicator's connections, each made on first use.
package link

import (
	"context"
	"io"
	"sync"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// Kind says what a connection carries. A pair of ranks has one of each at most,
// so that every connection has one driver.
type Kind int

// The kinds of connection.
const (
	Collectives Kind = iota
	Upward           // sends from the lower rank to the higher
	Downward
	firstChannel // and the others after it, for channels that have ports of their own
)

// Between returns the kind that carries a rank's sends to peer, or its receives from it.
func Between(rank, peer int, inbound bool) Kind {
	if inbound != (rank < peer) {
		return Upward
	}
	return Downward
}

// OnChannel returns the kind for a channel's messages, or Collectives for a negative one.
func OnChannel(channel int) Kind {
	if channel < 0 {
		return Collectives
	}
	return firstChannel + Kind(channel)
}

// Channel undoes OnChannel. It gives -1 for the kinds that belong to no channel.
func (k Kind) Channel() int { return max(-1, int(k-firstChannel)) }

// Link is a connection that is made in the background.
type Link struct {
	Peer  int
	Ready chan struct{} // closed once the next fields are set

	Conn      transport.Conn
	Transport string
	Err       error

	// For the goroutine that drives it.
	Pass uint64 // the last pass that polled or armed it
	Lost error  // from Poll

	side io.Closer
	once sync.Once
}

// IsReady reports whether Ready is closed.
func (l *Link) IsReady() bool {
	select {
	case <-l.Ready:
		return true
	default:
		return false
	}
}

// close ends a ready link. Sends that are done get until ctx ends to arrive.
func (l *Link) close(ctx context.Context) (err error) {
	l.once.Do(func() {
		if l.Conn != nil {
			err = l.Conn.Close(ctx)
		}
		if l.side != nil {
			_ = l.side.Close() // only unblocks its readers
		}
	})
	return err
}

// Abort ends a ready link at once, so that it touches no buffer again.
func (l *Link) Abort() {
	_ = l.close(wait.Ended) // the call is failing already, with a better error
}

// Dialer makes connections. Both ends call it for the same link.
type Dialer interface {
	// Side opens the stream over which the two ends set the connection up.
	Side(peer int, kind Kind) io.ReadWriteCloser
	Connect(ctx context.Context, peer int, kind Kind, side io.ReadWriter) (transport.Conn, transport.Choice, error)
}

type key struct {
	peer int
	kind Kind
}

// Table is one rank's links. Its methods are safe for concurrent use.
type Table struct {
	rank   int
	dialer Dialer
	ctx    context.Context // ends the connection attempts
	cancel context.CancelFunc

	mu  sync.Mutex
	all map[key]*Link
}

// NewTable returns a table with no links.
func NewTable(rank int, dialer Dialer) *Table {
	t := &Table{rank: rank, dialer: dialer, all: map[key]*Link{}}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// Get returns a link, which may not be ready.
func (t *Table) Get(peer int, kind Kind) *Link {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.all[key{peer, kind}]; l != nil {
		return l
	}
	l := &Link{Peer: peer, Ready: make(chan struct{})}
	switch {
	case t.ctx.Err() != nil:
		l.Err = errs.ErrClosed
		close(l.Ready)
		return l
	case peer == t.rank:
		// What is sent on one kind is received on the other.
		own, other := newSelfPair()
		l.Conn, l.Transport = own, "self"
		close(l.Ready)
		t.all[key{peer, Upward + Downward - kind}] = &Link{Peer: peer, Ready: l.Ready, Conn: other, Transport: l.Transport}
	default:
		go t.connect(l, kind)
	}
	t.all[key{peer, kind}] = l
	return l
}

func (t *Table) connect(l *Link, kind Kind) {
	defer close(l.Ready)
	side := t.dialer.Side(l.Peer, kind)
	l.side = side
	stop := context.AfterFunc(t.ctx, func() { _ = side.Close() })
	defer stop()

	var choice transport.Choice
	l.Conn, choice, l.Err = t.dialer.Connect(t.ctx, l.Peer, kind, side)
	l.Transport = choice.Transport
}

// Connected lists the links that have a connection.
func (t *Table) Connected() []*Link {
	t.mu.Lock()
	defer t.mu.Unlock()
	var links []*Link
	for _, l := range t.all {
		if l.IsReady() && l.Err == nil {
			links = append(links, l)
		}
	}
	return links
}

// Close ends every link, all at once, since each may wait for its peer, for as long
// as that peer's context lasts. It returns the errors by peer.
func (t *Table) Close(contextFor func(peer int) (context.Context, context.CancelFunc)) map[int]error {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()

	failures := map[int]error{}
	var closing sync.WaitGroup
	for _, l := range t.all {
		closing.Go(func() {
			<-l.Ready
			ctx, cancel := contextFor(l.Peer)
			defer cancel()
			if err := l.close(ctx); err != nil {
				t.mu.Lock()
				defer t.mu.Unlock()
				failures[l.Peer] = err
			}
		})
	}
	closing.Wait()
	return failures
}
