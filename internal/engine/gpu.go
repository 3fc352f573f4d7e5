package engine

import (
	"context"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
)

// Enqueue puts calls on GPU buffers on their stream, as one batch. It reorders the slice.
func (c *Comm) Enqueue(ctx context.Context, stream uintptr, calls []exec.Call) error {
	if ctx.Err() != nil {
		c.env.Abandoned.Store(true)
		return c.env.Abandon(ctx, calls[0].Signature)
	}
	return c.streams.Enqueue(ctx, context.Background(), cuda.Stream(stream), calls, nil)
}

// StartOnStream is Enqueue for a caller who wants to hear of the calls' end.
func (c *Comm) StartOnStream(ctx context.Context, stream uintptr, calls []exec.Call) *Request {
	outcome := exec.NewOutcome()
	if err := c.streams.Enqueue(ctx, ctx, cuda.Stream(stream), calls, outcome); err != nil {
		return Failed(err)
	}
	return &Request{outcome: outcome}
}

// followGraphs keeps a call on host buffers from passing one in a CUDA graph that has been launched.
func (c *Comm) followGraphs(ctx context.Context, call *exec.Call) error {
	if !c.streams.HasGraphs() {
		return nil
	}
	return c.streams.AwaitGraphs(ctx, call)
}

// SharesGPU reports whether ranks of this host run their long calls on one GPU.
func (c *Comm) SharesGPU() bool { return c.streams.SharesGPU() }

// StreamErr returns the error of the first call on a stream that failed.
func (c *Comm) StreamErr() error { return c.streams.Err() }

func (c *Comm) streamHooks() exec.StreamHooks {
	return exec.StreamHooks{
		Queue: c.collectives.pushTask, Borrow: c.collectives.borrow, Direct: c.openDirect,
		Between: func(busID, peerBusID string) plan.GPUPath {
			var g *graph.Graph
			if c.node.Hardware != nil {
				g = c.node.Hardware.Graph
			}
			return c.node.GPUPaths.Between(g, busID, peerBusID)
		},
	}
}

// openDirect tries GPUDirect RDMA, where the graph and the settings favour it.
func (c *Comm) openDirect(d *device.Device) *device.Direct {
	if c.planner.OneRegion() || c.Size() == 1 {
		return nil
	}
	const staged = "this GPU's traffic will be staged in pinned memory"
	name := c.planner.Transport(c.Rank())
	path := c.node.GPUPaths.ToNetwork(c.node.Hardware, d.Info.BusID, nil)
	endpoint := c.node.Registry.Endpoint(name)
	if path.Kind != plan.GPUDirect || endpoint == nil {
		c.node.Log.Info(staged, "why", path.Why)
		return nil
	}
	direct, err := d.OpenDirect(endpoint, nil)
	if err != nil {
		c.node.Log.Warn(staged, "transport", name, "cause", err)
		return nil
	}
	c.node.Log.Info("the adapters reach this GPU's memory", "transport", name, "why", path.Why)
	return direct
}
