package rendezvous

import (
	"context"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// Reminder paces the warnings of a long wait.
type Reminder struct{ next time.Duration }

// Due reports whether a wait that may last until timeout should be mentioned
// now: first within seconds, then less and less often.
func (r *Reminder) Due(waited, timeout time.Duration) bool {
	if waited < max(r.next, min(5*time.Second, timeout/3)) {
		return false
	}
	r.next = waited + min(waited, time.Minute)
	return true
}

// await says what start-up waits for from now on. "" needs no warning.
func (m *meeting) await(what string) { m.awaited.Store(func() string { return what }) }

// remind warns of a long wait now and then, until ctx ends.
func (m *meeting) remind(ctx context.Context) {
	var reminder Reminder
	for began := time.Now(); secure.Sleep(ctx, 250*time.Millisecond); {
		awaited, ok := m.awaited.Load().(func() string)
		if waited := time.Since(began); ok && reminder.Due(waited, m.cfg.Timeout) && awaited() != "" {
			m.cfg.Log.Warn("start-up is waiting for "+awaited(), "waited", waited.Round(time.Second))
		}
	}
}
