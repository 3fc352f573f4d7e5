// Package rendezvous brings the ranks of a job together.
//
// Every rank checks in with rank 0 over one short connection, and gets back the
// salt that the job's key is made from. Once all are in, the table of ranks
// spreads along a tree; so does a failure. Rank 0 therefore moves a fixed
// number of bytes for each rank, and keeps no connection to any.
//
// A process can also be let into a job that has started; see admission.go.
package rendezvous

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/overlay"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// failureLinger is how long a rank that knows start-up has failed stays to
	// tell the ranks that it has not heard from.
	failureLinger = 2 * time.Second

	// fanOut is how many copies of the table a rank sends.
	fanOut = 4
)

// Job is what a rendezvous gives each rank.
type Job struct {
	Node *mesh.Node // not yet started; nil in a job that is Alone
	Key  secure.Key

	// The rank's first group: its members, this one's place among them, and its id.
	mesh.Roster
	Rank  int
	Group uint64

	// Unreachable ends, with that as its cause, if two ranks turn out to have no
	// way to each other. It is nil in a job that is Alone.
	Unreachable context.Context

	meeting *meeting
}

// meeting is one rank's rendezvous in progress.
type meeting struct {
	Job
	cfg       Config
	address   *address
	listeners []net.Listener // for the node
	hello     hello
	root      *root // on rank 0
	number    int   // in the mesh

	// What a member needs to take newcomers.
	salt, secret []byte
	port         uint16 // at which members answer by UDP; 0 for none

	awaited atomic.Value           // a func() string that says what start-up waits for
	sought  atomic.Pointer[ticket] // where this rank looks for the rendezvous
	found   atomic.Bool            // it has met another rank there

	outcome  atomic.Pointer[notice] // the first final notice to arrive
	decided  context.Context        // ends once outcome is set
	announce context.CancelFunc

	noteUnreachable context.CancelCauseFunc
}

// Meet returns once this rank has the table. cfg is complete.
func Meet(ctx context.Context, cfg Config) (Job, error) {
	if cfg.Alone() {
		table, err := mesh.ParseTable(mesh.EncodeTable([]mesh.Peer{{Host: cfg.Host, Info: cfg.Info}}))
		return Job{Roster: mesh.Roster{Table: table}, Key: secure.NewKey()}, cmp.Or(cfg.LocalErr, err)
	}
	ctx, refuse := context.WithCancelCause(ctx)
	defer refuse(nil)
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.Timeout,
		fmt.Errorf("%w after %v (WEFT_TIMEOUT)", context.DeadlineExceeded, cfg.Timeout))
	defer cancel()
	defer cfg.ReservePort()()
	m := &meeting{cfg: cfg, address: parseAddress(cfg.Addr), number: cfg.Rank}
	m.Rank = cfg.Rank
	if cfg.Store == nil {
		m.port = m.address.port
	}
	m.decided, m.announce = context.WithCancel(context.Background())
	m.Unreachable, m.noteUnreachable = context.WithCancelCause(context.Background())
	if cfg.Size == 1 {
		return m.startWithOne(ctx)
	}
	go m.remind(ctx)
	_ = m.address.resolve(ctx) // a name may appear only once rank 0's host is up

	// A rank that cannot take part still checks in, so that the others stop too.
	localErr := m.prepare(ctx)
	if localErr != nil {
		m.hello.localErr = localErr.Error()
		ctx, cancel = context.WithTimeout(ctx, failureLinger)
		defer cancel()
	}
	meet := m.follow
	if cfg.Rank == 0 {
		meet = m.lead
	}
	stopAsking := m.askIfLate(ctx, refuse)
	err := meet(ctx)
	stopAsking()
	if refusal, ok := context.Cause(ctx).(*failure); ok && err != nil { //nolint:errorlint // only askIfLate gives one
		err = refusal
	}
	err = cmp.Or(localErr, err)
	if err == nil {
		t := m.sought.Load()
		if cfg.Token == "" {
			m.secret = t.secret
		}
		m.answerQuestions(t)
		if cfg.Rank == 0 {
			m.publishOrWarn(ctx)
		}
		m.checkNeighbours(ctx)
		return m.Job, nil
	}
	if m.Node != nil {
		m.Node.Close(time.Second) // it may still be passing the failure on
	} else {
		mesh.CloseAll(m.listeners)
	}
	if f, ok := err.(*failure); ok && f.rank >= 0 { //nolint:errorlint // a wrapped one keeps its wrapper
		err = &errs.RankError{Rank: f.rank, ID: f.rank, Host: f.host, Cause: errors.New(f.text)}
	}
	return Job{}, err
}

// startWithOne has nobody to meet, so it leaves the rendezvous port alone and listens
// only for newcomers.
func (m *meeting) startWithOne(ctx context.Context) (Job, error) {
	resolving, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = m.address.resolve(resolving) // it only shows which network to use
	err := m.prepare(ctx)
	if err == nil {
		m.Table, err = mesh.ParseTable(mesh.EncodeTable([]mesh.Peer{m.hello.Peer}))
	}
	if err != nil {
		mesh.CloseAll(m.listeners)
		return Job{}, err
	}
	if m.cfg.Token == "" {
		m.secret = []byte(rand.Text())
	}
	m.serve([]byte(rand.Text()))
	m.answerQuestions(nil)
	if err := m.publish(ctx); err != nil {
		m.cfg.Log.Info(notListed, "err", err) // few such jobs mean to grow
	}
	return m.Job, nil
}

