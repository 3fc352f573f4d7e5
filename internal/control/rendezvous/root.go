package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/human"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// maxVisitors bounds the check-ins in progress. Ranks past it try again.
const maxVisitors = 512

// root is rank 0's register of who has checked in.
type root struct {
	m        *Meeting
	salt     []byte
	visitors chan struct{}
	changed  chan struct{}

	mu       sync.Mutex
	seats    []seat
	present  int             // confirmed seats
	failure  *Failure        // the first
	told     map[string]bool // nonces of those that were refused, or are in a failure's table
	expected int             // the largest world size that any rank gave
	outcome  *notice
	note     string // may explain why ranks are missing
}

type seat struct {
	mesh.Peer
	nonce     string
	confirmed bool // the rank has the job's key
}

func (s *seat) claimedBy(h *hello) *Failure {
	return failuref("duplicate rank number: two processes claim to be rank %d, one on %s and one on %s", h.rank, s.Host, h.Host)
}

func newRoot(m *Meeting, salt []byte) *root {
	r := &root{
		m:        m,
		salt:     salt,
		visitors: make(chan struct{}, maxVisitors),
		changed:  make(chan struct{}, 1),
		seats:    make([]seat, m.cfg.Size),
		present:  1,
		failure:  m.hello.conflict(&m.hello),
		told:     map[string]bool{},
		expected: m.cfg.Size,
	}
	r.seats[0] = seat{m.hello.Peer, m.hello.nonce, true}
	return r
}

func (r *root) signal() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *root) hint(note string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.note = note
}

func (r *root) dropped(from net.Addr, cause error) {
	switch {
	case errors.Is(cause, secure.ErrWrongKey):
		r.hint(fmt.Sprintf("a process at %s was turned away for having another WEFT_TOKEN", mesh.AddrOf(from).Addr()))
	case errors.Is(cause, syscall.EMFILE):
		r.hint(mesh.ExplainLimit(cause).Error())
	}
	r.m.cfg.Log.Debug("dropped a connection to the rendezvous", "remote", from, "err", cause)
}

// admit takes one check-in.
func (r *root) admit(ctx context.Context, conn net.Conn) {
	defer func() { _ = conn.Close() }()
	select {
	case r.visitors <- struct{}{}:
		defer func() { <-r.visitors }()
	default:
		return
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	request, err := wire.ReadFrame(conn, maxHello)
	if err != nil {
		return
	}
	h, err := parseHello(request)
	if err != nil || h.nonce == r.m.hello.nonce {
		return
	}
	w := welcome{failure: r.check(ctx, &h, mesh.AddrOf(conn.RemoteAddr()).Addr())}
	if w.failure == nil {
		w.salt, w.host, w.addrs = r.salt, r.m.cfg.Host, r.m.hello.Addrs
	}
	if wire.WriteFrame(conn, w.encode()) != nil {
		return
	}
	if _, err := wire.ReadFrame(conn, 0); err != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if w.failure != nil {
		r.told[h.nonce] = true
		r.signal()
	} else {
		r.confirm(h.rank, h.nonce)
	}
}

// check gives h its seat, or fails start-up.
func (r *root) check(ctx context.Context, h *hello, from netip.Addr) *Failure {
	f := h.conflict(&r.m.hello)
	if f == nil && !from.IsLoopback() && h.Host != r.m.cfg.Host && !slices.Contains(r.m.address.addrs, from) {
		f = onlyLoopback(h, &r.m.hello)
	}
	var held seat
	if f == nil {
		r.mu.Lock()
		held = r.seats[h.rank]
		r.mu.Unlock()
	}
	if held.nonce != "" && held.nonce != h.nonce && (h.rank == 0 || r.stillThere(ctx, held, h)) {
		f = held.claimedBy(h)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.expected = max(r.expected, h.size)
	if f == nil && r.seats[h.rank].nonce != held.nonce && r.seats[h.rank].nonce != h.nonce {
		f = r.seats[h.rank].claimedBy(h)
	}
	if r.failure == nil && f != nil {
		r.failure = f
		r.signal()
	}
	if r.failure == nil && r.seats[h.rank].nonce != h.nonce {
		if r.seats[h.rank].confirmed {
			r.present--
		}
		r.seats[h.rank] = seat{Peer: h.Peer, nonce: h.nonce}
	}
	return r.failure
}

// onlyLoopback refuses a rank, on one of two hosts, that the other cannot reach.
func onlyLoopback(ranks ...*hello) *Failure {
	for _, h := range ranks {
		if len(h.Addrs) > 0 && h.Addrs[0].Addr().IsLoopback() {
			return &Failure{Rank: h.rank, Host: h.Host,
				Text: "it uses only the loopback interface, which other hosts cannot reach; check WEFT_SOCKET_IFNAME"}
		}
	}
	return nil
}

// stillThere tells a rank number given twice from a rank that was restarted.
func (r *root) stillThere(ctx context.Context, held seat, h *hello) bool {
	if slices.Equal(held.Addrs, h.Addrs) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	nonce, err := r.m.Node.Call(ctx, h.rank, held.Addrs, wire.Message{}.Int(askNonce))
	return err == nil && string(nonce) == held.nonce
}

func (r *root) confirm(rank int, nonce string) {
	if s := &r.seats[rank]; s.nonce == nonce && !s.confirmed {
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
		return notice{failure: r.failure}
	case r.outcome != nil:
		return notice{tableBytes: r.outcome.tableBytes}
	}
	return notice{missing: r.missing()}
}

func (r *root) missing() string {
	var ranks []int
	for rank := range r.seats {
		if !r.seats[rank].confirmed {
			ranks = append(ranks, rank)
		}
	}
	if len(ranks) == 0 {
		return "the table of ranks"
	}
	text := fmt.Sprintf("missing %s (%d of %d arrived", human.Ranks(ranks), r.present, len(r.seats))
	if r.note != "" {
		text += "; " + r.note
	}
	return text + ")"
}

func (r *root) failed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure != nil
}

// wait returns when every rank is present or start-up has failed.
func (r *root) wait(ctx context.Context) {
	began := time.Now()
	var reminder Reminder
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.failure == nil && r.present < len(r.seats) {
		if ctx.Err() != nil {
			r.failure = failuref("rank 0 stopped waiting for %s: %v", r.missing(), context.Cause(ctx))
			r.failure.timedOut = errors.Is(ctx.Err(), context.DeadlineExceeded)
			return
		}
		if waited := time.Since(began); reminder.Due(waited, r.m.cfg.Timeout) {
			r.m.cfg.Log.Warn("start-up is waiting for "+r.missing(), "waited", waited.Round(time.Second))
		}
		r.mu.Unlock()
		select {
		case <-r.changed:
		case <-ticker.C:
		case <-ctx.Done():
		}
		r.mu.Lock()
	}
}

// conclude returns the notice for all that have a seat.
func (r *root) conclude() notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	peers := make([]mesh.Peer, len(r.seats))
	for rank, s := range r.seats {
		peers[rank] = s.Peer
		if r.failure != nil && s.nonce != "" {
			r.told[s.nonce] = true
		}
	}
	n := notice{failure: r.failure, tableBytes: mesh.EncodeTable(peers), first: 1, end: len(peers)}
	var err error
	if n.table, err = mesh.ParseTable(n.tableBytes); err != nil || len(n.tableBytes) > mesh.MaxMessage-maxHello {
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
		r.mu.Unlock()
		if all {
			return
		}
		select {
		case <-r.changed:
		case <-time.After(failureLinger):
			return
		case <-ctx.Done():
			return
		}
	}
}
