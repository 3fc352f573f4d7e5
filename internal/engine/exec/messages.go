package exec

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/shmem"
)

// SharedMemory is the name of the transport between the ranks of a host.
const SharedMemory = shmem.Transport

// Messages runs a communicator's sends and receives. A plain one has a tag of its own,
// which no other matches. Its methods are safe for concurrent use.
//
// Each call is a [Transfer]. A send goes to its peer's outbox, and a receive is paired
// with a message from an inbox (match.go). Both are mailboxes (mailbox.go), which speak the
// protocol of frame.go. A blocking call drives its mailbox for a while (attend.go), and a call
// that nobody is driving is watched (watch.go).
type Messages struct {
	*Env
	matching
	watcher
	Waits Waits

	table      atomic.Pointer[[]peerMailboxes] // made on first use
	mailboxes  atomic.Pointer[mailboxList]
	opening    sync.Mutex // orders Close with new mailboxes
	closing    chan struct{}
	goroutines sync.WaitGroup

	anyDependents atomic.Int32 // receives from any rank that count on the inboxes' goroutines
	adaptive      bool
}

type peerMailboxes struct {
	out atomic.Pointer[outbox]
	in  atomic.Pointer[inbox]
}

type mailboxList struct {
	all     []*mailbox
	inboxes []*inbox
}

// NewMessages returns one that has no connection or goroutine yet.
func NewMessages(env *Env) *Messages {
	m := &Messages{Env: env, closing: make(chan struct{}), adaptive: env.Oversubscribed && tuning.AdaptiveSpin.On()}
	m.mailboxes.Store(new(mailboxList))
	return m
}

func (m *Messages) inboxes() []*inbox { return m.mailboxes.Load().inboxes }

// peer returns a peer's mailboxes, of which the one asked for is nil only after Close.
func (m *Messages) peer(peer int, inbound bool) *peerMailboxes {
	if table := m.table.Load(); table != nil {
		if p := &(*table)[peer]; inbound && p.in.Load() != nil || !inbound && p.out.Load() != nil {
			return p
		}
	}
	m.opening.Lock()
	defer m.opening.Unlock()
	if m.Closed.Load() {
		return new(peerMailboxes)
	}
	if m.table.Load() == nil {
		m.table.Store(new(make([]peerMailboxes, m.Size)))
	}
	p, list := &(*m.table.Load())[peer], *m.mailboxes.Load()
	// An inbox is listed before it can be read, so that no receive from any rank misses it.
	m.matchMu.Lock()
	defer m.matchMu.Unlock()
	if p.in.Load() == nil && (inbound || peer == m.Rank) {
		p.in.Store(newInbox(m, peer))
		list.all, list.inboxes = append(list.all, &p.in.Load().mailbox), append(list.inboxes, p.in.Load())
	}
	if p.out.Load() == nil && !inbound {
		p.out.Store(newOutbox(m, peer))
		list.all = append(list.all, &p.out.Load().mailbox)
	}
	m.mailboxes.Store(&list)
	return p
}

// Incoming says that a peer has begun a link, on which it may send unasked.
func (m *Messages) Incoming(peer int, kind link.Kind) {
	if kind == link.Between(m.Rank, peer, true) {
		m.peer(peer, true)
	}
}

// Do runs a call on this goroutine, for as long as it need not sleep.
func (m *Messages) Do(ctx context.Context, call *Call) (Status, error) {
	if err := m.admit(ctx, call); err != nil {
		return Status{}, err
	}
	if m.spinsFirst(call) {
		if in := m.peer(call.Root(), true).in.Load(); in != nil && in.receiveNext(call) {
			return call.exactStatus(), nil
		}
	}
	t, err := m.begin(ctx, call, false)
	if err != nil {
		return Status{}, err
	}
	if !t.finished() {
		m.attend(t)
	}
	status, err := t.Result()
	if err == nil { // a stopped mailbox may still list one that failed
		t.messages, t.ctx = nil, nil
		t.mailbox, t.matched = nil, nil
		t.statusTo = nil
		spareTransfers.Put(t)
	}
	return status, err
}

// spinsFirst reports whether a blocking call may try inbox.receiveNext.
func (m *Messages) spinsFirst(call *Call) bool {
	return call.Kind().Receives() && call.Root() != Any && call.Status == nil && m.Trace == nil && !m.Oversubscribed && !m.Throttled
}

// Start begins a call in the background.
func (m *Messages) Start(ctx context.Context, call *Call) (*Transfer, error) {
	if err := m.admit(ctx, call); err != nil {
		return nil, err
	}
	t, err := m.begin(ctx, call, true)
	if err == nil && !t.finished() {
		if t.mailbox != nil {
			t.mailbox.fresh.Store(true)
		}
		m.handOver(t)
	}
	return t, err
}

