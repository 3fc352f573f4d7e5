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
	"fmt"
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

// RequestTimeout is the least time that a peer gets for one request.
const RequestTimeout = 10 * time.Second

// State is what is known of a peer.
type State int

// Only Up and Silent can change again.
const (
	Up     State = iota
	Silent       // it has not answered for the peer timeout: frozen or cut off
	Parted       // it said goodbye after going on without some rank, and may go on in another job
	Closed       // it said goodbye, or its process ended before it was first needed
	Dead         // its process is known to have ended without a goodbye
)

// Handler hears from a node. Calls about one peer come one at a time and in
// order. They may use the node, but must not block or close it.
type Handler interface {
	Receive(from int, msg []byte)
	Changed(peer int, state State, cause error)

	// OutOfDescriptors says that this process is out of descriptors.
	OutOfDescriptors(cause error)
}

// Config describes a node.
type Config struct {
	Rank        int        // this process's number; see roster.go
	Key         secure.Key // the job's
	Network     Network
	Listeners   []net.Listener // the node owns them
	PeerTimeout time.Duration
	Log         *slog.Logger

	// Answer replies to each Call, which may arrive more than once.
	Answer func(n *Node, request []byte) []byte
}

// Node is one rank's end of the mesh. It makes and answers calls from the first,
// which is how the table arrives. Its links connect once Start has the table.
type Node struct {
	cfg        Config
	addrs      []netip.AddrPort
	pace       pace
	ctx        context.Context
	stop       context.CancelFunc
	stopAccept func()

	started   chan struct{} // closed once the next fields are set
	table     *Table
	handler   Handler
	processes map[int]process // of the ranks that this one can see

	closing atomic.Bool
	parted  atomic.Bool   // see LeaveOut
	tasks   atomic.Int32  // running from Go
	drained chan struct{} // signalled when there may be nothing left to deliver

	limitWarning, damageWarning sync.Once

	mu      sync.Mutex
	links   map[int]*link
	learned map[int]*contact
	others  []secure.ServerConfig // see Also
	wg      sync.WaitGroup
}

// What a new connection is for.
const (
	openCall = iota
	openLink
	openIdle
)

// Serve returns a node that admits holders of the job's key.
func Serve(cfg Config) *Node {
	n := &Node{
		cfg:     cfg,
		addrs:   AddrsOf(cfg.Listeners),
		pace:    paceFor(cfg.PeerTimeout),
		started: make(chan struct{}),
		drained: make(chan struct{}, 1),
		links:   map[int]*link{},
		learned: map[int]*contact{},
	}
	n.ctx, n.stop = context.WithCancel(context.Background())
	own := n.target(cfg.Rank, nil)
	n.stopAccept = secure.ServeAll(cfg.Listeners, secure.ServerConfig{
		Lookup: func(claim []byte) (secure.Key, bool) {
			if other := n.other(claim); other != nil {
				return other.Lookup(claim)
			}
			return own.Key, bytes.Equal(claim, own.Claim)
		},
		Admit:   n.admit,
		Dropped: n.dropped, Exhausted: n.exhausted,
	})
	return n
}

// Also has the node's listeners take the claims that cfg looks up, with cfg's keys.
// Such a connection is closed once Admit returns, or with the node.
func (n *Node) Also(cfg secure.ServerConfig) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.others = append(n.others, cfg)
}

func (n *Node) other(claim []byte) *secure.ServerConfig {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, cfg := range n.others {
		if _, ok := cfg.Lookup(claim); ok {
			return &cfg
		}
	}
	return nil
}

func (n *Node) dropped(from net.Addr, cause error) {
	if errors.Is(cause, syscall.EMFILE) {
		n.limitWarning.Do(func() { n.cfg.Log.Warn("cannot accept control connections", "err", ExplainLimit(cause)) })
	}
	n.cfg.Log.Debug("dropped a connection", "remote", from, "err", cause)
}

// exhausted speaks up before the peer that waits to be accepted takes this rank for frozen.
func (n *Node) exhausted(cause error) {
	select {
	case <-n.started:
		n.handler.OutOfDescriptors(fmt.Errorf("cannot accept a control connection: %w", ExplainLimit(cause)))
	default:
	}
}

