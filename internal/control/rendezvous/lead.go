package rendezvous

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// lead is start-up on rank 0.
func (m *Meeting) lead(ctx context.Context) error {
	salt := secure.NewKey()
	m.root = newRoot(m, salt[:16])
	m.serve(m.root.salt)
	listeners, t, err := m.open(ctx)
	if err != nil {
		return err
	}

	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	target := t.target(m.cfg.Token)
	var guards []*secure.Guard
	for _, l := range listeners {
		guards = append(guards, secure.Serve(l, secure.Gate{
			Lookup:  func(claim []byte) (secure.Key, bool) { return target.Key, bytes.Equal(claim, target.Claim) },
			Admit:   func(conn net.Conn, _ []byte) { m.root.admit(serving, conn) },
			Dropped: m.root.dropped,
		}))
	}
	// The door shuts before any rank has the table, so that one which joins again
	// at once cannot walk into this rendezvous.
	shut := func() {
		stop()
		for _, g := range guards {
			_ = g.Close()
		}
	}
	defer shut()
	if m.cfg.Store != nil {
		stopReminding := m.remind(ctx, "the store to take rank 0's address; under an MPI launcher, that needs every rank to call Join")
		err := m.cfg.Store.Set(ctx, storeKey, t.encode())
		stopReminding()
		if err != nil {
			return fmt.Errorf("putting rank 0's address in the store: %w", err)
		}
	}

	m.root.wait(ctx)
	if m.root.failed() {
		n := m.root.conclude()
		m.spread(n)
		m.root.linger(ctx)
		return m.accept(ctx, n)
	}
	shut()
	n := m.root.conclude()
	m.spread(n)
	return m.accept(ctx, n)
}

// open makes the listeners that ranks check in at.
func (m *Meeting) open(ctx context.Context) ([]net.Listener, ticket, error) {
	if m.cfg.Store == nil {
		listeners, err := m.openAddr(ctx)
		return listeners, ticket{}, err
	}
	secret := secure.NewKey()
	t := ticket{secret: secret[:16]}
	addrs := m.ownAddrs()
	if len(addrs) == 0 {
		// This rank has failed already, and wants only to say so.
		addrs = m.address.addrs[:min(len(m.address.addrs), mesh.MaxAddrs)]
	}
	listeners, err := mesh.ListenAll(ctx, m.cfg.Network, addrs, 0)
	for _, l := range listeners {
		t.addrs = append(t.addrs, mesh.AddrOf(l.Addr()))
	}
	return listeners, t, err
}

func (m *Meeting) openAddr(ctx context.Context) ([]net.Listener, error) {
	var listeners []net.Listener
	var public bool // whether other hosts can reach any of them
	var cause error
	for _, addr := range m.address.at(m.address.addrs) {
		l, err := m.cfg.Network.Listen(ctx, addr)
		for tries := 0; errors.Is(err, syscall.EADDRINUSE) && tries < 10; tries++ {
			if err := m.findRival(ctx, 200*time.Millisecond); err != nil {
				closeAll(listeners)
				return nil, err
			}
			mesh.Sleep(ctx, 50*time.Millisecond)
			l, err = m.cfg.Network.Listen(ctx, addr)
		}
		if err == nil {
			listeners, public = append(listeners, l), public || !addr.Addr().IsLoopback()
		} else if cause = err; errors.Is(err, syscall.EADDRINUSE) {
			closeAll(listeners)
			return nil, fmt.Errorf("the rendezvous address %s is taken; choose a free port: %w", m.cfg.Addr, err)
		}
	}
	// The address may be a name that only other hosts resolve properly, or one
	// that is forwarded here. It may also be where the real rank 0 is.
	if !public && !m.cfg.OnLoopback() {
		if len(listeners) == 0 {
			if err := m.findRival(ctx, time.Second); err != nil {
				return nil, err
			}
			m.root.hint(fmt.Sprintf("%s is no address of rank 0's host, which listens on %v instead", m.address.host, m.ownAddrs()))
		}
		own := slices.DeleteFunc(m.ownAddrs(), m.address.resolvesTo)
		more, err := mesh.ListenAll(ctx, m.cfg.Network, own, m.address.port)
		listeners, cause = append(listeners, more...), errors.Join(cause, err)
	}
	if len(listeners) == 0 {
		return nil, fmt.Errorf("rank 0 cannot listen at the rendezvous address %s: %w", m.cfg.Addr, cause)
	}
	return listeners, nil
}

// findRival checks in with any other rank 0, which then fails start-up for all.
func (m *Meeting) findRival(ctx context.Context, within time.Duration) error {
	w, err := m.greet(ctx, ticket{addrs: m.address.at(m.address.addrs)}, within)
	if err == nil && w.failure != nil {
		return w.failure
	}
	return nil
}

func closeAll(listeners []net.Listener) {
	for _, l := range listeners {
		_ = l.Close()
	}
}
