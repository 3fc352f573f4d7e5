// Package mesh carries control messages between the ranks of a job.
//
// Each pair that has something to say gets a link: ordered, reliable, dialled
// on first use, and resumed over any address after a reset or a lost rail. The
// mesh also tells what became of a peer, and never confuses a peer that is
// known to be gone with one that is only out of reach.
package mesh

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
)

// MaxMessage is the longest message, in bytes.
const MaxMessage = 128 << 20

// maxFrame leaves room for a message's headers.
const maxFrame = MaxMessage + 64

// State is what is known of a peer.
type State int

// Only Up and Silent can change again.
const (
	Up     State = iota
	Silent       // it has not answered for the peer timeout: frozen or cut off
	Closed       // it said goodbye, or was gone before it was first needed
	Dead         // it vanished without a goodbye
)

// Handler hears from a node. Calls about one peer come one at a time and in
// order. They may use the node, but must not block or close it.
type Handler interface {
	Receive(from int, msg []byte)
	Changed(peer int, state State, cause error)

	// Starved says that this process is out of descriptors.
	Starved(cause error)
}

// Config describes a node.
type Config struct {
	Rank        int
	Network     Network
	Listeners   []net.Listener // the node owns them
	PeerTimeout time.Duration
	Log         *slog.Logger
}

// Node is one rank's end of the mesh. It can make and answer calls after Serve,
// and has links after Start.
type Node struct {
	cfg   Config
	addrs []netip.AddrPort
	pace  pace
	ctx   context.Context
	stop  context.CancelFunc

	key    secure.Key
	answer func(request []byte) []byte
	guards []*secure.Guard

	started chan struct{} // closed once table and handler are set
	table   *Table
	handler Handler

	settled, closing atomic.Bool
	drained          chan struct{} // signalled when a link may have nothing left to deliver
	limitWarning     sync.Once

	mu    sync.Mutex
	links map[int]*link

	spawning sync.RWMutex
	wg       sync.WaitGroup
}

// What a new connection is for.
const (
	openCall = iota
	openLink
)

// New returns a node. Connections queue on its listeners until Serve.
func New(cfg Config) *Node {
	n := &Node{
		cfg:     cfg,
		pace:    paceFor(cfg.PeerTimeout),
		started: make(chan struct{}),
		drained: make(chan struct{}, 1),
		links:   map[int]*link{},
	}
	n.ctx, n.stop = context.WithCancel(context.Background())
	for _, l := range cfg.Listeners {
		n.addrs = append(n.addrs, AddrOf(l.Addr()))
	}
	return n
}

// Addrs returns where the node listens.
func (n *Node) Addrs() []netip.AddrPort { return n.addrs }

// Serve admits holders of the job's key. Answer replies to each Call, which may
// arrive more than once.
func (n *Node) Serve(key secure.Key, answer func(request []byte) []byte) {
	n.key, n.answer = key, answer
	own := n.claim(n.cfg.Rank)
	for _, l := range n.cfg.Listeners {
		n.guards = append(n.guards, secure.Serve(l, secure.Gate{
			Lookup:  func(claim []byte) (secure.Key, bool) { return key, bytes.Equal(claim, own) },
			Admit:   func(conn net.Conn, _ []byte) { n.admit(conn) },
			Dropped: n.dropped,
		}))
	}
}

// claim names one rank of this job, so that whoever has its port next says no.
func (n *Node) claim(rank int) []byte {
	job := secure.Derive(n.key, "job name")
	return wire.Message(job[:8]).Int(rank)
}

func (n *Node) dropped(from net.Addr, cause error) {
	if errors.Is(cause, syscall.EMFILE) {
		n.limitWarning.Do(func() { n.cfg.Log.Warn("cannot accept control connections", "err", ExplainLimit(cause)) })
	}
	n.cfg.Log.Debug("dropped a connection", "remote", from, "err", cause)
}

func (n *Node) admit(conn net.Conn) {
	release := context.AfterFunc(n.ctx, func() { _ = conn.Close() })
	defer release()
	_ = conn.SetDeadline(time.Now().Add(max(n.cfg.PeerTimeout, handshakeTimeout)))
	opening, err := wire.ReadFrame(conn, maxFrame)
	r := wire.Read(opening)
	switch purpose := r.Uint(); {
	case err != nil || r.Err() != nil:
	case purpose == openCall:
		_ = wire.WriteFrame(conn, n.answer(r.Rest()))
	case purpose == openLink && n.admitLink(conn, r):
		return
	}
	_ = conn.Close()
}

