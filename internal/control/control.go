// Package control is a job's control plane: it starts the job, carries the
// messages that set up data connections, and works out who is at fault when a
// call cannot finish.
//
// All groups that descend from one Join share one mesh node, and one lock. An
// exported method takes that lock; any other needs it, unless it says otherwise.
package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

// The timeouts that a zero in Config stands for.
const (
	DefaultTimeout     = rendezvous.DefaultTimeout
	DefaultPeerTimeout = rendezvous.DefaultPeerTimeout
)

// Config describes one rank.
type Config = rendezvous.Config

// Store is a key-value store that all ranks share.
type Store = rendezvous.Store

// ErrStarting tells a Config.Replacement to Join, since the others still wait for its rank.
var ErrStarting = rendezvous.ErrStarting

type networkKey struct{}

// WithNetwork makes a Join use network in place of TCP. It travels in the context
// so that a test can reach it through the public API.
func WithNetwork(ctx context.Context, network mesh.Network) context.Context {
	return context.WithValue(ctx, networkKey{}, network)
}

// Engine is what a group needs from the code that runs its calls. No method may
// block. Call and Progress run under the group's lock, and must not use the group.
type Engine interface {
	// Call describes a recent collective, numbered from 1. Equal calls, and only
	// those, have equal texts.
	Call(seq uint64) (text string, ok bool)

	// Progress returns how many collectives have been started, and which ranks
	// a stalled one waits on.
	Progress() (started uint64, waitingOn []int)

	// Incoming says that peer has written to a stream not yet opened here. It runs
	// on a goroutine of its own.
	Incoming(peer, id int)
}

func complete(ctx context.Context, cfg *Config) error {
	if network, ok := ctx.Value(networkKey{}).(mesh.Network); ok {
		cfg.Network = network
	}
	return cfg.Complete()
}

// Join waits for all ranks, and returns the group of them all.
func Join(ctx context.Context, cfg Config) (_ *Group, err error) {
	defer func() {
		if ended := ctx.Err(); err != nil && ended != nil && !errors.Is(err, ended) {
			// The end of another rank's context can be reported just as this one's comes.
			err = fmt.Errorf("%w (here too: %w)", err, ended)
		}
	}()
	if err := complete(ctx, &cfg); err != nil {
		return nil, err
	}
	met, err := rendezvous.Meet(ctx, cfg)
	if err != nil {
		return nil, err
	}
	g := startJob(cfg, met)
	if met.Unreachable != nil {
		defer context.AfterFunc(met.Unreachable, func() { g.Fail(context.Cause(met.Unreachable)) })()
	}
	if _, err := g.Exchange(ctx, nil); err != nil {
		_ = g.Close()
		return nil, err
	}
	return g, nil
}