// prepare opens the node's listeners. It leaves a hello to send, even if it fails.
func (m *meeting) prepare(ctx context.Context) error {
	cfg := m.cfg
	m.hello = hello{version: version, size: cfg.Size, rank: cfg.Rank, Peer: mesh.Peer{Host: cfg.Host}, nonce: rand.Text(), jobID: cfg.JobID}

	// Two for each neighbour and one more while both ends dial, and some to work with.
	need := uint64(24 + 3*len(overlay.Neighbours(cfg.Rank, cfg.Size)))
	if limit := mesh.DescriptorLimit(); limit < need {
		return fmt.Errorf("the limit on open files is %d, and %d ranks need at least %d each; %s", limit, cfg.Size, need, mesh.LimitRemedy)
	}
	addrs, err := cfg.Network.Addrs(cfg.OnLoopback(), m.address.toward())
	if err != nil {
		return err
	}
	m.listeners, err = mesh.ListenAll(ctx, cfg.Network, addrs, 0)
	if err != nil {
		return err
	}
	m.hello.Addrs = mesh.AddrsOf(m.listeners)
	m.hello.Process = mesh.ThisProcess()
	m.hello.Info, m.hello.settings = cfg.Info, cfg.Settings
	if size := len(m.hello.encode()); size > maxHello/2 {
		m.hello.Info, m.hello.settings = nil, nil
		return fmt.Errorf("this rank's settings and description take %d bytes, over the limit of %d", size, maxHello/2)
	}
	return mesh.ExplainLimit(cfg.LocalErr)
}

func (m *meeting) ownAddrs() (addrs []netip.Addr) {
	for _, a := range m.hello.Addrs {
		addrs = append(addrs, a.Addr())
	}
	return addrs
}

// serve makes the job's key, and the node.
func (m *meeting) serve(salt []byte) {
	m.salt, m.meeting = salt, m
	m.Key = secure.Derive(secure.FromToken(m.cfg.Token), "job "+string(salt))
	m.Node = mesh.Serve(mesh.Config{
		Rank: m.number, Key: m.Key, Network: m.cfg.Network, Listeners: m.listeners,
		PeerTimeout: m.cfg.PeerTimeout, Log: m.cfg.Log, Answer: m.answer,
	})
}

// answer serves the calls of other nodes.
func (m *meeting) answer(node *mesh.Node, request []byte) []byte {
	r := wire.Read(request)
	switch r.Uint() {
	case askStatus:
		if rank, nonce := r.Below(m.cfg.Size), r.Text(); r.Err() == nil && m.root != nil {
			return m.root.status(rank, nonce).appendTo(nil)
		}
	case askPair:
		pair := [2]int{r.Below(m.cfg.Size), r.Below(m.cfg.Size)}
		if nat, tried := r.Bool(), r.Text(); r.Err() == nil && m.root != nil {
			return m.root.comparePair(node, pair, nat, tried)
		}
	case askSpread:
		if n, err := parseNotice(r.Rest(), m.cfg.Size); err == nil && n.table != nil && !m.cfg.Newcomer {
			m.spread(node, n)
			m.decide(n)
		}
	}
	return nil
}

// call gives a rank the peer timeout to answer.
func (m *meeting) call(ctx context.Context, node *mesh.Node, rank int, addrs []netip.AddrPort, request []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, max(m.cfg.PeerTimeout, mesh.RequestTimeout))
	defer cancel()
	return node.Call(ctx, rank, addrs, request)
}

// spread splits the notice's range of ranks, and hands each part to its first
// member that answers.
func (m *meeting) spread(node *mesh.Node, n notice) {
	size := (n.end - n.first + fanOut - 1) / fanOut
	for first := n.first; first < n.end; first += size {
		part := n
		part.end = min(first+size, n.end)
		node.Go(func(ctx context.Context) {
			for rank := first; rank < part.end && ctx.Err() == nil; rank++ {
				addrs := n.table.Addrs(rank)
				if len(addrs) == 0 {
					continue
				}
				part.first = rank + 1
				_, err := m.call(ctx, node, rank, addrs, part.appendTo(wire.Message{}.Int(askSpread)))
				if err == nil {
					return
				}
				m.cfg.Log.Debug("could not pass start-up's outcome on", "peer", rank, "err", err)
			}
		})
	}
}

func (m *meeting) decide(n notice) {
	m.outcome.CompareAndSwap(nil, &n)
	m.announce()
}

// conclude ends the wait with what rank 0 decided.
func (m *meeting) conclude(ctx context.Context, n notice) error {
	switch {
	case n.failure != nil && ctx.Err() != nil && !errors.Is(n.failure, ctx.Err()):
		return fmt.Errorf("%w: %w", context.Cause(ctx), n.failure)
	case n.failure != nil:
		return n.failure
	}
	m.Table = n.table
	return nil
}
