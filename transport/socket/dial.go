package socket

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// dialGrace is how long the other rails get after one has answered. A rail
	// that misses it is taken on later.
	dialGrace = 300 * time.Millisecond

	// One stream is rarely given more than this by a host, a bond or a cloud.
	streamGBs      = 25.0 / 8
	maxAutoStreams = 4
)

var redial = secure.Backoff{Min: time.Millisecond, Max: 500 * time.Millisecond}

// timeouts are those of secure.Target.
type timeouts struct{ connect, handshake time.Duration }

// dialError lists the paths that were tried.
type dialError []pathFailure

type pathFailure struct {
	name   string
	worked bool // it has reached the peer before
	tried  secure.DialError
}

func (e dialError) Error() string {
	text := "no interface reaches the peer; check routes and firewalls, or set WEFT_SOCKET_IFNAME and WEFT_PORT_RANGE"
	for _, f := range e {
		text += fmt.Sprintf("; %s: %v", f.name, f.tried)
	}
	return text
}

func (e dialError) Is(target error) bool {
	return slices.ContainsFunc(e, func(f pathFailure) bool { return f.tried.Is(target) })
}

// answered reports whether something that may be the peer took a connection.
func (e dialError) answered() bool {
	return e.Is(syscall.ECONNRESET) || slices.ContainsFunc(e, func(f pathFailure) bool {
		return slices.ContainsFunc(f.tried, func(a secure.Attempt) bool { return a.Connected && !secure.Rejected(a.Err) })
	})
}

// rejected reports whether another program or job answered at every address.
func (e dialError) rejected() bool {
	return !slices.ContainsFunc(e, func(f pathFailure) bool {
		return slices.ContainsFunc(f.tried, func(a secure.Attempt) bool { return !secure.Rejected(a.Err) })
	})
}

// closedByPeer reports whether a listener that once took this connection's
// streams no longer knows it.
func (e dialError) closedByPeer() bool {
	return slices.ContainsFunc(e, func(f pathFailure) bool { return f.worked && f.tried.Is(secure.ErrUnknown) })
}

// provedPath is a path with one proved stream.
type provedPath struct {
	provedConn
	via addrPair
}

// establish makes and installs a session over the best paths that work.
func (c *conn) establish(ctx context.Context, limits timeouts) error {
	rails, err := c.dialBest(ctx, limits)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, limits.handshake)
	defer cancel()
	streams, err := c.dialStreams(ctx, rails, limits)
	var w welcome
	if err == nil {
		w, err = c.startSession(ctx, streams)
	}
	if err != nil {
		resetStreams(streams)
		return err
	}
	s, err := c.newSession(streams, w.WithinHost)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	left := w.Damaged && c.scoreDamage(route{int(w.Dialler), int(w.Listener)})
	if err := c.install(s, w.Received); err != nil || !left {
		return err
	}
	c.handleError(errRailLeft)
	return nil
}

// dialBest tries one tier after another, leaving the paths that were down for later,
// and those that damage data for last.
func (c *conn) dialBest(ctx context.Context, limits timeouts) ([]provedPath, error) {
	groups := map[int][]*path{}
	c.mu.Lock()
	for _, p := range c.paths {
		group := p.tier
		if p.down.Load() {
			group += tiers
		}
		if c.hasLeft(p.route) {
			group += 2 * tiers
		}
		groups[group] = append(groups[group], p)
	}
	c.mu.Unlock()
	var failure dialError
	for _, group := range slices.Sorted(maps.Keys(groups)) {
		rails, failed := c.dialAll(ctx, groups[group], limits)
		if len(rails) > 0 {
			return rails, nil
		}
		failure = append(failure, failed...)
	}
	return nil, failure
}

// dialAll dials paths at once, and records which are down.
func (c *conn) dialAll(ctx context.Context, paths []*path, limits timeouts) (rails []provedPath, failed dialError) {
	connecting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	results := make([]provedPath, len(paths))
	errs := make([]error, len(paths))
	var all sync.WaitGroup
	for i, p := range paths {
		all.Go(func() {
			conn, index, err := secure.Dial(ctx, c.target(connecting, p.addrs, limits))
			results[i], errs[i] = provedPath{provedConn{conn, p.route}, p.addrs[index]}, err
			p.down.Store(err != nil)
			if err == nil {
				p.worked.Store(true)
				time.AfterFunc(dialGrace, giveUp)
			}
		})
	}
	all.Wait()
	for i, p := range paths {
		if tried, ok := errors.AsType[secure.DialError](errs[i]); ok {
			failed = append(failed, pathFailure{c.routeName(p.route), p.worked.Load(), tried})
		} else if errs[i] == nil {
			rails = append(rails, results[i])
		}
	}
	return rails, failed
}