func (n *Node) admit(conn net.Conn, claim []byte) {
	stop := context.AfterFunc(n.ctx, func() { _ = conn.Close() })
	defer stop()
	if other := n.other(claim); other != nil {
		other.Admit(conn, claim)
		_ = conn.Close()
		return
	}
	_ = conn.SetDeadline(time.Now().Add(max(n.cfg.PeerTimeout, RequestTimeout)))
	opening, err := wire.ReadFrame(conn, maxFrame)
	r := wire.Read(opening)
	switch purpose := r.Uint(); {
	case err != nil || r.Err() != nil:
	case purpose == openCall:
		_ = wire.WriteFrame(conn, n.cfg.Answer(n, r.Rest()))
	case purpose <= openIdle && n.awaitStart() && stop() && n.admitLink(conn, purpose == openIdle, r):
		return
	}
	_ = conn.Close()
}

func (n *Node) admitLink(conn net.Conn, idle bool, r *wire.Reader) bool {
	from, epoch := ReadNumber(r), r.Uint()
	if r.Err() != nil || from == n.cfg.Rank || !n.Knows(from) || conn.SetDeadline(time.Time{}) != nil {
		return false
	}
	if idle {
		return n.link(from).adoptIdle(conn, epoch, func() error { return wire.WriteFrame(conn, nil) })
	}
	return n.link(from).adopt(conn, epoch)
}

// Start lets links connect. The handler may be called at once. Peers that are
// watched already may still be waiting for the table, so until each is first heard
// it is given at least startupTimeout.
func (n *Node) Start(table *Table, handler Handler) {
	n.mu.Lock()
	n.table = table
	n.mu.Unlock()
	n.handler = handler
	n.processes = visibleProcesses(table)
	for _, l := range n.allLinks() {
		l.starting = true
	}
	close(n.started)
	n.spawn(n.tickLinks)
}

// awaitStart reports false if the node is closed first.
func (n *Node) awaitStart() bool {
	select {
	case <-n.started:
		return true
	case <-n.ctx.Done():
		return false
	}
}

// Send queues msg, which must not change afterwards, and never blocks. It fails
// only if too much is waiting. A message to a rank that is gone is dropped.
func (n *Node) Send(to int, msg []byte) error { return n.link(to).send(msg) }

// Watch keeps a link to peer open and checks that it answers, until a matching
// Unwatch.
func (n *Node) Watch(peer int) { n.link(peer).watch(1) }

// Unwatch undoes one Watch.
func (n *Node) Unwatch(peer int) { n.link(peer).watch(-1) }

// Withdraw stops trying to reach a peer that has never answered and is not watched,
// until there is more to send.
func (n *Node) Withdraw(peer int) {
	l := n.link(peer)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.met && l.watchers == 0 && l.idle == nil && l.state == Up {
		l.withdrawn = true
		l.quiet, l.unanswered = 0, 0
		l.cancelDial()
	}
}

// linkIfAny is link, but makes none.
func (n *Node) linkIfAny(peer int) *link {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.links[peer]
}

// Linked reports whether this rank and peer have had to do with each other.
func (n *Node) Linked(peer int) bool {
	l := n.linkIfAny(peer)
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.withdrawn
}

func (n *Node) link(peer int) *link {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.links[peer]
	if l == nil {
		l = &link{node: n, rank: peer, learned: n.learned[peer]}
		if l.learned == nil && peer >= firstNewcomer { // it is forgotten
			return &link{node: n, rank: peer, learned: new(contact), state: Dead}
		}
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
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() == nil {
		n.wg.Go(f)
	}
}

// Go runs f in the background. Close lingers for it, and then ends its context.
func (n *Node) Go(f func(context.Context)) {
	n.tasks.Add(1)
	n.spawn(func() {
		f(n.ctx)
		n.tasks.Add(-1)
		n.signalDrained()
	})
}

// OnClose has Close call f, and wait for it. The node must not be closed yet.
func (n *Node) OnClose(f func()) {
	n.spawn(func() {
		<-n.ctx.Done()
		f()
	})
}

// Close says goodbye on every link, waits up to linger for the peers to take
// what was sent, and releases everything.
func (n *Node) Close(linger time.Duration) {
	n.closing.Store(true)
	for _, l := range n.allLinks() {
		l.mu.Lock()
		l.advance()
		l.mu.Unlock()
	}
	n.drain(linger)

	n.mu.Lock()
	n.stop()
	n.mu.Unlock()
	n.stopAccept()
	for _, l := range n.allLinks() {
		l.finish(Dead)
	}
	n.wg.Wait()
}

func (n *Node) drain(linger time.Duration) {
	deadline := time.After(linger)
	for n.tasks.Load() > 0 || slices.ContainsFunc(n.allLinks(), (*link).undelivered) {
		select {
		case <-n.drained:
		case <-deadline:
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
