package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/cacheline"

	"github.com/weftccl/weft/internal/base/trace"
)

// meter adds up the waits that were long enough to time.
type meter struct {
	mu    sync.Mutex
	waits map[int]time.Duration        // by peer
	calls map[[2]string]*atomic.Uint64 // by collective and algorithm
}

func (m *meter) counter(collective, algorithm string) *atomic.Uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	key := [2]string{collective, algorithm}
	if m.calls == nil {
		m.calls = map[[2]string]*atomic.Uint64{}
	}
	if m.calls[key] == nil {
		m.calls[key] = new(atomic.Uint64)
	}
	return m.calls[key]
}

// count needs no locked instruction, since one goroutine at a time runs collectives.
func count(calls *atomic.Uint64) { cacheline.Publish(calls, calls.Load()+1) }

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
