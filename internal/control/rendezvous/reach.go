package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/overlay"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

// That a rank reaches the rendezvous does not show that ranks reach each other. So
// the table also lists the address that a NAT shows for a rank. And since a rank that
// is out of reach looks dead, two ranks that cannot connect tell rank 0, which thus
// knows that both run. It is enough that one of them can dial the other.

const (
	// reachTimeout outlasts a dial that gets no answer.
	reachTimeout = 3 * time.Second

	// pollGrace is how long rank 0 waits for a rank's first poll before it dials that rank.
	pollGrace = 500 * time.Millisecond

	// pollingRanks is how many ranks must show at once that they reach rank 0's node,
	// besides those behind a NAT. Each costs rank 0 another handshake.
	pollingRanks = 16

	// ownAddressPatience lets a new rank 0 replace a stale ticket.
	ownAddressPatience = 10 * time.Second
)

func hasAddr(addrs []netip.AddrPort, addr netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().WithZone("") == addr.WithZone("") })
}

func listAddrs(addrs []netip.AddrPort) string {
	text := fmt.Sprint(addrs)
	return text[1 : len(text)-1]
}

// withOutside adds the address at which a NAT may forward to the listener on inside.
func withOutside(addrs []netip.AddrPort, inside, outside netip.Addr) []netip.AddrPort {
	at := slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr() == inside })
	if at < 0 || !outside.IsValid() || outside.IsLoopback() || hasAddr(addrs, outside) {
		return addrs
	}
	return append(slices.Clone(addrs[:min(len(addrs), mesh.MaxAddrs-1)]), netip.AddrPortFrom(outside, addrs[at].Port()))
}

// welcome compares the ends of a check-in's connection with the rank's view of them,
// and adds what differs to the addresses of h and of rank 0.
func (r *root) welcome(h *hello, here, there netip.Addr) welcome {
	own := r.m.hello.Addrs
	w := welcome{salt: r.salt, host: r.m.cfg.Host, addrs: withOutside(own, here, h.to)}
	seen := there
	if h.from == here && h.Host == r.m.cfg.Host {
		seen = h.to // it has come from behind rank 0's own NAT
	}
	if addrs := withOutside(h.Addrs, h.from, seen); !slices.Equal(addrs, h.Addrs) {
		h.Addrs, w.outside = addrs, seen
	}
	translated := !slices.Equal(w.addrs, own)
	if translated {
		netif.NoteOutside(here, h.to)
		r.mu.Lock()
		r.ranks[0].Addrs = w.addrs
		r.mu.Unlock()
	}
	remote := here != there && !there.IsLoopback()
	w.mustPoll = h.unreached == "" && (translated || w.outside.IsValid() || remote && h.rank < pollingRanks)
	return w
}

// firstPoll tells a rank 0 that is lost from one whose node is out of reach, by
// checking in again. It returns neither true nor an error if rank 0 can dial this rank.
func (m *meeting) firstPoll(ctx context.Context, poll func(context.Context) error) (reached bool, _ error) {
	began := time.Now()
	for limit := reachTimeout; ; limit *= 2 { // rank 0 may only be busy
		brief, cancel := context.WithTimeout(ctx, limit)
		err := poll(brief)
		refused := brief.Err() == nil
		cancel()
		if err == nil {
			return true, nil
		}
		if unreachable(err) {
			h := m.hello
			h.unreached = fmt.Sprintf("%.1000v", dialError(err))
			switch w, err := m.greet(ctx, *m.sought.Load(), h, reachTimeout); {
			case err == nil && w.failure != nil:
				return false, w.failure
			case err == nil:
				return false, nil
			}
		}
		if refused || time.Since(began) > max(m.cfg.PeerTimeout, mesh.RequestTimeout) || ctx.Err() != nil {
			secure.Sleep(ctx, finalPollTimeout) // the port closes just before the table is sent
			return false, err
		}
	}
}

func dialError(err error) secure.DialError {
	tried, _ := errors.AsType[secure.DialError](err)
	return tried
}

func unreachable(err error) bool { return len(dialError(err)) > 0 && dialError(err).Unreachable() }

// tryRank returns why a rank is out of reach, or "".
func (m *meeting) tryRank(ctx context.Context, rank int, addrs []netip.AddrPort) string {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	if _, err := m.Node.Call(ctx, rank, addrs, wire.Message{}.Int(askAlive)); unreachable(err) {
		return fmt.Sprintf("%.1000v", dialError(err))
	}
	return ""
}

// dialIfLate confirms a rank that has not polled, if rank 0 can dial it.
func (r *root) dialIfLate(ctx context.Context, h *hello) {
	r.mu.Lock()
	s := &r.ranks[h.rank]
	late := s.nonce == h.nonce && !s.confirmed && s.dialBack == nil && ctx.Err() == nil
	dial := sync.OnceValue(func() string { return r.m.tryRank(ctx, h.rank, h.Addrs) })
	if late {
		s.dialBack = dial
	}
	r.mu.Unlock()
	if late && dial() == "" && ctx.Err() == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.confirm(h.rank, h.nonce)
	}
}

