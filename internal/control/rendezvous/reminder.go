package rendezvous

import (
	"context"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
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

// remind warns now and then, until stop, of a wait that cannot do so itself.
func (m *Meeting) remind(ctx context.Context, awaited string) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		var reminder Reminder
		for began := time.Now(); mesh.Sleep(ctx, 250*time.Millisecond); {
			if waited := time.Since(began); reminder.Due(waited, m.cfg.Timeout) {
				m.cfg.Log.Warn("start-up is waiting for "+awaited, "waited", waited.Round(time.Second))
			}
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}
