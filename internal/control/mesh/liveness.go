package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// startupTimeout is the least peer timeout before Settle.
	startupTimeout = 15 * time.Second

	// slowestRedial leaves time to move to another rail within five seconds.
	slowestRedial = 4 * time.Second

	// lastWords lets a process's goodbye be read before its exit is acted on.
	lastWords = 50 * time.Millisecond
)

// pace says after how much silence a link does what. Silence is counted in
// ticks that this process lived through, so time for which it was itself
// stopped or starved is held against nobody.
type pace struct {
	tick, ping, timeout time.Duration
	redial, maxRedial   time.Duration // these count only while an answer is owed
}

func paceFor(timeout time.Duration) pace {
	tick := min(max(timeout/10, time.Millisecond), 250*time.Millisecond)
	return pace{
		tick:      tick,
		ping:      max(2*tick, min(timeout/10, 3*time.Second)),
		redial:    4 * tick,
		maxRedial: max(4*tick, min(timeout/2, slowestRedial)),
		timeout:   timeout + 2*tick, // a peer's last word comes up to one ping before it stops
	}
}

func (n *Node) keepTime() {
	ticker := time.NewTicker(n.pace.tick)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-n.ctx.Done():
			return
		}
		timeout := n.pace.timeout
		if !n.settled.Load() {
			timeout = max(timeout, startupTimeout)
		}
		for _, l := range n.allLinks() {
			l.tick(timeout)
		}
	}
}

func (l *link) tick(timeout time.Duration) {
	l.telling.Lock()
	defer l.telling.Unlock()
	l.mu.Lock()
	pace, before := l.node.pace, l.quiet
	owed := l.needed() && (len(l.queue) > 0 || before >= pace.ping)
	if l.needed() {
		l.quiet += pace.tick
	}
	if owed {
		l.unanswered += pace.tick
	}
	l.backoff.tick(pace, owed)
	l.answer = l.answer || l.ackDue
	if before < pace.ping && l.quiet >= pace.ping {
		l.wantAck = true // once is enough: TCP keeps sending it
	}
	if owed && l.stopDial == nil && l.backoff.due(pace) {
		l.dial(0)
	}
	l.kick()
	silent := l.state == Up && l.quiet >= timeout
	if silent {
		l.state = Silent
	}
	tried := l.tried
	l.mu.Unlock()

	if silent {
		cause := silence(fmt.Sprintf("no answer for %v (WEFT_PEER_TIMEOUT)", l.node.cfg.PeerTimeout), tried)
		l.node.signalDrained()
		l.node.handler.Changed(l.rank, Silent, cause)
	}
}

// Unresponsive says why peer has stopped answering, if it has. That is well short
// of the peer timeout, and no failure yet.
func (n *Node) Unresponsive(peer int) error {
	l := n.link(peer)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.over() || l.unanswered < n.pace.redial {
		return nil
	}
	return silence("it does not answer", l.tried)
}

func silence(what string, tried error) error {
	if what += ": it is frozen or unreachable"; tried != nil {
		what += "; " + tried.Error()
	}
	return errors.New(what)
}

// heard notes a sign of life, and reports whether it ends a silence.
func (l *link) heard() (revived bool) {
	l.quiet, l.unanswered = 0, 0
	l.backoff.heard()
	if l.conn != nil {
		l.cancelDial()
	}
	if l.state != Silent {
		return false
	}
	l.state = Up
	return true
}

func (l *link) watch(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watchers += change
	l.watchProcess()
	if l.conn == nil {
		l.dial(l.courtesy())
	}
}

// watchProcess starts or stops watching the peer's process, as the link's state
// calls for. A child that it forked keeps its sockets open, so on one host they
// are not the first to tell.
func (l *link) watchProcess() {
	switch wanted := l.watchers > 0 && !l.over() && l.process.visible(); {
	case wanted && l.stopProcess == nil:
		ctx, cancel := context.WithCancel(l.node.ctx)
		l.stopProcess = cancel
		peer := l.process
		l.node.spawn(func() {
			if peer.wait(ctx) && Sleep(ctx, lastWords) {
				l.declare(Dead, fmt.Errorf("its process (pid %d) ended without closing", peer.pid))
			}
		})
	case !wanted && l.stopProcess != nil:
		l.stopProcess()
		l.stopProcess = nil
	}
}
