package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// Open makes a job's first communicator, and takes over its group.
func (n *Node) Open(ctx context.Context, group *control.Group, layout Layout) (*Comm, error) {
	c, err := n.open(ctx, group, layout, origin{})
	if err == nil && n.Algo != "" && !c.planner.Runs(n.Algo) {
		err = &errs.SettingError{Name: "WEFT_ALGO", Value: n.Algo, Err: errors.New(
			"this job cannot use it: the shared algorithms need all ranks on one host with shm, the host- ones need " +
				"several hosts with shm, and WEFT_REPRODUCIBLE needs direct, star, shared, shared-star, shared-split or host-chain")}
	}
	return closeOnError(c, err)
}

// origin is what a communicator comes of.
type origin struct {
	parent  *Comm // if it is split or shrunk
	id      uint64
	growing intent
}

// open makes a communicator of a group, which it takes over. All the group's
// members call it. With an error, the result is good only for Shrink and Close.
func (n *Node) open(ctx context.Context, group *control.Group, layout Layout, from origin) (*Comm, error) {
	n.holders.Add(1)
	rank, parent := group.Rank(), from.parent
	c := &Comm{node: n, group: group, layout: &layout, env: exec.Env{
		Rank: rank, Size: group.Size(), Group: group, Timeout: n.Timeout, Log: n.Log, Trace: n.Trace, ID: from.id,
		Links:          link.NewTable(rank, dialer{group, n.Registry, &layout}),
		Oversubscribed: layout.planner.Oversubscribed(),
	}}
	if parent == nil {
		c.env.SharesRuntime = layout.planner.SharesProcess(rank) || runtime.GOMAXPROCS(0) == 1
		n.Log.Debug("chose how to wait", "yields_to_goroutines", c.env.SharesRuntime)
		c.env.Workers = exec.Workers{Pool: &n.workers, Threads: cmp.Or(n.Workers, 1+spareCores(layout.planner, rank))}
		c.env.Throttled = n.throttled(layout.planner, group)
		c.env.PreferredCPU, c.env.SameCore = layout.planner.PreferredCPU(rank, n.CPUs)
	} else { // the ranks that are not members still take up cores
		c.env.SharesRuntime = parent.env.SharesRuntime
		c.env.Workers = parent.env.Workers
		c.env.Throttled = parent.env.Throttled
		c.env.PreferredCPU = parent.env.PreferredCPU
	}
	c.executor = exec.New(&c.env)
	c.messages = exec.NewMessages(&c.env)
	c.collectives = queue{run: c.executor.RunQueued, rest: c.env.YieldUntil, abandon: c.env.Abandon, waits: &c.messages.Waits}
	group.Attach(controlCallbacks{&c.executor.Journal, c})

	var err error
	c.growing, err = comparePlans(ctx, group, layout.planner, from.growing)
	if err == nil {
		c.region, err = n.shareMemory(ctx, group, &layout)
	}
	c.planner = layout.planner
	c.executor.Attach(c.planner, c.region)
	c.streams = exec.NewStreams(c.executor, c.messages, c.streamHooks())
	if c.region != nil {
		regions.watch(c)
	}
	if err != nil && ctx.Err() != nil {
		group.Abort(err)
	}
	group.Opened()
	return c, err
}

func closeOnError(c *Comm, err error) (*Comm, error) {
	if err != nil && c != nil {
		c.discard()
		return nil, err
	}
	return c, err
}

// discard closes a communicator that no caller has had.
func (c *Comm) discard() {
	c.env.Abandoned.Store(true)
	_ = c.Close() // why it is discarded says more
}

// dialer connects two members by the best transport that both have, on the ports
// that the plan gives.
type dialer struct {
	group    *control.Group
	registry *transport.Registry
	layout   *Layout // final before any member connects
}

func (d dialer) Side(peer int, kind link.Kind) io.ReadWriteCloser {
	return d.group.Stream(peer, int(kind))
}

func (d dialer) Connect(ctx context.Context, peer int, kind link.Kind, side io.ReadWriter) (transport.Conn, transport.Choice, error) {
	rank, planner := d.group.Rank(), d.layout.planner
	if kind.Channel() >= planner.Channels() {
		return nil, transport.Choice{}, fmt.Errorf("the plan has no channel %d", kind.Channel())
	}
	return d.registry.Connect(ctx, transport.Link{
		Side: side, First: rank < peer,
		Key:      d.group.Key(fmt.Sprintf("link %d %d %d", min(rank, peer), max(rank, peer), kind)),
		Peer:     fmt.Sprintf("rank %d on %s%s", peer, d.group.Host(peer), errs.Member(peer, d.group.ID(peer))),
		SameHost: planner.SameHost(rank, peer),
		Devices:  d.devices(planner.Transport(rank), planner.Ports(rank, peer, kind.Channel())),
		Workers:  planner.Workers(rank, peer, kind.Channel(), spareCores(planner, rank)),

		Oversubscribed: planner.Oversubscribed(),
	})
}

// devices finds a plan's ports among those of a transport.
func (d dialer) devices(transportName string, ports []plan.Port) []transport.Device {
	endpoint := d.registry.Endpoint(transportName)
	if endpoint == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(endpoint.Devices()), func(device transport.Device) bool {
		return !slices.ContainsFunc(ports, func(p plan.Port) bool { return p.Name == device.Name && p.Number == device.Port })
	})
}
