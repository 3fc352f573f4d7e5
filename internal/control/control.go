// Package control is a job's control plane: it starts the job, carries the
// small talk that sets up data connections, and works out who is at fault when
// a call cannot finish.
//
// All groups that descend from one Join share one mesh node. A failure is found
// by a few ranks, and flooded to the rest of its group along the overlay.
package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
	"github.com/weftccl/weft/internal/host/secure"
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

type networkKey struct{}

// WithNetwork makes a Join use network in place of TCP. It travels in the context
// so that a test can reach it through the public API.
func WithNetwork(ctx context.Context, network mesh.Network) context.Context {
	return context.WithValue(ctx, networkKey{}, network)
}

// Engine is what a group needs from the code that runs its calls. No method may
// block. Each is called on a goroutine of the group's with no lock held, but for
// Call and Progress, which Mismatch and Close also call.
type Engine interface {
	// Call describes a recent collective, numbered from 1. Equal calls, and only
	// those, have equal texts.
	Call(seq uint64) (text string, ok bool)

	// Progress returns how many collectives have been started, and which ranks
	// a stalled one waits on.
	Progress() (started uint64, waitingOn []int)

	// Incoming says that peer has written to a stream not yet opened here.
	Incoming(peer, lane int)
}

// Join waits for all ranks, and returns the group of them all.
func Join(ctx context.Context, cfg Config) (*Group, error) {
	g, err := join(ctx, cfg)
	if ended := ctx.Err(); err != nil && ended != nil && !errors.Is(err, ended) {
		// News of another rank's context can arrive just as this one's ends.
		err = fmt.Errorf("%w (here too: %w)", err, ended)
	}
	return g, err
}

func join(ctx context.Context, cfg Config) (*Group, error) {
	if network, ok := ctx.Value(networkKey{}).(mesh.Network); ok {
		cfg.Network = network
	}
	if err := cfg.Complete(); err != nil {
		return nil, err
	}
	if cfg.Facts != nil {
		defer cfg.ReservePort()()
		cfg.Info, cfg.LocalErr = cfg.Facts(cfg.OnLoopback())
	}
	if cfg.Size == 1 {
		return joinAlone(cfg)
	}
	meeting, err := rendezvous.Meet(ctx, cfg)
	if f, ok := err.(*rendezvous.Failure); ok && f.Rank >= 0 { //nolint:errorlint // a wrapped one keeps its wrapper
		return nil, &errs.RankError{Rank: f.Rank, Host: f.Host, Cause: errors.New(f.Text)}
	}
	if err != nil {
		return nil, err
	}
	g := newJob(cfg, meeting.Node, meeting.Table, meeting.Key).world()
	_, err = g.Exchange(ctx, nil)
	meeting.Finish()
	if err != nil {
		_ = g.Close()
		return nil, err
	}
	meeting.Node.Settle()
	return g, nil
}

func joinAlone(cfg Config) (*Group, error) {
	if cfg.LocalErr != nil {
		return nil, cfg.LocalErr
	}
	table, err := mesh.ParseTable(mesh.EncodeTable([]mesh.Peer{{Host: cfg.Host, Facts: cfg.Info}}))
	if err != nil {
		return nil, err
	}
	return newJob(cfg, nil, table, secure.NewKey()).world(), nil
}