// dialBack fails start-up if rank 0 cannot reach a rank that cannot reach it.
func (r *root) dialBack(ctx context.Context, h *hello, w welcome) *failure {
	r.mu.Lock()
	var s registration
	if h.rank < len(r.ranks) {
		s = r.ranks[h.rank]
	}
	failed := r.failure
	r.mu.Unlock()
	if s.nonce != h.nonce || failed != nil {
		return cmp.Or(failed, failuref("rank 0 was restarted during start-up"))
	}
	if s.dialBack == nil {
		s.dialBack = func() string { return r.m.tryRank(ctx, h.rank, h.Addrs) }
	}
	if tried := s.dialBack(); tried != "" {
		nat := w.outside.IsValid() || !slices.Equal(w.addrs, r.m.hello.Addrs)
		r.fail(noWay([2]string{r.m.hello.who(), h.who()}, [2]string{tried, h.unreached}, nat))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

func noWay(who, tried [2]string, nat bool) *failure {
	remedy := mesh.RouteRemedy
	if nat {
		remedy = "one or both are behind NAT: " + netif.NATRemedy
	}
	return failuref("%s and %s both run, but neither can connect to the other; %s (the first %s; the second %s)", who[0], who[1], remedy, tried[0], tried[1])
}

// checkNeighbours tries the neighbours to which the table shows no plain way.
func (m *meeting) checkNeighbours(ctx context.Context) {
	if m.cfg.Rank == 0 || !m.onRealNetwork() || m.cfg.OnLoopback() {
		return
	}
	var all sync.WaitGroup
	for _, peer := range overlay.Neighbours(m.cfg.Rank, m.cfg.Size) {
		if peer != 0 && !m.SameHost(peer, m.cfg.Rank) && (m.nearNAT(peer) || m.lacksRoute(peer)) {
			all.Go(func() { m.checkPair(ctx, peer) })
		}
	}
	all.Wait()
}

// nearNAT reports whether this rank is behind a NAT, or has the peer's best address.
func (m *meeting) nearNAT(peer int) bool {
	own, theirs := m.Addrs(m.cfg.Rank), m.Addrs(peer)
	return !hasAddr(m.hello.Addrs, own[len(own)-1].Addr()) || len(theirs) > 0 && hasAddr(own, theirs[0].Addr())
}

func (m *meeting) lacksRoute(peer int) bool {
	addrs := mesh.Dialable(m.Addrs(peer), m.hello.Addrs)
	return !slices.ContainsFunc(addrs, func(a netip.AddrPort) bool { return netif.Source(a.Addr()).IsValid() })
}

// Rank 0's answers to askPair.
const (
	pairUnknown = iota // the neighbour has not reported
	pairConnects
	pairCannot // with why
)

// checkPair reports to rank 0 whether this rank reaches peer. If it does not, it
// waits a little for the peer's report.
func (m *meeting) checkPair(ctx context.Context, peer int) {
	tried := m.tryRank(ctx, peer, m.Addrs(peer))
	request := wire.Message{}.Int(askPair).Int(m.cfg.Rank).Int(peer).Bool(m.nearNAT(peer)).Text(tried)
	ctx, cancel := context.WithTimeout(ctx, reachTimeout+time.Second)
	defer cancel()
	for pause := time.Duration(0); secure.Sleep(ctx, pause); pause = 200 * time.Millisecond {
		answer, err := m.Node.Call(ctx, 0, m.Addrs(0), request)
		r := wire.Read(answer)
		verdict := r.Uint()
		if verdict == pairCannot {
			m.noteUnreachable(errors.New(r.Text()))
		}
		if err != nil || verdict != pairUnknown {
			return
		}
	}
}

// comparePair takes one rank's report about a neighbour.
func (r *root) comparePair(node *mesh.Node, pair [2]int, nat bool, tried string) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dialled[pair] = tried
	back, reported := r.dialled[[2]int{pair[1], pair[0]}]
	if tried != "" && back != "" && r.m.Unreachable.Err() == nil {
		who := func(rank int) string { return fmt.Sprintf("rank %d on %s", rank, r.ranks[rank].Host) }
		node.Go(func(ctx context.Context) { secure.Sleep(ctx, failureLinger) }) // for the other reports
		r.m.noteUnreachable(noWay([2]string{who(pair[0]), who(pair[1])}, [2]string{tried, back}, nat))
	}
	switch cause := context.Cause(r.m.Unreachable); {
	case cause != nil:
		return wire.Message{}.Int(pairCannot).Text(cause.Error())
	case tried == "" || reported:
		return wire.Message{}.Int(pairConnects)
	}
	return wire.Message{}.Int(pairUnknown)
}

// hasAddressOf reports whether a rank 0 on another host has published this host's address.
func (m *meeting) hasAddressOf(t ticket) bool {
	return t.stack != "" && t.stack != netif.Stack() && len(t.addrs) > 0 && !t.addrs[0].Addr().IsLoopback() && hasAddr(m.hello.Addrs, t.addrs[0].Addr())
}

// explainDial adds what to check if more than a late rank 0 may be the cause.
func explainDial(t ticket, err error) error {
	switch {
	case !unreachable(err):
		return err
	case !slices.ContainsFunc(t.addrs, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() }):
		return fmt.Errorf("%w; if rank 0 is on another host, set MASTER_ADDR to an address of that host", err)
	}
	return fmt.Errorf("%w; if it has started, check MASTER_ADDR, routes and firewalls", err)
}
