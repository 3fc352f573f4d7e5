package engine

import (
	"sync"
	"time"

	"github.com/weftccl/weft/internal/trace"
)

// meter adds up the waits that were long enough to time.
type meter struct {
	mu    sync.Mutex
	waits map[int]time.Duration // by peer
}

func (m *meter) waited(peer int, d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waits == nil {
		m.waits = map[int]time.Duration{}
	}
	m.waits[peer] += d
}

// traced runs a call and records it.
func (d *driver) traced(call *Call, run func(*Call) error) error {
	c, copied := d.comm, *call // so that untraced calls need not escape
	event := trace.Event{Comm: c.id, Name: call.kind().String(), Detail: call.String(), Bytes: call.bytes(), Peer: -1, Start: time.Now()}
	err := run(&copied)
	event.End = time.Now()
	if call.kind() < Send {
		event.Seq = c.journal.started.Load()
	} else {
		event.Peer = call.root()
	}
	c.node.trace.Record(event)
	return err
}
