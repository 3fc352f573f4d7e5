package mesh

import (
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// startupTimeout is the least peer timeout for a peer that may not have the table yet.
	startupTimeout = 15 * time.Second

	// maxRedialWait leaves time to move to another rail within five seconds.
	maxRedialWait = 4 * time.Second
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
		maxRedial: max(4*tick, min(timeout/2, maxRedialWait)),
		timeout:   timeout + 2*tick, // a peer is last heard up to one ping before it stops
	}
}

func (n *Node) tickLinks() {
	for secure.Sleep(n.ctx, n.pace.tick) {
		for _, l := range n.allLinks() {
			l.checkProcess()
			l.tick()
		}
	}
}

func (l *link) tick() {
	l.handlerMu.Lock()
	defer l.handlerMu.Unlock()
	l.mu.Lock()
	pace := l.node.pace
	before := l.quiet
	owed := l.needed() && (len(l.queue) > 0 || before >= pace.ping)
	if l.needed() {
		l.quiet += pace.tick
	}
	if owed {
		l.unanswered += pace.tick
	}
	l.backoff.tick(pace, owed)
	l.ackNow = l.ackNow || l.ackDue
	if before < pace.ping && l.quiet >= pace.ping {
		l.wantAck = true // once is enough: TCP keeps sending it
	}
	if owed && l.stopDial == nil && l.backoff.due(pace) {
		l.dial(0)
	}
	l.advance()
	silent := l.state == Up && l.quiet >= pace.timeout && (!l.starting || l.quiet >= startupTimeout)
	if silent {
		l.state = Silent
	}
	if l.leftOut {
		l.node.signalDrained()
	}
	tried := l.whyUnreached()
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
	if l.ended() || l.unanswered < n.pace.redial {
		return nil
	}
	return silence("it does not answer", l.whyUnreached())
}

// Refusing says so if peer's port keeps refusing connections. That is no proof that
// it has ended.
func (n *Node) Refusing(peer int) error {
	l := n.link(peer)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.refusing {
		return nil
	}
	if !l.met {
		return fmt.Errorf("its port refuses: a firewall rejects its traffic, or it has closed or its process has ended (%w)", l.whyUnreached())
	}
	return fmt.Errorf("it has closed or its process has ended, unless a firewall rejects its traffic (%w)", l.tried)
}

var errNeverReached = errors.New("it has been unreachable from here all along")

// whyUnreached tells a wrong route from a frozen peer, whose kernel still takes connections.
func (l *link) whyUnreached() error {
	if tried, ok := errors.AsType[secure.DialError](l.tried); !ok || l.met || !tried.Unreachable() {
		return l.tried
	}
	return fmt.Errorf("%w (%w); %s", errNeverReached, l.tried, RouteRemedy)
}

func silence(what string, tried error) error {
	if errors.Is(tried, errNeverReached) {
		return fmt.Errorf("%s: %w", what, tried)
	}
	what += ": it is frozen or unreachable"
	if tried != nil {
		what += "; " + tried.Error()
	}
	return errors.New(what)
}

func (l *link) resetSilence() {
	l.quiet, l.unanswered = 0, 0
	l.starting = false
	l.backoff.heard()
}

// heard notes a sign of life, and reports whether it ends a silence.
func (l *link) heard() (revived bool) {
	l.resetSilence()
	l.met = true
	l.withdrawn = false
	l.leftOut = false
	if l.conn != nil && l.guarded() {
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
	if l.conn == nil || !l.guarded() {
		l.dial(l.dialDelay())
	}
}
