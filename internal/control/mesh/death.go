package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/secure"
)

// A firewall can reset connections and refuse new ones, so neither shows that a
// peer has died. Two things do: the end of its process, seen on its own host, and
// the clean close of an idle connection.
//
// When a process ends, its kernel closes each connection cleanly, unless that has
// unread bytes. So a watched link keeps a second connection, which carries nothing
// once it is open. A live rank always writes a byte to it before closing it.

const (
	// exitGrace lets a process's last messages be read before its exit is acted on.
	// It is repeated, up to exitGraces times, while its connection is open.
	exitGrace  = 50 * time.Millisecond
	exitGraces = 6

	// confirmTimeout is how long a peer has to show that it was a proxy that closed
	// its idle connection.
	confirmTimeout = 300 * time.Millisecond
)

// guarded reports whether the link has the idle connection that it needs. One from
// before the present connection may be on a rail that is lost.
func (l *link) guarded() bool { return l.watchers == 0 || l.idle != nil && l.idleEpoch >= l.epoch }

// openIdle makes a dialled connection the idle one. It is not cancelled, since the
// peer may have given up the previous one already.
func (l *link) openIdle(conn net.Conn, epoch uint64) bool {
	ctx, cancel := context.WithTimeout(l.node.ctx, RequestTimeout)
	defer cancel()
	err := secure.WithContext(ctx, conn, func() error {
		if err := wire.WriteFrame(conn, l.opening(openIdle, epoch)); err != nil {
			return err
		}
		_, err := wire.ReadFrame(conn, 0) // until this, the peer may close it unread
		return err
	})
	if err != nil || !l.adoptIdle(conn, epoch, func() error { return nil }) {
		withdraw(conn)
		return false
	}
	return true
}

// adoptIdle makes conn the idle connection, unless it is out of date. It calls
// confirm before anything else can write to conn. If that fails it may have used up
// the report of a reset, which would then read as a clean close.
func (l *link) adoptIdle(conn net.Conn, epoch uint64, confirm func() error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if epoch < l.idleEpoch || l.ended() || l.node.ctx.Err() != nil || confirm() != nil {
		return false
	}
	l.dropIdle()
	l.idle, l.idleEpoch = conn, epoch
	l.node.spawn(func() { l.readIdle(conn) })
	return true
}

func (l *link) dropIdle() {
	if l.idle != nil {
		withdraw(l.idle)
		l.idle = nil
	}
}

// withdraw closes an idle connection so that the peer does not take it for a death.
// The write cannot block, and fails only if the connection is reset or is about to be.
func withdraw(conn net.Conn) {
	_ = conn.SetDeadline(time.Time{})
	if _, err := conn.Write([]byte{0}); err != nil {
		_ = conn.Close()
		return
	}
	hangUp(conn)
}

// readIdle waits for the idle connection to end. Only the first read tells a reset
// from a clean close.
func (l *link) readIdle(conn net.Conn) {
	n, err := conn.Read(make([]byte, 1))
	l.mu.Lock()
	current := l.idle == conn
	if current {
		l.dropIdle()
	}
	l.mu.Unlock()
	if current && n == 0 && errors.Is(err, io.EOF) && !l.answers() {
		l.presumeEnded(Dead, errors.New("its process ended without closing"))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.guarded() {
		l.dial(l.backoff.pause(l.dialDelay()))
	}
}

// answers reports whether the peer passes a handshake now.
func (l *link) answers() bool {
	ctx, cancel := context.WithTimeout(l.node.ctx, confirmTimeout)
	defer cancel()
	conn, err := l.reach(ctx, func(_ error, refusedFor time.Duration) bool { return refusedFor < 0 })
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// checkProcess looks whether a peer on this host has exited. A child that it forked
// keeps its sockets open, so they may never tell.
func (l *link) checkProcess() {
	l.mu.Lock()
	needed, met := l.needed(), l.met
	l.mu.Unlock()
	if !needed {
		return
	}
	switch peer := l.process(); {
	case !peer.ended():
	case met:
		l.presumeEnded(Dead, fmt.Errorf("its process (pid %d) ended without closing", peer.pid))
	default: // it owed this rank no goodbye
		l.presumeEnded(Closed, fmt.Errorf("it has closed, or its process (pid %d) has ended", peer.pid))
	}
}

// presumeEnded ends the link of a process that has ended, once its last messages
// are read. One of them may be its goodbye.
func (l *link) presumeEnded(state State, cause error) {
	l.node.spawn(func() {
		for range exitGraces {
			if !secure.Sleep(l.node.ctx, exitGrace) {
				return
			}
			l.mu.Lock()
			read := l.conn == nil
			l.mu.Unlock()
			if read {
				break
			}
		}
		l.declare(state, cause)
	})
}

// Died passes on another rank's word that peer has died. The handler hears of it.
func (n *Node) Died(peer int, cause error) { n.link(peer).presumeEnded(Dead, cause) }

// LeaveOut says that this rank goes on without a peer that may be alive. That peer
// must not go on too because this rank seems to have ended, so it loses its idle
// connection until it is back, and this rank's goodbyes say Parted.
func (n *Node) LeaveOut(peer int) {
	n.parted.Store(true)
	if !n.Linked(peer) {
		return
	}
	l := n.link(peer)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.leftOut = true
	l.dropIdle()
}
