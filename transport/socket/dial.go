package socket

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// dialGrace is how long the other rails get after one has answered. A rail
	// that misses it is taken on later.
	dialGrace = 300 * time.Millisecond

	// addrDelay is the head start that an address has on the next one of its NIC.
	addrDelay = 100 * time.Millisecond

	// One stream is rarely given more than this by a host, a bond or a cloud.
	streamGBs      = 25.0 / 8
	maxAutoStreams = 4
)

// timeouts keeps the kernel's answer, which is quick even from a busy host,
// apart from the peer's.
type timeouts struct{ dial, handshake time.Duration }

// dialError lists what was tried.
type dialError struct{ causes []error }

func (e *dialError) Unwrap() []error { return e.causes }

func (e *dialError) Error() string {
	tried := make([]string, len(e.causes))
	for i, err := range e.causes {
		tried[i] = err.Error()
	}
	return "no interface reaches the peer; check routes and firewalls, or set WEFT_SOCKET_IFNAME and WEFT_PORT_RANGE; tried: " +
		strings.Join(tried, "; ")
}

// pathError is why one path failed.
type pathError struct {
	name   string
	worked bool // it has provedPath the peer before
	err    error
}

func (e *pathError) Error() string { return e.name + ": " + e.err.Error() }

func (e *pathError) Unwrap() error { return e.err }

var errHandshake = errors.New("handshake")

// answered reports whether something that may be the peer took a connection.
func (e *dialError) answered() bool {
	return slices.ContainsFunc(e.causes, func(err error) bool {
		stranger := errors.Is(err, secure.ErrNotWeft) || errors.Is(err, secure.ErrUnknown) || errors.Is(err, secure.ErrWrongKey)
		return errors.Is(err, errHandshake) && !stranger || errors.Is(err, syscall.ECONNRESET)
	})
}

// provedPath is a path with one proved stream.
type provedPath struct {
	*path
	addrPair addrPair
	conn     net.Conn
}

// establish makes and installs a session over the best paths that work.
func (c *conn) establish(ctx context.Context, wait timeouts) error {
	rails, err := c.dialBest(ctx, wait)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, wait.handshake)
	defer cancel()
	streams, err := c.dialStreams(ctx, rails, wait)
	var received uint64
	if err == nil {
		received, err = c.startSession(ctx, streams)
	}
	if err != nil {
		closeStreams(streams)
		return err
	}
	s, err := c.newSession(streams)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.install(s, received)
}

// dialBest tries one tier after another, leaving the paths that were down for last.
func (c *conn) dialBest(ctx context.Context, wait timeouts) ([]provedPath, error) {
	const tiers = 3
	var groups [2 * tiers][]*path
	for _, p := range c.paths {
		group := p.tier
		if p.down.Load() {
			group += tiers
		}
		groups[group] = append(groups[group], p)
	}
	failure := &dialError{}
	for _, paths := range groups {
		rails, errs := c.dialAll(ctx, paths, wait)
		if len(rails) > 0 {
			return rails, nil
		}
		failure.causes = append(failure.causes, errs...)
	}
	return nil, failure
}

// dialAll dials paths at once, and records which are down.
func (c *conn) dialAll(ctx context.Context, paths []*path, wait timeouts) ([]provedPath, []error) {
	dialing, giveUp := context.WithTimeout(ctx, wait.dial)
	defer giveUp()
	proving, cancel := context.WithTimeout(ctx, wait.handshake)
	defer cancel()
	hurry := sync.OnceValue(func() *time.Timer { return time.AfterFunc(dialGrace, giveUp) })
	rails, errs := make([]provedPath, len(paths)), make([]error, len(paths))
	var all sync.WaitGroup
	for i, p := range paths {
		all.Go(func() {
			rails[i], errs[i] = c.reach(dialing, proving, p)
			p.down.Store(errs[i] != nil)
			if errs[i] == nil {
				p.worked.Store(true)
				hurry()
			}
		})
	}
	all.Wait()
	hurry().Stop()
	return slices.DeleteFunc(rails, func(r provedPath) bool { return r.conn == nil }),
		slices.DeleteFunc(errs, func(err error) bool { return err == nil })
}

