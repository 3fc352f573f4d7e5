package exec

import (
	"context"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// attend returns when a blocking call has ended.
func (m *Messages) attend(t *Transfer) {
	if m.adaptive && t.mailbox != nil && t.bytes() <= transport.EagerLimit && t.spinAdaptively() {
		return
	}
	var began time.Time
	backoff := m.backoff(true)
	if m.awaitsPartner(t) {
		backoff.Spins = partnerSpins
	}
	for {
		moved := m.drive(t)
		if t.finished() {
			break
		}
		stage := backoff.After(moved)
		if stage == wait.Spinning && !moved {
			continue
		}
		if began.IsZero() {
			began = backoff.Since()
		}
		if stage == wait.Parking || t.ctx.Err() != nil || m.Closed.Load() || m.Group.Fault() != nil {
			m.sleep(t)
			break
		}
		// The peer may be sending too, and receive only once this rank has made room.
		if !t.Kind().Receives() && !backoff.Since().IsZero() && m.driveInboxes(false) {
			backoff.Reset()
		} else if stage == wait.Yielding {
			t.home.CPU = m.PreferredCPU
			m.yield(&t.home)
		}
	}
	m.meter(t, began)
}

// partnerSpins lasts about as long as another core takes to get round to the peer.
const partnerSpins = 700

var partnerSpin = tuning.PartnerSpin.On()

// awaitsPartner reports whether t is best spun for, although ranks outnumber cores. A long
// message moves fastest while both its ends are running, each on a core.
func (m *Messages) awaitsPartner(t *Transfer) bool {
	return partnerSpin && len(m.SameCore) > 0 && !m.Throttled && t.bytes() > transport.EagerLimit && t.mailbox != nil &&
		t.mailbox.link.IsReady() && t.mailbox.link.Transport == SharedMemory && !slices.Contains(m.SameCore, t.Root())
}

func (m *Messages) meter(t *Transfer, began time.Time) {
	if !began.IsZero() && t.Root() != Any {
		m.Meter.waited(t.Root(), time.Since(began))
	}
}

// drive advances whatever may move a transfer, for a caller that will be back for more.
func (m *Messages) drive(t *Transfer) (moved bool) {
	if t.mailbox == nil {
		return m.driveInboxes(true)
	}
	return t.mailbox.drive(true)
}

func (m *Messages) driveInboxes(stays bool) (moved bool) {
	for _, in := range m.inboxes() {
		moved = in.drive(stays) || moved
	}
	return moved
}

// spinAdaptively spins although ranks outnumber cores, for as long as that keeps
// paying, and now and then when it does not. Two ranks that are running at the
// same time can then exchange many messages in one time slice.
func (t *Transfer) spinAdaptively() (finished bool) {
	const polls, retryEvery = 2000, 16 // long enough for another core to schedule the peer
	box := t.mailbox
	if !box.link.IsReady() || box.link.Transport != SharedMemory || box.misses.Add(1)%retryEvery != 1 {
		return false
	}
	for range polls {
		box.drive(true)
		if t.finished() {
			box.misses.Store(0)
			return true
		}
	}
	return false
}

// sleep leaves a blocking call to the mailboxes' goroutines, and returns when it has ended.
func (m *Messages) sleep(t *Transfer) {
	if !m.handOver(t) {
		return
	}
	defer m.unwatch(t)
	defer m.Waits.Leave(m.Waits.Enter(context.Background(), t))
	select {
	case <-t.done:
	case <-t.ctx.Done():
		m.withdraw(t, m.cancelled(t.ctx, t))
		<-t.done
	}
}

// Wait returns when a started transfer or ctx has ended. Only such time counts toward
// its timeout, until it has matched.
func (t *Transfer) Wait(ctx context.Context) {
	if t.finished() {
		<-t.done
		return
	}
	m := t.messages
	defer m.meter(t, time.Now())
	defer m.Waits.Leave(m.Waits.Enter(ctx, t))
	select {
	case <-t.done:
	case <-ctx.Done():
	}
}

// handOver reports false if t has finished already.
func (m *Messages) handOver(t *Transfer) bool {
	t.dependents().Add(1)
	if !t.state.CompareAndSwap(attended, handedOver) {
		t.dependents().Add(-1)
		return false
	}
	if t.mailbox != nil {
		t.mailbox.handOver()
	} else {
		for _, in := range m.inboxes() {
			in.handOver()
		}
	}
	m.watch(t)
	return true
}
