package weft

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
	"github.com/weftccl/weft/transport/ncclnet"
	"github.com/weftccl/weft/transport/shm"
	"github.com/weftccl/weft/transport/socket"
)

// Join meets the job's other ranks, and returns once all have come. ctx bounds
// start-up only. If cfg.Store is an io.Closer, Join closes it before it returns.
func Join(ctx context.Context, cfg Config) (*Comm, error) {
	return enter(ctx, "Join", cfg, func() (*engine.Comm, error) {
		if cfg.Replacement {
			if c, err := cfg.join(ctx, true); !errors.Is(err, control.ErrStarting) {
				return c, err
			}
		}
		c, err := cfg.join(ctx, false)
		if err != nil && cfg.Size == 1 && !cfg.control().Alone() {
			// Only growing needs a secret and a network. Any other error comes again.
			cfg.logger().Info("this job of one rank does not listen, and cannot grow", "rank", 0, "cause", err)
			alone := cfg
			alone.Addr, alone.Store = "", nil
			return alone.join(ctx, false)
		}
		return c, err
	})
}

// JoinRunning waits until a running job lets this process in with [Comm.Grow], and
// returns the communicator that the members get. It ignores cfg.Rank and cfg.Size,
// and needs the job's secret and settings. It finds the job through cfg.Store, or
// else at cfg.Addr: the port of the rendezvous on any member's host, or any member's
// [Comm.Addr]. Like Join, it closes the store.
func JoinRunning(ctx context.Context, cfg Config) (*Comm, error) {
	cfg.Replacement = false // it has no rank to fall back on
	return enter(ctx, "JoinRunning", cfg, func() (*engine.Comm, error) { return cfg.join(ctx, true) })
}

func enter(ctx context.Context, call string, cfg Config, join func() (*engine.Comm, error)) (*Comm, error) {
	if ctx == nil {
		return nil, &ArgumentError{Call: call, Err: errNoContext}
	}
	if store, ok := cfg.Store.(io.Closer); ok {
		defer func() { _ = store.Close() }() // it has served its purpose either way
	}
	c, err := join()
	if wrong, ok := errors.AsType[*ArgumentError](err); ok && wrong.Call == "" {
		wrong.Call = call
	}
	if err != nil {
		return nil, cfg.explain(err)
	}
	comm := &Comm{c}
	if err := cfg.savePlan(comm); err != nil {
		comm.Abort(err)
		_ = comm.Close() // err says more
		return nil, err
	}
	return comm, nil
}

// join goes through these steps:
//
//  1. Settings: check them, and find this rank's place in its host.
//  2. Transports: open them, and the trace.
//  3. Rendezvous: meet the other ranks, and learn where each one runs.
//  4. Plan: derive from that, and from a measurement of the network, plans that every rank gets alike.
//  5. Engine: share memory within each host. Connections are made on first use.
//
// A newcomer takes the last three together with the members' Grow.
func (c Config) join(ctx context.Context, newcomer bool) (*engine.Comm, error) {
	// 1. Settings.
	if c.Size == 0 && c.Addr == "" && c.Store == nil {
		c.Size = 1
	}
	var id atomic.Pointer[int]
	if newcomer {
		c.Log = slog.New(newcomerLog{c.logger().Handler(), &id})
	} else {
		c.Log = c.logger().With("rank", c.Rank)
	}
	job := c.control()
	job.Newcomer, job.Replacement = newcomer, newcomer && c.Replacement
	if err := job.CheckPlace(); err != nil {
		return nil, &ArgumentError{Err: err}
	}
	if err := errors.Join(ctx.Err(), job.Complete(), c.checkSettings()); err != nil {
		return nil, err
	}
	if err := findToken(&job); err != nil {
		return nil, err
	}
	placement, err := c.placement()
	if err != nil {
		return nil, err
	}

	// 2. Transports. A rank that fails here still goes to the rendezvous, to tell the others.
	node := &engine.Node{
		Log: c.Log, Timeout: job.Timeout, CPUs: placement.CPUs,
		Transports: strings.Join(c.Transports, ","), Algo: c.Algo, Reproducible: c.Reproducible, Workers: c.Workers,
		GPUPaths: plan.GPUOptions{P2PDisable: c.P2PDisable, GDRLevel: c.NetGDRLevel},
	}
	defer func() { _ = node.Release() }() // it closes something only when Join fails, with a better error
	defer job.ReservePort()()
	if newcomer {
		job.LocalErr = c.traceError(trace.Prepare(c.TraceDir))
	} else {
		node.Trace, job.LocalErr = c.openTrace(c.Rank, job.Host)
	}
	if job.LocalErr == nil {
		node.Registry, job.LocalErr = c.openRegistry(ctx, placement, job)
	}
	if job.LocalErr == nil {
		intro := placement.Describe(c.HostID, node.Registry)
		job.Info, node.Hardware = intro.Encode(), intro.Hardware
	}
	job.LocalErr = c.given.Explain(job.LocalErr)

	// 3. Rendezvous.
	if newcomer {
		return node.JoinRunning(ctx, job, func(given int) *trace.Writer {
			id.Store(&given)
			c.Log.Info("joined a running job")
			w, err := c.openTrace(given, job.Host)
			if err != nil {
				c.Log.Warn("this member goes without a trace", "err", err)
			}
			return w
		})
	}
	group, err := control.Join(ctx, job)
	if err != nil {
		return nil, err
	}

	// 4. Plan.
	layout, err := node.Plan(ctx, group)
	if err == nil && !c.NoMeasure {
		layout, err = node.Measure(ctx, group, layout, job.OnLoopback())
	}
	if err != nil {
		return nil, errors.Join(err, group.Close())
	}

	// 5. Engine.
	return node.Open(ctx, group, layout)
}

