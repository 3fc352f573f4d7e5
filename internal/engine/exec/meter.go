package exec

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/plan"
)

// Meter adds up what Stats reports. Its methods are safe for concurrent use.
type Meter struct {
	mu    sync.Mutex
	waits map[int]time.Duration  // by peer; only those long enough to time
	calls map[[2]string]*counter // by collective and algorithm
	paths map[string]*counter    // of the calls on GPU buffers
}

// counter has one writer at a time, and so needs no locked instruction.
type counter struct{ atomic.Uint64 }

func (c *counter) add(n int) { cacheline.Publish(&c.Uint64, c.Load()+uint64(n)) }

func (m *Meter) waited(peer int, d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waits == nil {
		m.waits = map[int]time.Duration{}
	}
	m.waits[peer] += d
}

func (m *Meter) counter(kind Kind, algorithm string) *counter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.calls == nil {
		m.calls = map[[2]string]*counter{}
	}
	key := [2]string{kind.String(), algorithm}
	if m.calls[key] == nil {
		m.calls[key] = new(counter)
	}
	return m.calls[key]
}

func (m *Meter) gpuCounter(path plan.PathKind) *counter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.paths == nil {
		m.paths = map[string]*counter{}
	}
	m.paths[string(path)] = new(counter)
	return m.paths[string(path)]
}

// GPUPaths returns the calls on GPU buffers by their path, or nil.
func (m *Meter) GPUPaths() (all map[string]uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for path, counter := range m.paths {
		if all == nil {
			all = map[string]uint64{}
		}
		if calls := counter.Load(); calls > 0 {
			all[path] = calls
		}
	}
	return all
}

// Waits returns the time waited for each peer.
func (m *Meter) Waits() map[int]time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.waits)
}

// Algorithms returns the calls by collective and algorithm.
func (m *Meter) Algorithms() map[string]map[string]uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := map[string]map[string]uint64{}
	for key, counter := range m.calls {
		if calls := counter.Load(); calls > 0 {
			if all[key[0]] == nil {
				all[key[0]] = map[string]uint64{}
			}
			all[key[0]][key[1]] = calls
		}
	}
	return all
}
