package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

// Either end of a link may dial. Each connection has an epoch, odd if the lower
// rank dialled and even otherwise, and both ends keep the highest that they have
// seen, so crossed dials settle on one connection with no further talk.

// courtesy is how long the higher rank waits when it expects the lower to dial.
const courtesy = 50 * time.Millisecond

func (l *link) needed() bool { return !l.over() && (l.watchers > 0 || len(l.queue) > 0) }

func (l *link) courtesy() time.Duration {
	if l.node.cfg.Rank > l.rank {
		return courtesy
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
		for Sleep(ctx, delay) {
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
	conn, err := Reach(ctx, l.node.cfg.Network, l.target())
	l.mu.Lock()
	met, epoch := l.received > 0, l.epoch+1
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
	case errors.Is(err, ErrRefused) && met:
		l.declare(Dead, fmt.Errorf("its process ended without closing: %w", err))
	case errors.Is(err, ErrRefused):
		l.declare(Closed, fmt.Errorf("it has closed or its process has ended: %w", err))
	case errors.Is(err, syscall.EMFILE):
		l.node.handler.Starved(err)
	default:
		l.noteTried(err)
		Sleep(ctx, time.Second)
	}
}

func (l *link) target() Target {
	t := l.node.target(l.rank, l.node.table.Addrs(l.rank))
	l.mu.Lock()
	t.Known = l.known
	peer := l.process
	l.mu.Unlock()
	for i, addr := range t.Addrs {
		if addr.Addr() == t.Known {
			t.Addrs = slices.Concat(t.Addrs[i:], t.Addrs[:i])
			break
		}
	}
	t.Failed = l.noteTried
	t.Patience = func() time.Duration {
		switch {
		case peer.running() && !l.node.closing.Load():
			return 1<<63 - 1 // a firewall refuses, so this is silence and no death
		case l.node.closing.Load():
			return courtesy // peers that close together need no goodbye
		}
		return refusalWindow
	}
	return t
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
	old, from := l.conn, l.known
	moved := l.unanswered >= l.node.pace.redial && from.IsValid() && from != addr
	l.conn, l.epoch, l.known, l.written, l.answer = conn, epoch, addr, l.acked, true
	l.backoff.connected(moved)
	l.cancelDial()
	l.node.spawn(func() { l.read(conn) })
	l.kick()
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

// lose is the reader's last act.
func (l *link) lose(conn net.Conn, cause error) {
	_ = conn.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn != conn {
		return
	}
	l.conn = nil
	if !l.over() {
		l.node.cfg.Log.Debug("lost a control connection", "peer", l.rank, "err", cause)
		l.dial(l.backoff.pause(l.courtesy()))
	}
}
