package mesh

import (
	"context"
	"errors"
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
// seen, so crossed dials settle on one connection with no further messages. A rank
// that watches the peer opens an idle connection first, with the same epoch.

// dialDelay is how long the higher rank waits when it expects the lower to dial.
const dialDelay = 50 * time.Millisecond

func (l *link) needed() bool {
	return !l.ended() && (l.watchers > 0 || len(l.queue) > 0 && !l.withdrawn)
}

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
		for tries := 0; secure.Sleep(ctx, delay) && l.node.awaitStart(); tries++ {
			l.connect(ctx)
			delay = secure.Backoff{Min: 10 * time.Millisecond, Max: maxPause}.Pause(tries)
		}
	})
}

func (l *link) cancelDial() {
	if l.stopDial != nil {
		l.stopDial()
	}
	l.stopDial, l.tried = nil, nil
	l.refusing = false
}

// connect makes one attempt at the link's connections.
func (l *link) connect(ctx context.Context) {
	var epoch uint64
	l.mu.Lock()
	watched := l.watchers > 0
	l.mu.Unlock()
	if watched {
		idle := l.keepReaching(ctx)
		epoch = l.nextEpoch()
		if idle == nil || !l.openIdle(idle, epoch) {
			return
		}
	}
	conn := l.keepReaching(ctx)
	if conn == nil {
		return
	}
	if !watched {
		epoch = l.nextEpoch()
	}
	if ctx.Err() != nil || wire.WriteFrame(conn, l.opening(openLink, epoch)) != nil || !l.adopt(conn, epoch) {
		_ = conn.Close()
	}
}

func (l *link) nextEpoch() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	epoch := max(l.epoch, l.idleEpoch) + 1
	if lower := l.node.cfg.Rank < l.rank; lower != (epoch%2 == 1) {
		epoch++
	}
	return epoch
}

func (l *link) opening(purpose int, epoch uint64) []byte {
	return wire.Message{}.Int(purpose).Int(l.node.cfg.Rank).Uint(epoch)
}

// keepReaching returns a new connection to the peer, or nil.
func (l *link) keepReaching(ctx context.Context) net.Conn {
	conn, err := l.reach(ctx, func(tried error, refusedFor time.Duration) bool {
		l.noteTried(tried, refusedFor >= refusalWindow)
		l.checkProcess()
		// Peers that close together need no goodbye.
		return refusedFor < dialDelay || !l.node.closing.Load()
	})
	switch {
	case err == nil || ctx.Err() != nil:
	case errors.Is(err, errRefused):
		l.finish(Closed)
	case errors.Is(err, syscall.EMFILE):
		l.node.handler.OutOfDescriptors(err)
	default:
		l.noteTried(err, false)
		secure.Sleep(ctx, time.Second)
	}
	return conn
}

// reach dials the peer, starting with the address that worked last.
func (l *link) reach(ctx context.Context, retry retryFunc) (net.Conn, error) {
	l.mu.Lock()
	known := l.known
	l.mu.Unlock()
	addrs := l.contact().addrs
	first := max(0, slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr() == known.WithZone("") }))
	return l.node.reach(ctx, l.rank, slices.Concat(addrs[first:], addrs[:first]), known, retry)
}

func (l *link) noteTried(err error, refusing bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tried = err
	l.refusing = refusing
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
	if !l.guarded() {
		l.dial(l.backoff.pause(l.dialDelay()))
	}
	l.node.spawn(func() { l.read(conn) })
	l.advance()
	l.mu.Unlock()

	if old != nil {
		_ = old.Close()
	}
	if moved {
		l.node.cfg.Log.Warn("a control connection stopped answering and moved to another rail",
			"peer", l.contact().id, "host", l.contact().host, "was", from, "using", addr)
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
	if errors.Is(cause, secure.ErrDamaged) {
		l.node.damageWarning.Do(func() {
			l.node.cfg.Log.Warn("a control message was damaged on the way, and will be sent again; check NICs, cables and switches",
				"peer", l.contact().id, "host", l.contact().host, "address", l.known)
		})
	}
	if !l.ended() {
		l.node.cfg.Log.Debug("lost a control connection", "peer", l.contact().id, "err", cause)
		l.dial(l.backoff.pause(l.dialDelay()))
	}
}
