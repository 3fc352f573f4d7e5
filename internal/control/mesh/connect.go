package mesh

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
)

// Either end of a link may dial. Each connection has an epoch, odd if the lower
// rank dialled and even otherwise, and both ends keep the highest that they have
// seen, so crossed dials settle on one connection with no further messages.

// dialDelay is how long the higher rank waits when it expects the lower to dial.
const dialDelay = 50 * time.Millisecond

func (l *link) needed() bool { return !l.ended() && (l.watchers > 0 || len(l.queue) > 0) }

func (l *link) dialDelay() time.Duration {
	if l.node.cfg.Rank > l.rank {
		return dialDelay
	}
	return time.Millisecond
}

// dial starts looking for a connection, if one is needed and none is being
// looked for. The present one, if any, stays until then.
func (l *link) dial(delay time.Duration) {
	if l.stopDial != nil || !l.needed() {
		return
	}
	ctx, cancel := context.WithCancel(l.node.ctx)
	l.stopDial = cancel
	l.node.spawn(func() {
		for secure.Sleep(ctx, delay) && l.node.awaitStart() {
			l.connect(ctx)
			delay = 10 * time.Millisecond
		}
	})
}

func (l *link) cancelDial() {
	if l.stopDial != nil {
		l.stopDial()
	}
	l.stopDial, l.tried = nil, nil
}

func (l *link) connect(ctx context.Context) {
	conn, err := l.reach(ctx)
	l.mu.Lock()
	met := l.received > 0
	epoch := l.epoch + 1
	l.mu.Unlock()
	if lower := l.node.cfg.Rank < l.rank; lower != (epoch%2 == 1) {
		epoch++
	}
	switch {
	case err == nil:
		opening := wire.Message{}.Int(openLink).Int(l.node.cfg.Rank).Uint(epoch)
		if ctx.Err() != nil || wire.WriteFrame(conn, opening) != nil || !l.adopt(conn, epoch) {
			_ = conn.Close()
		}
	case ctx.Err() != nil:
	case errors.Is(err, errRefused) && met:
		l.declare(Dead, fmt.Errorf("its process ended without closing: %w", err))
	case errors.Is(err, errRefused):
		l.declare(Closed, fmt.Errorf("it has closed or its process has ended: %w", err))
	case errors.Is(err, syscall.EMFILE):
		l.node.handler.OutOfDescriptors(err)
	default:
		l.noteTried(err)
		secure.Sleep(ctx, time.Second)
	}
}

// reach dials the peer, starting with the address that worked last.
func (l *link) reach(ctx context.Context) (net.Conn, error) {
	l.mu.Lock()
	known := l.known
	peer := l.process
	l.mu.Unlock()
	addrs := l.node.table.Addrs(l.rank)
	first := max(0, slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr() == known.WithZone("") }))
	return l.node.reach(ctx, l.rank, slices.Concat(addrs[first:], addrs[:first]), known, func(tried error) time.Duration {
		l.noteTried(tried)
		l.checkProcess()
		switch {
		case l.node.closing.Load():
			return dialDelay // peers that close together need no goodbye
		case peer.running():
			return math.MaxInt64 // a firewall refuses, so this is silence and no death
		}
		return refusalWindow
	})
}

func (l *link) noteTried(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tried = err
}

// adopt makes conn the link's connection, unless it is out of date.
func (l *link) adopt(conn net.Conn, epoch uint64) bool {
	addr := AddrOf(conn.RemoteAddr()).Addr()
	l.mu.Lock()
	if epoch <= l.epoch || l.state == Dead || l.node.ctx.Err() != nil {
		l.mu.Unlock()
		return false
	}
	old := l.conn
	from := l.known
	moved := l.unanswered >= l.node.pace.redial && from.IsValid() && from != addr
	l.conn, l.epoch = conn, epoch
	l.known = addr
	l.written = l.acked // the rest is sent again
	l.ackNow = true
	l.backoff.connected(moved)
	l.cancelDial()
	l.node.spawn(func() { l.read(conn) })
	l.advance()
	l.mu.Unlock()

	if old != nil {
		_ = old.Close()
	}
	if moved {
		l.node.cfg.Log.Warn("a control connection stopped answering and moved to another rail",
			"peer", l.rank, "host", l.node.table.Host(l.rank), "was", from, "using", addr)
	}
	return true
}

// reconnect closes a connection whose reader has failed, and replaces it if need be.
func (l *link) reconnect(conn net.Conn, cause error) {
	_ = conn.Close()
	l.checkProcess()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn != conn {
		return
	}
	l.conn = nil
	if !l.ended() {
		l.node.cfg.Log.Debug("lost a control connection", "peer", l.rank, "err", cause)
		l.dial(l.backoff.pause(l.dialDelay()))
	}
}