func (c *conn) routeName(r route) string {
	return fmt.Sprintf("%s to %s", c.e.nics[r.local].Name, c.remote.NICs[r.remote].Name)
}

// target describes the peer at some addresses. The end of connecting stops the
// dials that have had no answer, but no handshake.
func (c *conn) target(connecting context.Context, addrs []addrPair, limits timeouts) secure.Target {
	t := secure.Target{Key: c.key, Claim: c.claim, ConnectTimeout: limits.connect, HandshakeTimeout: limits.handshake, Log: c.e.log}
	for _, a := range addrs {
		t.Addrs = append(t.Addrs, a.to)
	}
	t.Connect = func(ctx context.Context, index int) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(connecting, cancel)()
		return addrs[index].connect(ctx)
	}
	return t
}

func (a addrPair) connect(ctx context.Context) (net.Conn, error) {
	dialer := net.Dialer{
		LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(a.from, 0)),
		KeepAlive: -1,
		Control: func(_, _ string, raw syscall.RawConn) error {
			if a.pin != "" {
				if err := pinRaw(raw, a.pin); err != nil {
					return err
				}
			}
			return raw.Control(func(fd uintptr) {
				setOption(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) // as in secure.Connect
				secure.LimitSegments(ctx, fd)
				prepareDial(int(fd))
			})
		},
	}
	return dialer.DialContext(ctx, "tcp", a.to.String())
}

// dialStreams dials the rest of a session's streams. It returns what it has,
// even with an error.
func (c *conn) dialStreams(ctx context.Context, rails []provedPath, limits timeouts) ([]provedConn, error) {
	undialled := func(r provedPath) provedPath { return provedPath{provedConn{route: r.route}, r.via} }
	wanted := []provedPath{undialled(rails[0])} // the control stream
	for _, r := range rails {
		wanted = append(wanted, r)
		for range min(c.streamsOn(r), maxStreams/len(rails)) - 1 {
			wanted = append(wanted, undialled(r))
		}
	}
	limits.connect *= 2 // these addresses have just answered
	streams := make([]provedConn, len(wanted))
	errs := make([]error, len(wanted))
	var all sync.WaitGroup
	for i, w := range wanted {
		streams[i] = w.provedConn
		if w.Conn == nil {
			all.Go(func() { streams[i].Conn, _, errs[i] = secure.Dial(ctx, c.target(ctx, []addrPair{w.via}, limits)) })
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
	if r.via.local() {
		return 2 // one for each direction
	}
	if c.isLane {
		return 1 // the lanes are the further streams
	}
	gbs := min(c.e.nics[r.local].GBs, c.remote.NICs[r.remote].GBs)
	return int(min(maxAutoStreams, math.Ceil(gbs/streamGBs)))
}

// startSession tells the listener what each stream is for, and swaps the points to resume from.
func (c *conn) startSession(ctx context.Context, streams []provedConn) (welcome, error) {
	c.mu.Lock()
	c.drop() // the peer lives, and will send the rest again
	c.generation++
	h := hello{Generation: c.generation, Received: c.rx.seq, Count: uint8(len(streams)), WithinHost: c.withinHost(streams)}
	c.mu.Unlock()

	// All at once, since the listener answers on none if one has failed.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	answers := make([]welcome, len(streams))
	var all sync.WaitGroup
	for i, st := range streams {
		own := h
		own.Index = uint8(i)
		own.Dialler, own.Listener = uint8(st.local), uint8(st.remote)
		all.Go(func() {
			err := secure.WithContext(ctx, st, func() error {
				if err := binary.Write(st, order, own); err != nil {
					return err
				}
				return binary.Read(st, order, &answers[i])
			})
			if err != nil {
				cancel(err)
			}
		})
	}
	all.Wait()
	w := answers[0]
	switch {
	case ctx.Err() != nil:
		return w, fmt.Errorf("waiting for the peer to take the session: %w", context.Cause(ctx))
	case w.WithinHost && !h.WithinHost, int(w.Dialler) >= len(c.e.nics), int(w.Listener) >= len(c.remote.NICs):
		return w, protocolError("it began a session with %+v", w)
	}
	return w, nil
}
