package rendezvous

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// perRank is the time that rank 0 is given for each connection. Ranks space out
// their dials by it, so that its load does not grow with the job.
const perRank = 100 * time.Microsecond

// follow is start-up on every rank but 0.
func (m *Meeting) follow(ctx context.Context) error {
	w, err := m.checkIn(ctx)
	if err != nil {
		return err
	}
	if w.failure != nil {
		return w.failure
	}
	m.serve(w.salt)

	polling, stop := context.WithCancel(context.WithoutCancel(ctx))
	last := make(chan error, 1)
	go func() { last <- m.poll(polling, ctx, w) }()
	defer stop()
	select {
	case n := <-m.notices:
		stop()
		<-last
		return m.accept(ctx, n)
	case err = <-last:
	}
	select {
	case n := <-m.notices:
		if n.failure != nil || ctx.Err() == nil {
			return m.accept(ctx, n)
		}
	default:
	}
	return err
}

// checkIn keeps trying until rank 0 has answered.
func (m *Meeting) checkIn(ctx context.Context) (welcome, error) {
	began := time.Now()
	var reminder Reminder
	why := errors.New("no answer yet")
	crowd := time.Duration(m.cfg.Size) * perRank
	wait := time.Duration(m.cfg.Rank) * perRank
	for tries := 1; mesh.Sleep(ctx, wait); tries++ {
		w, err := m.tryCheckIn(ctx)
		var fatal fatalError
		switch {
		case err == nil:
			return w, nil
		case errors.As(err, &fatal) && ctx.Err() == nil:
			return w, fatal.error
		case ctx.Err() == nil || tries == 1:
			why = err
		}
		if reminder.Due(time.Since(began), m.cfg.Timeout) {
			m.cfg.Log.Warn("start-up is waiting for rank 0", "waited", time.Since(began).Round(time.Second), "err", why)
		}
		wait = min(time.Duration(tries)*5*time.Millisecond, 250*time.Millisecond) + rand.N(crowd)
	}
	return welcome{}, fmt.Errorf("rank 0 is missing (%s): %w", why.Error(), context.Cause(ctx))
}

// fatalError is a failure to check in that waiting will not cure.
type fatalError struct{ error }

func (m *Meeting) tryCheckIn(ctx context.Context) (welcome, error) {
	t, err := m.findRoot(ctx)
	if err != nil {
		return welcome{}, err
	}
	// A ticket may be stale, and a name may move, so no address is tried for long.
	w, err := m.greet(ctx, t, 5*time.Second)
	switch {
	case errors.Is(err, secure.ErrWrongKey):
		err = fatalError{fmt.Errorf("rank 0 does not accept this rank's token; give every rank of the job the same WEFT_TOKEN, and each job its own port: %w", err)}
	case errors.Is(err, secure.ErrNotWeft) && m.cfg.Store == nil:
		err = fatalError{fmt.Errorf("another program listens at the rendezvous address %s; choose a free port: %w", m.cfg.Addr, err)}
	}
	return w, err
}

func (m *Meeting) findRoot(ctx context.Context) (ticket, error) {
	if m.cfg.Store != nil {
		stop := m.remind(ctx, "rank 0 to put its address in the store")
		text, err := m.cfg.Store.Get(ctx, storeKey)
		stop()
		if ctx.Err() != nil {
			return ticket{}, errors.New("it has not put its address in the store")
		}
		if err != nil {
			return ticket{}, fatalError{fmt.Errorf("reading rank 0's address from the store: %w", err)}
		}
		t, err := parseTicket(bytes.TrimSpace(text))
		t.addrs = mesh.Dialable(t.addrs, m.Node.Addrs())
		return t, err
	}
	err := m.address.resolve(ctx)
	if err != nil && m.address.isThisHost() {
		return ticket{addrs: m.address.at(m.ownAddrs())}, nil
	}
	return ticket{addrs: m.address.at(m.address.addrs)}, err
}

// greet sends the hello, if it can connect within the given time.
func (m *Meeting) greet(ctx context.Context, t ticket, within time.Duration) (welcome, error) {
	conn, err := m.reachRoot(ctx, t, within)
	if err != nil {
		return welcome{}, err
	}
	defer func() { _ = conn.Close() }()
	answer, err := mesh.RoundTrip(ctx, conn, m.hello.encode())
	if err != nil {
		return welcome{}, err
	}
	w, err := parseWelcome(answer)
	if err == nil {
		_ = wire.WriteFrame(conn, nil) // if this is lost, the first poll confirms instead
	}
	return w, err
}

func (m *Meeting) reachRoot(ctx context.Context, t ticket, within time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	target := t.target(m.cfg.Token)
	target.Patience = func() time.Duration { return 0 }
	return mesh.Reach(ctx, m.cfg.Network, target)
}

// poll asks rank 0 how things stand, until ctx ends or it finds a reason to
// stop waiting. When join ends, it asks one last time.
func (m *Meeting) poll(ctx, join context.Context, w welcome) error {
	request := wire.Message{}.Int(askStatus).Int(m.cfg.Rank).Text(m.hello.nonce)
	missing := "other ranks"
	ask := func(ctx context.Context, within time.Duration) error {
		ctx, cancel := context.WithTimeout(ctx, within)
		defer cancel()
		answer, err := m.Node.Call(ctx, 0, w.addrs, request)
		if err != nil {
			return err
		}
		n, err := parseNotice(answer, m.cfg.Size)
		if err == nil && n.final() {
			m.post(n)
		} else if err == nil {
			missing = n.missing
		}
		return err
	}

	waiting, cancel := context.WithCancel(join)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	period := 500*time.Millisecond + 100*time.Duration(m.cfg.Size)*perRank
	for mesh.Sleep(waiting, period) {
		if err := ask(waiting, max(m.cfg.PeerTimeout, 10*time.Second)); err != nil && waiting.Err() == nil {
			return &Failure{Rank: 0, Host: w.host, Text: fmt.Sprintf("lost during start-up, while waiting for %s: %v", missing, err)}
		}
	}
	if err := ask(ctx, lastLook); err != nil {
		missing += fmt.Sprintf(", and rank 0 does not answer (%v)", err)
	}
	return fmt.Errorf("start-up was still waiting for %s: %w", missing, context.Cause(join))
}
