package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/control/rendezvous"
	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
	"github.com/weftccl/weft/transport/ncclnet"
	"github.com/weftccl/weft/transport/shm"
	"github.com/weftccl/weft/transport/socket"
)

// Join meets the job's other ranks, and returns once all have come. ctx bounds
// start-up only. If cfg.Store is an io.Closer, Join closes it before it returns.
func Join(ctx context.Context, cfg Config) (*Comm, error) {
	if ctx == nil {
		return nil, fmt.Errorf("weft: Join: %w", errNoContext)
	}
	if store, ok := cfg.Store.(io.Closer); ok {
		defer func() { _ = store.Close() }() // it has served its purpose either way
	}
	c, err := cfg.join(ctx)
	if err != nil {
		return nil, cfg.explain(err)
	}
	return &Comm{c}, nil
}

func (c Config) join(ctx context.Context) (*engine.Comm, error) {
	if c.Size == 0 && c.Addr == "" && c.Store == nil {
		c.Size = 1
	}
	if err := errors.Join(ctx.Err(), c.checkJob(), c.checkSettings()); err != nil {
		return nil, err
	}
	c.Log = c.logger().With("rank", c.Rank)
	placement, err := c.placement()
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	if c.HostID != "" && c.HostID != host {
		host += " (" + c.HostID + ")"
	}
	return engine.Join(ctx, engine.Config{
		Control: control.Config{
			Rank: c.Rank, Size: c.Size, Addr: c.Addr, Store: c.Store, Token: c.Token,
			Host: host, Ifname: c.SocketIfname, PortRange: c.PortRange, Log: c.Log,
			Timeout: cmp.Or(c.Timeout, control.DefaultTimeout), PeerTimeout: c.PeerTimeout,
			Settings: map[string]string{
				"WEFT_ALGO":         c.Algo,
				"WEFT_REPRODUCIBLE": strconv.FormatBool(c.Reproducible),
				"schedule version":  strconv.Itoa(sched.Version),
			},
		},
		Placement:    placement,
		OpenRegistry: func(loopback bool) (*transport.Registry, error) { return c.openRegistry(ctx, placement, loopback) },
		Transports:   strings.Join(c.Transports, ","),
		HostID:       c.HostID, Algo: c.Algo, Reproducible: c.Reproducible, TraceDir: c.TraceDir,
	})
}

func (c *Config) checkJob() error {
	switch {
	case c.Size < 1:
		return fmt.Errorf("Config.Size is %d; set it to the number of ranks", c.Size)
	case c.Rank < 0 || c.Rank >= c.Size:
		return fmt.Errorf("Config.Rank is %d, but a job of %d has ranks 0 to %d", c.Rank, c.Size, c.Size-1)
	case c.Size > 1 && c.Addr == "" && c.Store == nil:
		return fmt.Errorf("a job of %d ranks needs a place to meet; set Config.Addr or Config.Store", c.Size)
	}
	return nil
}

func (c *Config) placement() (*place.Placement, error) {
	return place.Find(place.Options{TopoFile: c.TopoFile, Device: c.Device, Log: c.logger()})
}

// OpenRegistry opens the transports as Join would, without joining a job: for one
// of several hosts, unless Addr is a loopback address. Its Report says what is
// used, and why not the rest. The caller closes it.
func (c Config) OpenRegistry(ctx context.Context) (*transport.Registry, error) {
	if err := c.checkSettings(); err != nil {
		return nil, c.explain(err)
	}
	placement, err := c.placement()
	if err != nil {
		return nil, c.explain(err)
	}
	registry, err := c.openRegistry(ctx, placement, rendezvous.OnLoopback(c.Addr))
	return registry, c.explain(err)
}

func (c *Config) openRegistry(ctx context.Context, placement *place.Placement, loopback bool) (*transport.Registry, error) {
	candidates := slices.Concat(
		[]transport.Transport{shm.New()}, c.Plugins, transport.Registered(),
		[]transport.Transport{
			ncclnet.New(c.NetPlugin),
			ib.New(c.IB),
			socket.New(socket.Options{Ifname: c.SocketIfname, PortRange: c.PortRange}),
		})
	return transport.Open(ctx, transport.Env{Log: c.logger(), Loopback: loopback, Place: placement.Rate}, candidates, c.Transports)
}
