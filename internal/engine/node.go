// Package engine runs a communicator's calls: it orders them, executes their
// schedules on connections and shared memory, waits, and assigns blame.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/transport"
)

// Config is a job's settings, checked and with their defaults filled in.
type Config struct {
	Control   control.Config // but for its Facts
	Placement *place.Placement

	// OpenRegistry is called once, when it is known whether the job stays on loopback.
	OpenRegistry func(loopback bool) (*transport.Registry, error)

	Transports   string // the setting, for messages
	HostID       string
	Algo         string
	Reproducible bool
	TraceDir     string
}

// node is what the communicators that stem from one Join share.
type node struct {
	users    atomic.Int32
	registry *transport.Registry
	trace    *trace.Writer
	log      *slog.Logger
	timeout  time.Duration
	cpus     []int // that this rank may run on

	transports   string
	algo         string
	reproducible bool

	mu            sync.Mutex
	registrations map[*registration]struct{}
}

// Join meets the other ranks and returns the job's first communicator.
func Join(ctx context.Context, cfg Config) (*Comm, error) {
	n := &node{
		log: cfg.Control.Log, timeout: cfg.Control.Timeout, registrations: map[*registration]struct{}{},
		cpus: cfg.Placement.CPUs, transports: cfg.Transports, algo: cfg.Algo, reproducible: cfg.Reproducible,
	}
	n.users.Store(1)
	defer func() { _ = n.release() }() // it closes something only when Join fails, with a better error

	cfg.Control.Facts = func(loopback bool) (_ []byte, err error) {
		if cfg.TraceDir != "" {
			if n.trace, err = trace.Open(cfg.TraceDir, cfg.Control.Rank, cfg.Control.Host); err != nil {
				return nil, &transport.SettingError{Name: "WEFT_TRACE", Value: cfg.TraceDir, Err: err}
			}
		}
		if n.registry, err = cfg.OpenRegistry(loopback); err != nil {
			return nil, err
		}
		return ownFacts(&cfg, n.registry).encode(), nil
	}
	group, err := control.Join(ctx, cfg.Control)
	if err != nil {
		return nil, err
	}
	return whole(n.open(ctx, group, nil, 0))
}

func (n *node) release() error {
	if n.users.Add(-1) > 0 {
		return nil
	}
	n.mu.Lock()
	open := n.registrations
	n.registrations = nil
	n.mu.Unlock()

	var errs []error
	for r := range open {
		errs = append(errs, r.Close())
	}
	if n.registry != nil {
		errs = append(errs, n.registry.Close())
	}
	if n.trace != nil {
		if err := n.trace.Close(); err != nil {
			n.log.Warn("the trace is incomplete", "error", err)
		}
	}
	return errors.Join(errs...)
}
