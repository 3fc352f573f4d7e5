package rendezvous

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// maxCheckIns bounds the check-ins in progress. Ranks past it try again.
const maxCheckIns = 512

// root is rank 0's record of who has checked in.
type root struct {
	m        *meeting
	salt     []byte
	checkIns chan struct{}
	changed  chan struct{}

	mu       sync.Mutex
	ranks    []registration
	present  int            // confirmed entries
	failure  *failure       // the first
	told     map[string]int // by nonce, the ranks that were refused, or are in a failure's table
	expected int            // the largest world size that any rank gave
	outcome  *notice
	hintText string // may explain why ranks are missing
	jobID    string // the first that any rank gave
	suspect  *suspect
	dialled  map[[2]int]string // why one rank cannot reach another; empty if it can
}

type registration struct {
	mesh.Peer
	nonce     string
	confirmed bool // the rank has the job's key

	dialBack func() string // set if its poll is late; waits for tryRank
}

func (s *registration) claimedBy(h *hello) *failure {
	return failuref("duplicate rank number: two processes claim to be rank %d, one on %s and one on %s; "+
		"give each process its own RANK, and each job its own MASTER_PORT or WEFT_JOB_ID", h.rank, s.Host, h.Host)
}

func newRoot(m *meeting) *root {
	r := &root{
		m:        m,
		salt:     []byte(rand.Text()),
		checkIns: make(chan struct{}, maxCheckIns),
		changed:  make(chan struct{}, 1),
		ranks:    make([]registration, m.cfg.Size),
		present:  1,
		failure:  m.hello.conflict(&m.hello),
		told:     map[string]int{},
		dialled:  map[[2]int]string{},
		jobID:    m.cfg.JobID,
		expected: m.cfg.Size,
	}
	r.ranks[0] = registration{Peer: m.hello.Peer, nonce: m.hello.nonce, confirmed: true}
	return r
}

func (r *root) signal() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *root) hint(text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hintText = text
}

// serve takes check-ins until stop closes the listeners.
func (r *root) serve(ctx context.Context, listeners []net.Listener, t ticket) (stop func()) {
	serving, cancel := context.WithCancel(context.WithoutCancel(ctx))
	cfg := t.server(r.m.cfg, func(conn net.Conn) { r.admit(serving, conn) })
	cfg.Dropped = func(from net.Addr, cause error) { r.dropped(t, from, cause) }
	cfg.Exhausted = func(cause error) { r.fail(&failure{host: r.m.cfg.Host, text: mesh.ExplainLimit(cause).Error()}) }
	cfg.NoTLSKeys = []secure.Key{t.key(r.m.cfg.Token), t.key("")}
	cfg.RefuseNoTLS = func(conn net.Conn, proved secure.Key) {
		r.refuseEarlierRelease(serving, conn, proved == t.key(r.m.cfg.Token) || r.m.cfg.Store != nil)
	}
	stopAccept := secure.ServeAll(listeners, cfg)
	return func() {
		cancel()
		stopAccept()
	}
}

// fail ends start-up, unless it has ended.
func (r *root) fail(f *failure) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure == nil {
		r.failure = f
		r.signal()
	}
}

// admit takes one check-in.
func (r *root) admit(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	select {
	case r.checkIns <- struct{}{}:
		defer func() { <-r.checkIns }()
	default:
		return
	}
	h, err := readHello(ctx, conn)
	if err != nil || h.nonce == r.m.hello.nonce {
		return
	}
	if f := r.refuseAnotherJob(&h); f != nil {
		_ = reply(ctx, conn, welcome{failure: f})
		return
	}
	r.m.found.Store(true)
	here, there := mesh.AddrOf(conn.LocalAddr()).Addr(), mesh.AddrOf(conn.RemoteAddr()).Addr()
	w := r.welcome(&h, here.WithZone(""), there.WithZone(""))
	var f *failure
	if h.unreached != "" {
		f = r.dialBack(ctx, &h, w)
	} else {
		f = r.check(ctx, &h, there)
	}
	if f != nil {
		w = welcome{failure: f}
	}
	if reply(ctx, conn, w) != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case w.failure != nil:
		r.told[h.nonce] = h.rank
		r.signal()
	case !w.mustPoll:
		r.confirm(h.rank, h.nonce)
	default:
		time.AfterFunc(pollGrace, func() { r.dialIfLate(ctx, &h) })
	}
}

// readHello gives the whole check-in its deadline.
func readHello(ctx context.Context, conn net.Conn) (h hello, err error) {
	_ = conn.SetDeadline(time.Now().Add(mesh.RequestTimeout))
	err = secure.WithContext(ctx, conn, func() error {
		request, err := wire.ReadFrame(conn, maxHello)
		if err == nil {
			h, err = parseHello(request)
		}
		return err
	})
	return h, err
}

// reply returns once the rank has confirmed w.
func reply(ctx context.Context, conn net.Conn, w welcome) error {
	return secure.WithContext(ctx, conn, func() error {
		if err := wire.WriteFrame(conn, w.encode()); err != nil {
			return err
		}
		_, err := wire.ReadFrame(conn, 0)
		return err
	})
}