// reach races the path's addresses, since one family may be filtered.
func (c *conn) reach(dialing, proving context.Context, p *path) (provedPath, error) {
	dialing, stop := context.WithCancel(dialing)
	defer stop()
	conns, errs := make([]net.Conn, len(p.addrs)), make([]error, len(p.addrs))
	var all sync.WaitGroup
	for i, h := range p.addrs {
		all.Go(func() {
			if i > 0 && !sleep(dialing, time.Duration(i)*addrDelay, nil) {
				return
			}
			if conns[i], errs[i] = c.dial(dialing, proving, h); errs[i] == nil {
				stop()
			}
		})
	}
	all.Wait()
	r := provedPath{path: p}
	var err error
	for i, conn := range conns {
		switch {
		case conn != nil && r.conn == nil:
			r.addrPair, r.conn = p.addrs[i], conn
		case conn != nil:
			_ = conn.Close()
		case err == nil:
			err = errs[i]
		case errs[i] != nil:
			err = fmt.Errorf("%w, %w", err, errs[i])
		}
	}
	if r.conn != nil {
		return r, nil
	}
	return r, &pathError{c.routeName(p.route), p.worked.Load(), err}
}

func (c *conn) routeName(r route) string {
	return fmt.Sprintf("%s to %s", c.e.nics[r.local].Name, c.remote.NICs[r.remote].Name)
}

func (c *conn) dial(dialing, proving context.Context, h addrPair) (net.Conn, error) {
	dialer := net.Dialer{
		LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(h.from, 0)),
		KeepAlive: -1,
		Control: func(_, _ string, raw syscall.RawConn) error {
			if h.pin != "" {
				if err := pinRaw(raw, h.pin); err != nil {
					return err
				}
			}
			return raw.Control(func(fd uintptr) { prepareDial(int(fd)) })
		},
	}
	conn, err := dialer.DialContext(dialing, "tcp", h.to.String())
	if err != nil {
		return nil, err
	}
	if err := secure.Prove(proving, conn, c.key, c.peerID[:]); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("%w with %s: %w", errHandshake, h.to, err)
	}
	return conn, nil
}

// dialStreams dials the rest of a session's streams. It returns what it has, even
// with an error.
func (c *conn) dialStreams(ctx context.Context, rails []provedPath, wait timeouts) ([]provedConn, error) {
	streams, addrs := []provedConn{{route: rails[0].route}}, []addrPair{rails[0].addrPair}
	for _, r := range rails {
		conn := r.conn
		for range min(c.streamsOn(r), maxStreams/len(rails)) {
			streams, addrs, conn = append(streams, provedConn{conn, r.route}), append(addrs, r.addrPair), nil
		}
	}
	dialing, cancel := context.WithTimeout(ctx, 2*wait.dial)
	defer cancel()
	errs := make([]error, len(streams))
	var all sync.WaitGroup
	for i := range streams {
		if streams[i].Conn == nil {
			all.Go(func() { streams[i].Conn, errs[i] = c.dial(dialing, ctx, addrs[i]) })
		}
	}
	all.Wait()
	return streams, errors.Join(errs...)
}

func (c *conn) askedStreams() int { return max(c.e.opts.Streams, c.remote.Streams) }

func (c *conn) streamsOn(r provedPath) int {
	if asked := c.askedStreams(); asked > 0 {
		return asked
	}
	if r.addrPair.from == r.addrPair.to.Addr() {
		return 2 // one for each direction
	}
	gbs := min(c.e.nics[r.local].GBs, c.remote.NICs[r.remote].GBs)
	return int(min(maxAutoStreams, math.Ceil(gbs/streamGBs)))
}

// startSession tells the listener what each stream is for, and swaps the points to resume from.
func (c *conn) startSession(ctx context.Context, streams []provedConn) (received uint64, err error) {
	c.mu.Lock()
	c.generation++
	h := hello{Generation: c.generation, Received: c.rx.seq, Count: uint8(len(streams))}
	c.mu.Unlock()
	for i, st := range streams {
		h.Index, h.Dialler, h.Listener = uint8(i), uint8(st.local), uint8(st.remote)
		if err := binary.Write(st, order, h); err != nil {
			return 0, err
		}
	}
	defer interrupt(ctx, streams[0])()
	var note [controlSize]byte
	if _, err := io.ReadFull(streams[0], note[:]); err != nil {
		return 0, fmt.Errorf("waiting for the peer to take the session: %w", err)
	}
	if note[0] != controlAck {
		return 0, protocolError("it began a session with note %d", note[0])
	}
	return order.Uint64(note[8:]), nil
}

// interrupt fails conn's reads when ctx ends, until the result is called.
func interrupt(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
}