func (m *Messages) begin(ctx context.Context, call *Call, started bool) (*Transfer, error) {
	if call.Kind().Receives() {
		return m.beginReceive(ctx, call, started)
	}
	o := m.peer(call.Root(), false).out.Load()
	if o == nil {
		return nil, errs.ErrClosed
	}
	o.mu.Lock()
	defer o.unlock(true)
	ahead := o.sendAhead(call)
	t := m.newTransfer(ctx, call, started)
	t.mailbox, t.matched = &o.mailbox, &o.mailbox
	if !ahead {
		t.held.Store(true)
		o.queued.push(t)
		return t, nil
	}
	o.current = t
	o.moves++
	if o.out.Done {
		o.sent()
	}
	return t, nil
}

func (m *Messages) beginReceive(ctx context.Context, call *Call, started bool) (*Transfer, error) {
	var from *inbox
	t := m.newTransfer(ctx, call, started)
	if call.Root() != Any {
		from = m.peer(call.Root(), true).in.Load()
		if from == nil {
			return nil, errs.ErrClosed
		}
		t.mailbox = &from.mailbox
	}
	if in, found := m.matchReceive(t, from); found != nil {
		in.mu.Lock()
		defer in.unlock(true)
		in.claim(found, t)
		in.moves++
		in.visited = in.visited || !started
	}
	return t, nil
}

func (m *Messages) newTransfer(ctx context.Context, call *Call, started bool) (t *Transfer) {
	if started {
		t = &Transfer{started: true, done: make(chan struct{})}
	} else {
		t = spareTransfers.Get().(*Transfer)
		t.state = atomic.Uint32{}
	}
	t.messages, t.ctx = m, ctx
	t.Signature, t.tag = call.Signature, call.wireTag()
	t.buf, t.timeout = call.buffer(), call.Timeout
	t.status, t.statusTo = Status{}, call.Status
	t.window, t.sent = call.window, 0
	t.began = time.Time{}
	if m.Trace != nil {
		t.began = time.Now()
	}
	return t
}

// admit returns the reason not to start a call, if there is one.
func (m *Messages) admit(ctx context.Context, call *Call) (err error) {
	if ctx.Err() == nil && !m.Closed.Load() && m.Group.Fault() == nil {
		return nil
	}
	receives := call.Kind().Receives()
	w := control.Wait{Peer: m.Rank}
	if !receives {
		w.Stalled = math.MaxInt64 // ranks that only send to each other must hear of a death too
	}
	switch {
	case m.Closed.Load():
		return errs.ErrClosed
	case ctx.Err() != nil && receives:
		return m.cancelled(ctx, call.Signature)
	case ctx.Err() != nil:
		err = m.Abandon(ctx, call.Signature)
	case !receives && m.Group.Died(call.Root()) || !m.Group.CanFinish(w):
		err = m.Group.GiveUp(0)
	default:
		return nil
	}
	m.Abandoned.Store(true)
	return err
}

// cancelled is the error of a receive that is withdrawn because its context has ended.
func (m *Messages) cancelled(ctx context.Context, call fmt.Stringer) error {
	return m.onThisRank(gaveUp(ctx, call))
}

// carriesGPU reports whether the link for the messages from or to a peer is made, and reaches GPU memory.
func (m *Messages) carriesGPU(peer int, inbound bool) bool {
	return carriesGPU(m.Links.Get(peer, link.Between(m.Rank, peer, inbound)))
}

// end ends a started transfer of a communicator that is broken.
func (m *Messages) end(t *Transfer, err error) {
	m.watchMu.Lock()
	defer m.watchMu.Unlock()
	m.fail(t, func() error { return err })
}

// Totals yields each mailbox's peer, with its calls so far and their bytes.
func (m *Messages) Totals(yield func(peer int, totals Totals) bool) {
	for _, box := range m.mailboxes.Load().all {
		if !yield(box.link.Peer, Totals{box.calls.Load(), box.bytes.Load()}) {
			return
		}
	}
}

// Totals counts finished calls and their bytes.
type Totals struct{ Calls, Bytes uint64 }

// Counts returns the messages sent to a peer and received from it.
func (m *Messages) Counts(peer int) (sent, received uint64) {
	if table := m.table.Load(); table != nil {
		if o := (*table)[peer].out.Load(); o != nil {
			sent = o.calls.Load()
		}
		if in := (*table)[peer].in.Load(); in != nil {
			received = in.calls.Load()
		}
	}
	return sent, received
}

// Close ends the open calls and lets go of the links. It follows the setting of Closed.
func (m *Messages) Close() {
	m.opening.Lock()
	close(m.closing)
	m.opening.Unlock()

	m.watchMu.Lock()
	for _, t := range m.open {
		m.closeOn(t)
	}
	m.open = nil
	m.watchMu.Unlock()

	for _, box := range m.mailboxes.Load().all {
		box.mu.Lock()
		box.stop(nil)
		box.mu.Unlock()
		box.rouse()
	}
	m.goroutines.Wait()
}