// check registers h, or fails start-up.
func (r *root) check(ctx context.Context, h *hello, from netip.Addr) *failure {
	f := h.conflict(&r.m.hello)
	if f == nil && !from.IsLoopback() && h.Host != r.m.cfg.Host && !slices.Contains(r.m.address.addrs, from) {
		f = onlyLoopback(h, &r.m.hello)
	}
	var held registration
	if f == nil {
		r.mu.Lock()
		held = r.ranks[h.rank]
		r.mu.Unlock()
	}
	if held.nonce != "" && held.nonce != h.nonce && (h.rank == 0 || r.m.stillThere(ctx, held.Addrs, h)) {
		f = held.claimedBy(h)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.expected = max(r.expected, h.size)
	if r.suspect != nil && r.suspect.from == from {
		r.suspect = nil
	}
	if f == nil && r.ranks[h.rank].nonce != held.nonce && r.ranks[h.rank].nonce != h.nonce {
		f = r.ranks[h.rank].claimedBy(h)
	}
	if r.failure == nil && f != nil {
		r.failure = f
		r.signal()
	}
	if r.failure == nil && r.ranks[h.rank].nonce != h.nonce {
		if r.ranks[h.rank].confirmed {
			r.present--
		}
		r.ranks[h.rank] = registration{Peer: h.Peer, nonce: h.nonce}
	}
	return r.failure
}

// onlyLoopback refuses a rank, on one of two hosts, that the other cannot reach.
func onlyLoopback(ranks ...*hello) *failure {
	for _, h := range ranks {
		if len(h.Addrs) > 0 && h.Addrs[0].Addr().IsLoopback() {
			return &failure{rank: h.rank, host: h.Host,
				text: "it uses only the loopback interface, which other hosts cannot reach; check WEFT_SOCKET_IFNAME"}
		}
	}
	return nil
}

// stillThere tells a rank number given twice from a rank that was restarted.
func (m *meeting) stillThere(ctx context.Context, held []netip.AddrPort, h *hello) bool {
	if slices.Equal(held, h.Addrs) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	_, err := m.Node.Call(ctx, h.rank, held, wire.Message{}.Int(askAlive))
	return err == nil
}

func (r *root) confirm(rank int, nonce string) {
	if s := &r.ranks[rank]; s.nonce == nonce && !s.confirmed {
		s.confirmed = true
		r.present++
		r.signal()
	}
}

// status answers a poll.
func (r *root) status(rank int, nonce string) notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.confirm(rank, nonce)
	switch {
	case r.failure != nil:
		r.told[nonce] = rank
		return notice{failure: r.failure}
	case r.outcome != nil:
		return notice{tableBytes: r.outcome.tableBytes}
	}
	return notice{missing: r.missing(r.hintText)}
}

func (r *root) missing(hint string) string {
	var absent []int
	unconnected := ""
	for rank, s := range r.ranks {
		switch {
		case s.confirmed:
		case s.dialBack == nil:
			absent = append(absent, rank)
		case unconnected == "":
			unconnected = fmt.Sprintf("rank %d on %s, which has checked in but not connected (it tried %s, and rank 0 tried %s; %s)",
				rank, s.Host, listAddrs(r.ranks[0].Addrs), listAddrs(s.Addrs), mesh.RouteRemedy)
		}
	}
	if len(absent) == 0 {
		return cmp.Or(unconnected, "the table of ranks")
	}
	text := fmt.Sprintf("missing %s (%d of %d arrived", human.Ranks(absent), r.present, len(r.ranks))
	if hint != "" {
		text += "; " + hint
	} else if t := r.m.sought.Load(); t != nil {
		text += "; one that has started may be unable to reach " + listAddrs(t.addrs)
	}
	return text + ")"
}

// wait returns true once every rank is present, or false once start-up has failed.
func (r *root) wait(ctx context.Context) bool {
	for {
		r.mu.Lock()
		if r.failure == nil && r.present < len(r.ranks) && ctx.Err() != nil {
			r.failure = failuref("rank 0 stopped waiting for %s: %v", r.missing(r.hintText), context.Cause(ctx))
			r.failure.timedOut = errors.Is(ctx.Err(), context.DeadlineExceeded)
		}
		var overdue <-chan time.Time
		if s := r.suspect; s != nil && r.failure == nil && r.present < len(r.ranks) {
			overdue = time.After(time.Until(s.deadline))
			if time.Until(s.deadline) <= 0 {
				r.failure = failuref("rank 0 stopped waiting for %s", r.missing(s.why))
			}
		}
		failed := r.failure != nil
		complete := r.present == len(r.ranks)
		r.mu.Unlock()
		if failed || complete {
			return !failed
		}
		select {
		case <-r.changed:
		case <-overdue:
		case <-ctx.Done():
		}
	}
}

// conclude returns the notice for all that have checked in.
func (r *root) conclude() notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	peers := make([]mesh.Peer, len(r.ranks))
	for rank, s := range r.ranks {
		peers[rank] = s.Peer
		if r.failure != nil && s.confirmed {
			r.told[s.nonce] = rank
		}
	}
	n := notice{failure: r.failure, tableBytes: mesh.EncodeTable(peers), first: 1, end: len(peers)}
	var err error
	n.table, err = mesh.ParseTable(n.tableBytes)
	if err != nil || len(n.tableBytes) > mesh.MaxMessage-maxHello {
		r.failure = failuref("the table of ranks takes %d bytes, over the limit of %d", len(n.tableBytes), mesh.MaxMessage)
		return notice{failure: r.failure}
	}
	r.outcome = &n
	return n
}

// linger goes on refusing ranks, until all have heard or none has come for a while.
func (r *root) linger(ctx context.Context) {
	for {
		r.mu.Lock()
		all := len(r.told) >= r.expected
		patience := failureLinger
		if slices.ContainsFunc(r.ranks, func(s registration) bool { return s.nonce != "" && !s.confirmed }) {
			patience += reachTimeout // it may be trying to poll, and will check in again
		}
		r.mu.Unlock()
		if all {
			return
		}
		select {
		case <-r.changed:
		case <-time.After(patience):
			return
		case <-ctx.Done():
			return
		}
	}
}
