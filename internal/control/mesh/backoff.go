package mesh

import (
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// backoffResetTime is how long answers must be prompt before a back-off is forgotten.
	// It spans many pings.
	backoffResetTime = 30 * time.Second

	// maxPause leaves time to find a closed peer's port refusing within a second.
	maxPause = 250 * time.Millisecond
)

// backoff keeps a link from dialling more than helps. A peer that is starved of
// processor time looks like a lost rail, and every handshake starves it further.
type backoff struct {
	extra   time.Duration // added to the wait for an answer
	waited  time.Duration // for an answer on the present connection
	prompt  time.Duration // since an answer was last overdue
	unheard int           // connections made since the peer was last heard
}

// tick counts one tick, in which an answer was owed or not.
func (b *backoff) tick(p pace, owed bool) {
	if owed {
		b.waited += p.tick
	}
	b.prompt += p.tick
	if b.waited >= p.redial {
		b.prompt = 0
	} else if b.prompt >= backoffResetTime {
		b.extra = 0
	}
}

// due reports whether to look for another connection now. Each yes doubles the
// next wait.
func (b *backoff) due(p pace) bool {
	wait := p.redial + b.extra
	if b.waited < wait {
		return false
	}
	b.extra = min(2*wait, p.maxRedial) - p.redial
	return true
}

func (b *backoff) heard() { b.waited, b.unheard = 0, 0 }

// connected gives a new connection the whole wait. If it is on another rail, the
// old rail was really lost.
func (b *backoff) connected(moved bool) {
	b.waited = 0
	b.unheard++
	if moved {
		b.extra = 0
	}
}

// pause returns the delay before a lost connection is replaced. It doubles from
// least for as long as the peer hangs up before it is heard.
func (b *backoff) pause(least time.Duration) time.Duration {
	return secure.Backoff{Min: least, Max: maxPause}.Pause(max(b.unheard-1, 0))
}
