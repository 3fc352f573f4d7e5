//go:build linux

package ib

import (
	"slices"
	"sync"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

// meter counts a connection's traffic by device, over all its paths.
type meter struct {
	mu       sync.Mutex
	ports    []*portMeter
	fallback transport.Meter     // of the present path, if that has one
	past     []transport.Traffic // earlier fallbacks, and reconnections
	followed bool
}

type portMeter struct {
	device string
	flow.Counter
}

func (m *meter) counter(device string) *flow.Counter {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.IndexFunc(m.ports, func(p *portMeter) bool { return p.device == device })
	if i < 0 {
		i = len(m.ports)
		m.ports = append(m.ports, &portMeter{device: device})
	}
	return &m.ports[i].Counter
}

// follow records a change of path, to none if next is nil. Each new path but the
// first is a reconnection, booked to its first port, or the connection's.
func (m *meter) follow(next path) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fallback != nil {
		m.past = addTraffic(m.past, m.fallback.Traffic()...)
		m.fallback = nil
	}
	var device string
	switch next := next.(type) {
	case nil:
		return
	case *railPath:
		device = next.rails[0].port.name()
	case *fallbackPath:
		if len(m.ports) > 0 {
			device = m.ports[0].device
		}
		m.fallback, _ = next.conn.(transport.Meter)
	}
	if m.followed && device != "" {
		m.past = addTraffic(m.past, transport.Traffic{Device: device, Reconnects: 1})
	}
	m.followed = true
}

func (c *conn) Traffic() (all []transport.Traffic) {
	m := &c.meter
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.ports {
		all = append(all, transport.Traffic{Device: p.device, Sent: p.Sent.Load(), Received: p.Received.Load()})
	}
	if m.fallback != nil {
		all = addTraffic(all, m.fallback.Traffic()...)
	}
	return addTraffic(all, m.past...)
}

func addTraffic(all []transport.Traffic, more ...transport.Traffic) []transport.Traffic {
	for _, t := range more {
		i := slices.IndexFunc(all, func(other transport.Traffic) bool { return other.Device == t.Device })
		if i < 0 {
			all = append(all, t)
			continue
		}
		all[i].Sent += t.Sent
		all[i].Received += t.Received
		all[i].Reconnects += t.Reconnects
	}
	return all
}
