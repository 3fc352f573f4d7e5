package exec

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/control"
)

// endsSoon is how near a deadline must be for a wait to be left to end by itself.
const endsSoon = 10 * time.Second

// Waits lists the callers that are asleep in a transfer or a started collective.
type Waits struct {
	mu      sync.Mutex
	all     []Wait
	changes uint64
}

// Wait is one of them.
type Wait struct {
	transfer *Transfer // nil for a collective
	deadline time.Time // at which the caller goes on with the communicator sound, if any
}

// Enter begins a wait that ctx may end. t is nil for a collective.
func (w *Waits) Enter(ctx context.Context, t *Transfer) Wait {
	entry := Wait{transfer: t}
	entry.deadline, _ = ctx.Deadline()
	if t != nil {
		t.waiters.Add(1)
		if own, ok := t.ctx.Deadline(); ok && t.Kind().Receives() && (entry.deadline.IsZero() || own.Before(entry.deadline)) {
			entry.deadline = own
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.all = append(w.all, entry)
	w.changes++
	return entry
}

// Leave ends a wait.
func (w *Waits) Leave(entry Wait) {
	if entry.transfer != nil {
		entry.transfer.waiters.Add(-1)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.Index(w.all, entry)
	w.all = slices.Delete(w.all, i, i+1)
	w.changes++
}

// Blocked describes the waits and the messages, for the search for a deadlock. It
// runs under the group's lock.
func (m *Messages) Blocked(among func(rank int) bool) (b control.Blocked) {
	m.Waits.mu.Lock()
	defer m.Waits.mu.Unlock()
	b.Waiting, b.Changes = len(m.Waits.all) > 0, m.Waits.changes
	for _, w := range m.Waits.all {
		b.Moving = b.Moving || !w.deadline.IsZero() && time.Until(w.deadline) < endsSoon
		if t := w.transfer; t != nil {
			b.Moving = b.Moving || t.finished() || t.timeout != 0
			b.Peers = append(b.Peers, t.Root())
			if b.Call == "" {
				b.Call = t.String()
			}
		}
	}
	if m.anyDependents.Load() > 0 {
		b.Open = append(b.Open, Any)
	}
	for _, box := range m.mailboxes.Load().all {
		if !box.mu.TryLock() { // a connection may be waiting for the group's lock
			b.Moving = true
			break
		}
		b.Changes += box.moves
		if box.dependents.Load() > 0 {
			b.Open = append(b.Open, box.link.Peer)
		}
		if among(box.link.Peer) {
			b.InFlight += box.posted - box.seen
			b.Moving = b.Moving || box.conn == nil || box.sending
		}
		box.mu.Unlock()
	}
	return b
}