func (n *Node) admitLink(conn net.Conn, r *wire.Reader) bool {
	select {
	case <-n.started:
	case <-n.ctx.Done():
		return false
	}
	from, epoch := r.Below(n.table.Len()), r.Uint()
	if r.Err() != nil || from == n.cfg.Rank || conn.SetDeadline(time.Time{}) != nil {
		return false
	}
	return n.link(from).adopt(conn, epoch)
}

func (n *Node) target(rank int, addrs []netip.AddrPort) Target {
	return Target{Addrs: Dialable(addrs, n.addrs), Key: n.key, Claim: n.claim(rank)}
}

// Call sends one request to a rank and returns its answer, over a connection
// that it does not keep. It tries until ctx ends or the rank is gone.
func (n *Node) Call(ctx context.Context, rank int, addrs []netip.AddrPort, request []byte) ([]byte, error) {
	request = append(wire.Message{}.Int(openCall), request...)
	for {
		conn, err := Reach(ctx, n.cfg.Network, n.target(rank, addrs))
		if err != nil {
			return nil, err
		}
		answer, err := RoundTrip(ctx, conn, request)
		_ = conn.Close()
		if err == nil || !Sleep(ctx, 10*time.Millisecond) {
			return answer, err
		}
	}
}

// RoundTrip sends one message and waits for one. It closes conn if ctx ends.
func RoundTrip(ctx context.Context, conn net.Conn, request []byte) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(3 * handshakeTimeout))
	if err := wire.WriteFrame(conn, request); err != nil {
		return nil, err
	}
	return wire.ReadFrame(conn, maxFrame)
}

// Start makes links possible. The handler may be called at once.
func (n *Node) Start(table *Table, handler Handler) {
	n.table, n.handler = table, handler
	close(n.started)
	n.spawn(n.keepTime)
}

// Settle says that every rank has started. Before that, silence is judged
// leniently, since a peer may still be waiting for the table.
func (n *Node) Settle() {
	for _, l := range n.allLinks() {
		l.mu.Lock()
		l.quiet = min(l.quiet, n.pace.ping-n.pace.tick)
		l.mu.Unlock()
	}
	n.settled.Store(true)
}

// Send queues msg, which must not change afterwards, and never blocks. It fails
// only if too much is waiting. A message to a rank that is gone is dropped.
func (n *Node) Send(to int, msg []byte) error { return n.link(to).send(msg) }

// Watch keeps a link to peer open and checks that it answers, until a matching
// Unwatch.
func (n *Node) Watch(peer int) { n.link(peer).watch(1) }

// Unwatch undoes one Watch.
func (n *Node) Unwatch(peer int) { n.link(peer).watch(-1) }

// Forget stops trying to reach a peer that another rank saw die.
func (n *Node) Forget(peer int) { n.link(peer).finish(Dead) }

// Linked reports whether this rank and peer have had to do with each other.
func (n *Node) Linked(peer int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.links[peer] != nil
}

func (n *Node) link(peer int) *link {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.links[peer]
	if l == nil {
		l = newLink(n, peer)
		n.links[peer] = l
	}
	return l
}

func (n *Node) allLinks() []*link {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Values(n.links))
}

// spawn runs f on a goroutine that Close waits for, unless it is too late.
func (n *Node) spawn(f func()) {
	n.spawning.RLock()
	defer n.spawning.RUnlock()
	if n.ctx.Err() == nil {
		n.wg.Go(f)
	}
}

// Close says goodbye on every link, waits up to linger for the peers to take
// what was sent, and releases everything.
func (n *Node) Close(linger time.Duration) {
	n.closing.Store(true)
	for _, l := range n.allLinks() {
		l.sayGoodbye()
	}
	n.drain(linger)

	n.spawning.Lock()
	n.stop()
	n.spawning.Unlock()
	for _, g := range n.guards {
		_ = g.Close()
	}
	for _, l := range n.cfg.Listeners {
		_ = l.Close()
	}
	for _, l := range n.allLinks() {
		l.finish(Dead)
	}
	n.wg.Wait()
}

func (n *Node) drain(linger time.Duration) {
	deadline := time.NewTimer(linger)
	defer deadline.Stop()
	for slices.ContainsFunc(n.allLinks(), (*link).owes) {
		select {
		case <-n.drained:
		case <-deadline.C:
			return
		}
	}
}

func (n *Node) signalDrained() {
	select {
	case n.drained <- struct{}{}:
	default:
	}
}
