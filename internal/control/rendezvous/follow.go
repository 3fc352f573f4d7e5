package rendezvous

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// perRank is the time that rank 0 is given for each connection. Ranks space out
	// their dials by it, so that its load does not grow with the job.
	perRank = 100 * time.Microsecond

	// finalPollTimeout is how long a rank that gives up may take to ask who is missing.
	finalPollTimeout = 400 * time.Millisecond
)

// follow is start-up on every rank but 0. The outcome comes down the tree. Polls
// make up for a broken branch, and notice if rank 0 is lost.
func (m *meeting) follow(ctx context.Context) error {
	w, err := m.checkIn(ctx)
	if err != nil {
		return err
	}
	m.found.Store(true)
	if w.failure != nil {
		return w.failure
	}
	m.await("") // rank 0 lists the missing ranks
	m.serve(w.salt)

	missing := "other ranks"
	poll := func(ctx context.Context) error {
		answer, err := m.call(ctx, m.Node, 0, w.addrs, wire.Message{}.Int(askStatus).Int(m.cfg.Rank).Text(m.hello.nonce))
		if err != nil {
			return err
		}
		n, err := parseNotice(answer, m.cfg.Size)
		if err == nil && n.final() {
			m.decide(n)
		} else if err == nil {
			missing = n.missing
		}
		return err
	}
	waiting, cancel := context.WithCancel(m.decided)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	period := 500*time.Millisecond + 100*time.Duration(m.cfg.Size)*perRank
	pause := period
	if w.mustPoll {
		pause = 0
	}
	for reached := false; secure.Sleep(waiting, pause); pause = period {
		var err error
		if reached {
			err = poll(waiting)
		} else {
			reached, err = m.firstPoll(waiting, poll)
		}
		switch _, told := err.(*failure); { //nolint:errorlint // rank 0's own word is not wrapped
		case err == nil || waiting.Err() != nil:
		case told:
			return err
		default:
			return &failure{rank: 0, host: w.host, text: fmt.Sprintf("lost during start-up, while waiting for %s: %v", missing, err)}
		}
	}
	if m.outcome.Load() == nil {
		last, cancel := context.WithTimeout(m.decided, finalPollTimeout)
		defer cancel()
		if err := poll(last); err != nil {
			missing += fmt.Sprintf(", and rank 0 does not answer (%v)", err)
		}
	}
	if n := m.outcome.Load(); n != nil {
		return m.conclude(ctx, *n)
	}
	return fmt.Errorf("start-up was still waiting for %s: %w", missing, context.Cause(ctx))
}

// checkIn keeps trying until rank 0 has answered, or waiting cannot help.
func (m *meeting) checkIn(ctx context.Context) (w welcome, err error) {
	began := time.Now()
	why := errors.New("no answer yet")
	wait := time.Duration(m.cfg.Rank) * perRank
	for tries := 1; secure.Sleep(ctx, wait); tries++ {
		t, err := m.findRoot(ctx)
		if err == nil {
			m.sought.Store(&t)
			// A ticket may be stale, and a name may move, so no address is tried for long.
			w, err = m.greet(ctx, t, m.hello, 5*time.Second)
		}
		switch {
		case err == nil:
			return w, nil
		case ctx.Err() != nil && tries > 1: // the error before this one says more
		case errors.Is(err, errStore):
			return w, err
		case errors.Is(err, secure.ErrWrongKey):
			return w, fmt.Errorf("this rank has no secret in common with rank 0 (%s); %s: %w", m.cfg.secretSource(), tokenRemedy, err)
		case errors.Is(err, secure.ErrNoTLS):
			return w, fmt.Errorf("ranks differ in protocol version: this rank has %d, and rank 0 is of another release: %w", version, err)
		case errors.Is(err, secure.ErrNotWeft) && m.cfg.Store == nil:
			return w, fmt.Errorf("another program listens at the rendezvous address %s; choose a free port: %w", m.cfg.Addr, err)
		case errors.Is(err, secure.ErrLargePackets):
			return w, fmt.Errorf("this rank cannot talk to rank 0: %w", err)
		case m.hasAddressOf(t) && time.Since(began) > ownAddressPatience:
			return w, fmt.Errorf("rank 0 is elsewhere but has the same address as this host, as containers behind NAT do; %s: %w", netif.NATRemedy, err)
		default:
			why = explainDial(t, err)
		}
		m.await(fmt.Sprintf("rank 0 (%v)", why))
		wait = min(time.Duration(tries)*5*time.Millisecond, 250*time.Millisecond) + rand.N(time.Duration(m.cfg.Size)*perRank)
	}
	return w, fmt.Errorf("rank 0 is missing or out of reach (%s): %w", why.Error(), context.Cause(ctx))
}

var errStore = errors.New("reading the job's address from the store")

func (m *meeting) findRoot(ctx context.Context) (ticket, error) {
	if m.cfg.Store == nil {
		err := m.address.resolve(ctx)
		if err != nil && m.address.isThisHost() {
			return ticket{addrs: m.address.at(m.ownAddrs())}, nil
		}
		return ticket{addrs: m.address.at(m.address.addrs)}, err
	}
	m.await("rank 0 to put its address in the store")
	text, err := m.cfg.Store.Get(ctx, storeKey)
	if ctx.Err() != nil {
		return ticket{}, errors.New("it has not put its address in the store")
	}
	if err != nil {
		return ticket{}, fmt.Errorf("%w: %w", errStore, err)
	}
	t, err := parseTicket(bytes.TrimSpace(text))
	t.addrs = mesh.Dialable(t.addrs, m.hello.Addrs)
	// Behind a NAT, rank 0 may be reached only at the address that the user gave.
	if hint := m.address.toward(); hint.IsValid() && !m.cfg.OnLoopback() && len(t.addrs) > 0 && !hasAddr(t.addrs, hint) {
		t.addrs = append(t.addrs, netip.AddrPortFrom(hint, t.addrs[0].Port()))
	}
	return t, err
}

// greet sends the hello, if it can connect within the given time.
func (m *meeting) greet(ctx context.Context, t ticket, h hello, within time.Duration) (welcome, error) {
	dialing, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	conn, _, err := secure.Dial(dialing, t.target(m.cfg))
	if tried, ok := errors.AsType[secure.DialError](err); ok {
		m.tellEarlierRelease(dialing, t, tried)
	}
	if err != nil {
		return welcome{}, err
	}
	defer conn.Close()
	h.from = mesh.AddrOf(conn.LocalAddr()).Addr()
	h.to = mesh.AddrOf(conn.RemoteAddr()).Addr()
	answer, err := mesh.RoundTrip(ctx, conn, h.encode())
	if err != nil {
		return welcome{}, err
	}
	w, err := parseWelcome(answer)
	if w.outside.IsValid() {
		netif.NoteOutside(h.from, w.outside)
	}
	if err == nil {
		_ = wire.WriteFrame(conn, nil) // if this is lost, the first poll confirms instead
	}
	return w, err
}
