package rendezvous

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

// lead is start-up on rank 0.
func (m *meeting) lead(ctx context.Context) error {
	forgetFailure()
	m.root = newRoot(m)
	m.serve(m.root.salt)
	listeners, t, err := m.open(ctx)
	if err != nil {
		return err
	}
	t.addrs = mesh.AddrsOf(listeners)
	m.sought.Store(&t)

	stop := m.root.serve(ctx, listeners, t)
	defer stop()
	if m.cfg.Store != nil {
		m.await("the store to take rank 0's address; under an MPI launcher, that needs every rank to call Join")
		if err := m.cfg.Store.Set(ctx, storeKey, t.encode()); err != nil {
			return fmt.Errorf("putting rank 0's address in the store: %w", err)
		}
	}

	m.awaited.Store(func() string { return m.root.status(0, "").missing })
	if m.root.wait(ctx) {
		// The port closes before any rank has the table, so that one which joins
		// again at once cannot check in at this rendezvous.
		stop()
	}
	n := m.root.conclude()
	m.spread(m.Node, n)
	if n.failure != nil {
		m.root.linger(ctx)
	}
	m.answerLatecomers(ctx, t, n)
	return m.conclude(ctx, n)
}

// open makes the listeners that ranks check in at.
func (m *meeting) open(ctx context.Context) ([]net.Listener, ticket, error) {
	if m.cfg.Store == nil {
		listeners, err := m.openAddr(ctx)
		return listeners, ticket{}, err
	}
	addrs := m.ownAddrs()
	if len(addrs) == 0 {
		// This rank has failed already, and wants only to say so.
		addrs = m.address.addrs[:min(len(m.address.addrs), mesh.MaxAddrs)]
	}
	listeners, err := mesh.ListenAll(ctx, m.cfg.Network, addrs, 0)
	return listeners, ticket{secret: []byte(rand.Text()), stack: netif.Stack()}, err
}

func (m *meeting) openAddr(ctx context.Context) ([]net.Listener, error) {
	var listeners []net.Listener
	var public bool // whether other hosts can reach any of them
	var cause error
	for _, addr := range m.address.at(m.address.addrs) {
		l, err := m.cfg.Network.Listen(ctx, addr)
		for tries := 0; errors.Is(err, syscall.EADDRINUSE) && tries < 10; tries++ {
			if err := m.greetOtherRoot(ctx, 200*time.Millisecond); err != nil {
				mesh.CloseAll(listeners)
				return nil, err
			}
			secure.Sleep(ctx, 50*time.Millisecond)
			l, err = m.cfg.Network.Listen(ctx, addr)
		}
		if err == nil {
			listeners = append(listeners, l)
			public = public || !addr.Addr().IsLoopback()
			continue
		}
		cause = err
		if errors.Is(err, syscall.EADDRINUSE) {
			mesh.CloseAll(listeners)
			return nil, fmt.Errorf("the rendezvous address %s is taken; choose a free port: %w", m.cfg.Addr, err)
		}
	}
	// The address may be a name that only other hosts resolve properly, or one
	// that is forwarded here. It may also be where the real rank 0 is.
	if !public && !m.cfg.OnLoopback() {
		if len(listeners) == 0 {
			if err := m.greetOtherRoot(ctx, time.Second); err != nil {
				return nil, err
			}
			m.root.hint(fmt.Sprintf("%s is no address of rank 0's host, which listens on %v instead", m.address.host, m.ownAddrs()))
		}
		own := slices.DeleteFunc(m.ownAddrs(), m.address.resolvesTo)
		more, err := mesh.ListenAll(ctx, m.cfg.Network, own, m.address.port)
		listeners = append(listeners, more...)
		cause = errors.Join(cause, err)
	}
	if len(listeners) == 0 {
		return nil, fmt.Errorf("rank 0 cannot listen at the rendezvous address %s: %w", m.cfg.Addr, cause)
	}
	return listeners, nil
}

// greetOtherRoot checks in with any other rank 0, which then fails start-up for all.
func (m *meeting) greetOtherRoot(ctx context.Context, within time.Duration) error {
	w, err := m.greet(ctx, ticket{addrs: m.address.at(m.address.addrs)}, m.hello, within)
	switch {
	case err == nil && w.failure != nil:
		return w.failure
	case errors.Is(err, secure.ErrWrongKey), errors.Is(err, secure.ErrNoTLS):
		return fmt.Errorf("the rendezvous address %s is taken by another job's rank 0; choose a free port: %w", m.cfg.Addr, err)
	}
	return nil
}
