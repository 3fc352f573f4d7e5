// Package exec runs calls, once they are in order, on connections and on a host's
// shared region. A collective goes through these steps:
//
//  1. The [Journal] numbers it, and folds its signature into the tag that every
//     message and flag of the call carries.
//  2. The first call of a kind and size class gets a plan and a schedule from the
//     planner, and makes the connections that those need (program.go).
//  3. The first call of a length turns the schedule's steps into ops, which have
//     offsets and kernels (resolve.go). A repeated call starts at step 4.
//  4. The run loop takes each tile through the ops (run.go). An op that needs a
//     peer waits for a transfer (wait.go) or a flag (region.go), and then compares
//     the peer's tag with its own.
//  5. It returns once no transport can touch the caller's memory.
//
// A call with uneven blocks first exchanges their lengths, and takes step 3 for each tile
// (uneven.go). The long blocks of an AllToAllV have no schedule (alltoallv.go),
// and nor has a send or a receive (messages.go). A batch, or a scaled call, becomes plain calls
// before step 1 (pack.go). Calls on GPU buffers come by way of [Streams].
package exec

import (
	"context"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// streamFrom is the output, over all the ranks of a region, from which results
// are written past the cache: so much would not stay there anyway. An output that fits
// in a core's own cache is never streamed, which would double the time to get and read it.
const streamFrom, ownCache = 16 << 20, 1 << 20

var (
	copyOnce     = tuning.CopyOnce.On()
	earlyMode    = tuning.EarlyMode.On()
	inlineRepeat = tuning.InlineRepeat.On()
	prefetchSlot = tuning.PrefetchSlot.On()
	streamStores = tuning.StreamStores.On()
	streamToPeer = tuning.StreamToPeer.On()
)

// Executor runs the collectives of one communicator, one at a time.
type Executor struct {
	driver
	Journal Journal

	planner  *plan.Planner
	programs map[programKey]*program
	mapped   *program
	local    localRanks
	space    workspace
	uneven   uneven
	swapper  swapper
	packer   packer
	workerOp workerOp

	current prepared
	kernel  reduce.Kernel // for current to point to

	streams    *Streams
	gpuPlanner *plan.GPUPlanner // nil unless the ranks are on one host, whose GPUs have plans of their own
	shared     atomic.Pointer[sharedGPUs]
	direct     direct
	memories   []memory
	recorded   bool // the journal has the next call already
}

// prepared is the latest call's program and its choices, kept for a repeat.
type prepared struct {
	*program // nil if there is none
	inPlace  bool
	kernel   *reduce.Kernel
	tiles    int

	task     *task // if it is hooked or relayed
	mayShare bool  // the GPUs may run it
	shares   bool  // they do, so it has their staging buffers
	mappable bool  // it may run on the ranks' own buffers
	inline   bool  // it is one tile, in the region's slots alone
}

// New returns an executor that is ready for Attach.
func New(env *Env) *Executor {
	x := &Executor{programs: map[programKey]*program{}}
	x.driver = newDriver(env, &x.Journal)
	x.local.driver = &x.driver
	x.swapper = swapper{driver: &x.driver, space: &x.space}
	x.packer.executor = x
	return x
}

// Attach gives x its plans and, unless it is nil, its host's region.
func (x *Executor) Attach(planner *plan.Planner, region *hostshm.Region) {
	x.planner = planner
	if region != nil {
		ranks, _ := planner.ShmGroup(x.Rank)
		x.local.attach(region, ranks)
		x.gpuPlanner = planner.OnGPUs()
	}
}

// Run runs one collective.
func (x *Executor) Run(ctx context.Context, call *Call) error {
	if call.Scaled || call.Kind() == Batch {
		return x.packer.run(ctx, call)
	}
	x.begin(ctx, call)
	err := x.admit()
	switch {
	case err != nil:
	case x.Trace != nil:
		err = x.traced(call, x.dispatch)
	case x.current.inline && call.Signature == x.Journal.last && call.InPlace == x.current.inPlace:
		x.Journal.repeat()
		err = x.runInline(call)
	default:
		err = x.dispatch(call)
	}
	if err != nil {
		x.Abandoned.Store(true)
		x.quiesce()
	}
	return err
}

func (x *Executor) dispatch(call *Call) error {
	repeated := !x.recorded && x.Journal.record(call.Signature)
	x.recorded = false
	if !repeated || x.current.program == nil || call.InPlace != x.current.inPlace {
		x.current = prepared{}
		if call.Kind().Uneven() {
			return x.runUneven(call)
		}
		p, err := x.program(call.key(call.bytes()))
		if err != nil {
			return err
		}
		x.prepare(p, call)
	}
	if x.current.mayShare {
		if ran, err := x.runOnGPUs(call); ran || err != nil {
			return err
		}
	}
	if x.current.mappable {
		if ran, err := x.runMapped(call); ran || err != nil {
			return err
		}
	}
	return x.run(call)
}

// bypassesCache reports whether a call writes its output, of so many bytes, past the cache.
func (x *Executor) bypassesCache(call *Call, output int) bool {
	// In place, the lines of a reduction's output are in the cache already.
	return streamStores && output > ownCache && output*max(1, len(x.local.ranks)) >= streamFrom && (!call.InPlace || call.Kind().collective() == sched.AllGather)
}

// Rest lets the host's region give back its staging buffers until a call next needs them.
// No call may be running.
func (x *Executor) Rest() {
	x.current = prepared{}
	x.local.region.Rest()
}

// prepare makes p the current program, for calls like this one.
func (x *Executor) prepare(p *program, call *Call) {
	bytes, sharing := call.bytes(), len(x.local.ranks)
	outputs, _ := p.Collective.Segments(x.Size)
	g := geometry{block: bytes, tile: min(bytes, p.Tile), mean: call.op() == reduce.Avg}
	g.stream = x.bypassesCache(call, bytes*outputs)
	t := call.tiledTask()
	if t != nil {
		g.block = t.stride
		g.stream = streamStores // only the GPU will read it
	}

	g.prefetch = prefetchSlot && (!p.Lockstep || !x.Oversubscribed)
	if kernel := reduce.For(call.elem(), call.op()); kernel != nil {
		x.kernel, g.float = kernel.Using(&x.local.mode)
		g.float = g.float && t == nil // a GPU may do the sum that follows a wait
	}

	tiles := 1
	if bytes > p.Tile {
		tiles = (bytes + p.Tile - 1) / p.Tile
		p.resolve(&p.full, g)
	}
	x.space.fit(p, &sched.Tile{Bytes: g.tile}, tiles, sharing)
	g.tile = bytes - (tiles-1)*p.Tile
	p.resolve(&p.last, g)

	x.current = prepared{
		program: p, inPlace: call.InPlace, kernel: &x.kernel, tiles: tiles,
		task: t, mayShare: x.mayRunOnGPUs(call.Signature, p),
		mappable: p.Collective == sched.AllReduce && p.region != nil && sharing == x.Size && bytes >= mapFrom,
		inline:   inlineRepeat && p.Inline && p.region != nil && p.Requests == 0 && t == nil,
	}
}
