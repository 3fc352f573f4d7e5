package exec

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/wait"
)

// Status describes the message that a tagged receive took.
type Status struct{ Rank, Tag, Count int }

// The states of a Transfer.
const (
	attended = iota // its caller is driving it
	handedOver
	finished
)

// Transfer is one send or receive.
type Transfer struct {
	Signature
	messages *Messages
	ctx      context.Context
	tag      int32
	buf      []byte
	timeout  time.Duration
	mailbox  *mailbox  // nil for a receive from any rank
	began    time.Time // if it is traced
	offer    int32

	window *device.Window // if buf is on a GPU

	// Of a send that was offered, in bytes.
	granted, cut, sent int

	held atomic.Bool // a send that is queued, or whose offer has not been accepted

	// Messages.matching guards these.
	list    *fifo[*Transfer] // that holds it until it matches
	order   uint64
	matched *mailbox

	state    atomic.Uint32
	started  bool
	done     chan struct{} // closed if it was started, and otherwise signalled if handed over
	err      error
	status   Status
	statusTo *Status

	waiters atomic.Int32
	watched transferWatch
	home    wait.Home
}

// spareTransfers serves the blocking calls.
var spareTransfers = sync.Pool{New: func() any { return &Transfer{done: make(chan struct{}, 1)} }}

func (t *Transfer) String() string { return t.withTag(t.tag) }

// Done is closed when a started transfer has ended.
func (t *Transfer) Done() <-chan struct{} { return t.done }

// Result may be called once the transfer has ended.
func (t *Transfer) Result() (Status, error) { return t.status, t.err }

func (t *Transfer) finished() bool { return t.state.Load() == finished }

// dependents returns the count that t is in while it is handed over.
func (t *Transfer) dependents() *atomic.Int32 {
	if t.mailbox == nil {
		return &t.messages.anyDependents
	}
	return &t.mailbox.dependents
}

// finish is called once: under the lock of the mailbox that has t, or else of the matching.
func (t *Transfer) finish(err error) {
	t.err = err
	t.buf = nil
	if t.statusTo != nil && err == nil {
		*t.statusTo = t.status
	}
	if !t.began.IsZero() {
		t.record()
	}
	// An attended transfer may be reused as soon as its state is set.
	started := t.started
	wasHandedOver := t.state.Swap(finished) == handedOver
	if wasHandedOver {
		t.dependents().Add(-1)
	}
	if started {
		close(t.done)
	} else if wasHandedOver {
		t.done <- struct{}{}
	}
}

func (t *Transfer) record() {
	event := trace.Event{Comm: t.messages.ID, Name: t.Kind().String(), Detail: t.String(), Bytes: t.bytes(), Peer: t.Root(), Start: t.began, End: time.Now()}
	if t.Kind() == RecvTagged && t.err == nil {
		event.Peer, event.Bytes = t.status.Rank, t.status.Count*t.elem().Size()
	}
	if event.Peer != Any {
		event.SetPeerID(t.messages.Group.ID(event.Peer))
	}
	t.messages.Trace.Record(event)
}
