package exec

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// The GPUs of a host run a long call's local steps through staging buffers of their own; on one
// host, in longer tiles too. A rank has enqueued its part before it can know the others' memory, so
// every rank first tells its own. Unless all have theirs on GPUs, they then use the pinned version
// of those buffers. The first such call sets them up.

// memory is a rank's in one call, as a bit.
type memory uint32

const (
	hostMemory memory = 1 << iota
	stagedMemory
	gpuMemory
	connecting
	needsPinned // beside gpuMemory: its adapter does not reach the GPU
)

// sharedGPUs is what the first call found. It never changes.
type sharedGPUs struct {
	staging *device.Staging // nil if the GPUs cannot run calls
	detach  func()
	oneGPU  bool // serves two or more of the ranks

	// All the ranks' callers waited for the set-up, so no call was enqueued without knowing it.
	known bool
	from  int
}

func (x *Executor) isLong(s Signature) bool {
	return x.local.region != nil && s.Kind() < Kind(sched.Barrier) && x.span(s) >= plan.OnOwnGPUsFrom
}

// mayRunOnGPUs reports whether the ranks tell each other their memory for a call, whose program on the host is p.
func (x *Executor) mayRunOnGPUs(s Signature, p *program) bool {
	span, collective := x.span(s), sched.Collective(s.Kind())
	switch shared := x.shared.Load(); {
	case !x.isLong(s), shared != nil && shared.staging == nil:
		return false
	case x.gpuPlanner != nil && !x.gpuPlanner.Runs(collective):
		return false
	case x.gpuPlanner == nil && (!p.Hierarchical() || device.StagingBytes(x.planner.Geometry(x.Rank)) > device.MostStaging):
		return false
	case shared != nil && shared.known:
		return span >= shared.from
	}
	// Asking would keep a root from running ahead, in jobs that have no GPU too.
	return span >= plan.OnGPUsFrom && !collective.Rooted()
}

func (x *Executor) memory(call *Call) memory {
	switch t := call.task; {
	case t == nil:
		return hostMemory
	case t.connects:
		return connecting
	case t.shares && t.homed && (x.gpuPlanner != nil || allCarryGPU(x.current.links)):
		return gpuMemory
	case t.shares:
		return gpuMemory | needsPinned
	case t.hooked && x.gpuPlanner != nil: // its window is cut for the host's tiles
		return stagedMemory
	}
	return hostMemory
}

// runOnGPUs runs a call through the GPUs' staging buffers, if any rank has enqueued it so.
func (x *Executor) runOnGPUs(call *Call) (ran bool, err error) {
	all, err := x.tellMemory(call)
	if err == nil && all&connecting != 0 {
		if err = x.connect(nil, false); err == nil && x.mayRunOnGPUs(call.Signature, x.current.program) {
			all, err = x.tellMemory(call)
		}
		x.prepare(x.current.program, call)
	}
	shared := x.shared.Load()
	if err != nil || all&gpuMemory == 0 || shared == nil || shared.staging == nil {
		return false, err
	}
	defer func() { x.current = prepared{} }()
	if x.gpuPlanner != nil {
		key := call.key(call.bytes())
		key.onGPUs = true
		p, err := x.program(key)
		if err != nil {
			return false, err
		}
		x.prepare(p, call)
	}
	x.current.shares = true
	t := call.task
	if t == nil || !t.shares {
		if err := x.run(call); err != nil {
			return true, err
		}
		return true, x.endShared()
	}
	t.version, t.path = device.InPinnedMemory, x.streams.paths[plan.Pinned]
	if all == gpuMemory && shared.staging.Peers() {
		t.version, t.path = device.InPeerMemory, x.streams.paths[plan.Peer]
		if x.gpuPlanner == nil {
			t.path = x.streams.paths[plan.GPUDirect]
		}
	}
	return true, x.run(call)
}

func (x *Executor) tellMemory(call *Call) (all memory, err error) {
	own := x.memory(call)
	x.memories, err = tell(&x.local, own, x.memories[:0])
	for localRank, theirs := range x.memories {
		all |= theirs
		if (own|theirs)&stagedMemory != 0 && (own|theirs)&(gpuMemory|connecting) != 0 {
			describe := map[bool]string{true: " from a graph that was captured before the GPUs were connected", false: " after that"}
			return 0, x.disagree(x.local.ranks[localRank], call.String()+describe[own == stagedMemory], call.String()+describe[own != stagedMemory])
		}
	}
	return all, err
}

