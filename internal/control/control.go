// Package control is a job's control plane: it starts the job, carries the
// small talk that sets up data connections, and works out who is at fault when
// a call cannot finish.
//
// All groups that descend from one Join share one mesh node. A failure is found
// by a few ranks, and flooded to the rest of its group along the overlay.
package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/weftccl/weft/internal/base/errs"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

// The timeouts that a zero in Config stands for.
const (
	DefaultTimeout     = 30 * time.Minute
	DefaultPeerTimeout = 30 * time.Second
)

// Store is a key-value store that all ranks share. Get waits for its key.
type Store = rendezvous.Store

// Config describes one rank.
type Config struct {
	Rank, Size int

	// Addr is where rank 0 listens, as host:port. With a Store it only hints at
	// the route, and at whether the job stays on loopback.
	Addr  string
	Store Store

	Token, Host, Ifname, PortRange string

	// Timeout bounds the wait for a late rank, and PeerTimeout for a silent one.
	Timeout, PeerTimeout time.Duration

	// Settings must be equal on all ranks. A missing one equals an empty one.
	Settings map[string]string

	// Facts is called once, for a few bytes that every rank will hold. Its error
	// fails Join on every rank.
	Facts func(loopback bool) ([]byte, error)

	Log *slog.Logger
}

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
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	ports, err := netif.ParsePortRange(cfg.PortRange)
	if err != nil {
		return nil, err
	}
	if cfg.Size == 1 {
		return joinAlone(cfg)
	}
	network, ok := ctx.Value(networkKey{}).(mesh.Network)
	if !ok {
		network = mesh.TCP{Ifname: cfg.Ifname, Ports: ports}
	}
	meeting, err := rendezvous.Meet(ctx, rendezvous.Config{
		Rank: cfg.Rank, Size: cfg.Size, Addr: cfg.Addr, Store: cfg.Store, Token: cfg.Token, Host: cfg.Host,
		Settings: cfg.Settings, Facts: cfg.Facts, Network: network,
		Timeout: cfg.Timeout, PeerTimeout: cfg.PeerTimeout, Log: cfg.Log,
	})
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
	facts, err := cfg.Facts(true)
	if err != nil {
		return nil, err
	}
	table, err := mesh.ParseTable(mesh.EncodeTable([]mesh.Peer{{Host: cfg.Host, Facts: facts}}))
	if err != nil {
		return nil, err
	}
	return newJob(cfg, nil, table, secure.NewKey()).world(), nil
}

func (c *Config) complete() error {
	switch {
	case c.Size < 1 || c.Size > rendezvous.MaxSize:
		return fmt.Errorf("the world size is %d; it must be from 1 to %d", c.Size, rendezvous.MaxSize)
	case c.Rank < 0 || c.Rank >= c.Size:
		return fmt.Errorf("the rank is %d; with world size %d it must be from 0 to %d", c.Rank, c.Size, c.Size-1)
	case c.Size > 1 && c.Addr == "" && c.Store == nil:
		return fmt.Errorf("%d ranks need a rendezvous address (MASTER_ADDR and MASTER_PORT) or a store", c.Size)
	case c.Timeout < 0 || c.PeerTimeout < 0:
		return fmt.Errorf("the timeout is %v and the peer timeout is %v; neither may be negative", c.Timeout, c.PeerTimeout)
	}
	const forever = 100 * 365 * 24 * time.Hour // leaves room to add to it
	c.Timeout = min(cmp.Or(c.Timeout, DefaultTimeout), forever)
	c.PeerTimeout = min(cmp.Or(c.PeerTimeout, DefaultPeerTimeout), forever)
	c.Log = cmp.Or(c.Log, slog.Default())
	if c.Host == "" {
		name, _ := os.Hostname()
		c.Host = cmp.Or(name, "localhost")
	}
	if c.Facts == nil {
		c.Facts = func(bool) ([]byte, error) { return nil, nil }
	}
	return nil
}