// control returns the part of c that the control plane needs.
func (c *Config) control() control.Config {
	host, _ := os.Hostname()
	if c.HostID != "" && c.HostID != host {
		host += " (" + c.HostID + ")"
	}
	return control.Config{
		Rank: c.Rank, Size: c.Size, Addr: c.Addr, Token: c.Token, JobID: c.JobID, Findable: c.Addr != "" || c.Store != nil,
		Store: launch.Network{Ifname: c.SocketIfname, PortRange: c.PortRange}.Confine(c.Store),
		Host:  host, Ifname: c.SocketIfname, PortRange: c.PortRange, Log: c.Log,
		Timeout: c.Timeout, PeerTimeout: c.PeerTimeout,
		Settings: map[string]string{
			"WEFT_ALGO":         c.Algo,
			"WEFT_ENCRYPT":      c.Encrypt.String(),
			"WEFT_REPRODUCIBLE": strconv.FormatBool(c.Reproducible),
			"WEFT_MEASURE":      strconv.FormatBool(!c.NoMeasure),
			"planner version":   plan.Digest,
		},
	}
}

func (c *Config) openTrace(id int, host string) (*trace.Writer, error) {
	if c.TraceDir == "" {
		return nil, nil
	}
	w, err := trace.Open(c.TraceDir, id, host)
	return w, c.traceError(err)
}

func (c *Config) traceError(err error) error {
	if err == nil {
		return nil
	}
	return &transport.SettingError{Name: "WEFT_TRACE", Value: c.TraceDir, Err: err}
}

var findPlace = place.Find // tests claim more cores than they have

func (c *Config) placement() (*place.Placement, error) {
	return findPlace(place.Options{TopoFile: c.TopoFile, Device: c.Device, Location: c.Location, Log: c.logger()})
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
	registry, err := c.openRegistry(ctx, placement, control.Config{Addr: c.Addr})
	return registry, c.explain(err)
}

func (c *Config) openRegistry(ctx context.Context, placement *place.Placement, job control.Config) (*transport.Registry, error) {
	candidates := slices.Concat(
		[]transport.Transport{shm.New()}, c.Plugins, transport.Registered(),
		[]transport.Transport{
			ncclnet.New(c.NetPlugin),
			ib.New(c.IB),
			socket.New(socket.Options{Ifname: c.SocketIfname, PortRange: c.PortRange, Toward: job.Toward(ctx), Workers: c.Workers}),
		})
	env := transport.Env{Log: c.logger(), Loopback: job.OnLoopback(), Encrypt: c.Encrypt, PeerTimeout: c.PeerTimeout, Place: placement.Rate}
	return transport.Open(ctx, env, candidates, c.Transports)
}