// connectTask begins a call, and stops after the set-up. Its caller is waiting, and has
// enqueued nothing behind it, so this thread may call CUDA.
func (x *Executor) connectTask(t *task) error {
	if err := cmp.Or(x.streams.Err(), x.admit()); err != nil || x.shared.Load() != nil {
		return err
	}
	x.Journal.record(t.call.Signature)
	x.recorded = true
	all, err := x.tellMemory(&t.call)
	if err != nil {
		return err
	}
	d := x.streams.device.Load()
	if err := d.Enter(); err != nil {
		return x.giveUp(err)
	}
	defer d.Leave()
	return x.connect(d, all == connecting)
}

// gpuOffer is what a rank tells the others in the set-up.
type gpuOffer struct {
	offset int64 // of the shared memory, from local rank 0
	uuid   [16]byte
	busID  [16]byte
}

// connect sets up the staging buffers, and proves the best path to them by trying it. d is nil on
// a rank with host buffers.
func (x *Executor) connect(d *device.Device, allHaveGPUs bool) (err error) {
	region := x.local.region
	staging := &device.Staging{Geometry: x.planner.Geometry(x.Rank), LocalRank: region.LocalRank}
	staging.Span = staging.Geometry.StagingBytes
	shared := &sharedGPUs{known: allHaveGPUs, from: plan.OnGPUsFrom, detach: func() {}}
	if x.gpuPlanner != nil {
		staging.Geometry = x.gpuPlanner.Layout.Region
		staging.Span = staging.Share()
	}
	defer x.shared.Store(shared)
	bytes := device.StagingBytes(staging.Geometry)

	var offer gpuOffer
	var failure error
	if region.LocalRank == 0 {
		offer.offset, failure = region.Arena.Reserve(bytes)
	}
	if d != nil {
		offer.uuid = d.Info.UUID
		copy(offer.busID[:], d.Info.BusID)
	}
	offers, err := tell(&x.local, offer, nil)
	if err != nil {
		return err
	}
	shareAGPU := false
	for i, a := range offers {
		shareAGPU = shareAGPU || a.busID != [16]byte{} && slices.ContainsFunc(offers[:i], func(b gpuOffer) bool { return a.uuid == b.uuid })
	}
	shared.oneGPU = shareAGPU
	switch {
	case shareAGPU && x.gpuPlanner == nil: // the GPU would change hands at every step of the short tiles
		return nil
	case !shareAGPU && x.gpuPlanner != nil:
		shared.from = plan.OnOwnGPUsFrom
	}
	if failure == nil {
		staging.Host, shared.detach, failure = region.Arena.Attach(offers[0].offset, bytes)
	}
	if failure == nil && d != nil {
		failure = staging.ProvePinned(d)
	}
	if ok, err := x.agree(failure, "the GPUs cannot share pinned memory, so the host will run their calls, which is slower"); !ok {
		return err
	}
	shared.staging = staging
	if !allHaveGPUs {
		return nil
	}
	return x.connectPeers(d, staging, offers)
}

func (x *Executor) connectPeers(d *device.Device, staging *device.Staging, offers []gpuOffer) error {
	const slower = "the GPUs cannot reach each other's memory, so they will use the host's, which is slower"
	var failure error
	for localRank, offer := range offers {
		if why := x.streams.noPeerAccess(d, offer); why != "" && localRank != staging.LocalRank {
			x.Log.Info("this GPU will reach its peers through pinned memory", "peer", x.local.ranks[localRank], "why", why)
			failure = errNotTried
		}
	}
	if x.gpuPlanner == nil && x.direct.memory == nil { // messages leave from the staging buffers
		failure = errNotTried
	}
	if ok, err := x.agree(failure, slower); !ok {
		return err
	}
	var own uintptr
	var handle cuda.Handle
	if x.gpuPlanner == nil {
		own = x.direct.memory.Staging.Address
	} else {
		own, failure = d.Own(staging.OwnBytes())
	}
	if failure == nil {
		handle, failure = d.Export(own)
	}
	if ok, err := x.agree(failure, slower); !ok {
		return err
	}
	handles, err := tell(&x.local, handle, nil)
	if err != nil {
		return err
	}
	shares, failure := staging.Reach(d, own, handles)
	if ok, err := x.agree(failure, slower); !ok {
		return err
	}
	ok, err := x.agree(staging.ProvePeers(d, shares), slower)
	if ok {
		staging.UsePeers(shares)
	}
	return err
}

var errNotTried = errors.New("not tried")

// agree reports whether no local rank has a failure, and warns of this rank's.
func (x *Executor) agree(failure error, consequence string) (ok bool, err error) {
	var failed uint8
	if failure != nil {
		failed = 1
		if !errors.Is(failure, errNotTried) {
			x.Log.Warn(consequence, "cause", failure)
		}
	}
	all, err := tell(&x.local, failed, nil)
	return err == nil && slices.Max(all) == 0, err
}
