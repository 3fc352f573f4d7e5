package exec

import (
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// program is a schedule whose connections are made.
type program struct {
	sched.Plan
	*sched.Schedule
	ranks  int
	region *hostshm.Region  // nil unless it uses one
	links  []*link.Link     // by step, for sends and receives
	sharer transport.Sharer // nil unless there are workers
	stages []stage
	calls  *counter

	onGPUs      bool // its staging buffers are theirs
	shareStride int

	// These are for a caller who enqueues it.
	messaged [sched.Spaces]bool // the spaces that it sends from or receives into
	homes    []int32            // see sched.Layout.Homes
	homesSet bool

	operands int // of all the steps
	widest   int // of any one

	// The ops of the latest call, for its last tile and for the others.
	last, full resolved
	open       []resolved // in their place if it is uneven, for each frame
}

// stage is consecutive steps that work on the same tile.
type stage struct{ first, end, lag int }

type programKey struct {
	root    int
	kind    Kind
	class   uint8
	inPlace bool
	traits  plan.Traits
	lengths bool // it exchanges those of an uneven call, and is no call itself
	onGPUs  bool
}

// maxPrograms bounds the cache, which a job that roots calls at every rank
// would otherwise fill without end.
const maxPrograms = 512

// key names the program for a call on blocks of a size.
func (c *Call) key(bytes int) programKey {
	return programKey{
		root: c.Root(), kind: c.Kind(), class: uint8(plan.SizeClass(bytes)), inPlace: c.InPlace,
		traits: plan.Traits{OnePass: c.needsOnePass()},
	}
}

// program finds or builds a program, and makes sure that it has its shared memory.
func (x *Executor) program(key programKey) (p *program, err error) {
	p = x.programs[key]
	if p == nil {
		if p, err = x.compile(x.choose(key), key); err != nil {
			return nil, err
		}
		if len(x.programs) >= maxPrograms {
			clear(x.programs)
		}
		x.programs[key] = p
	}
	if p.region != nil && !p.Inline && !p.onGPUs && p.region.Resting() {
		err = x.local.resume()
	}
	return p, err
}

// needsOnePass reports whether storing a partial result would change the bits of a reduction.
func (c *Call) needsOnePass() bool {
	widened := c.elem().IsFloat() && c.elem().Size() < reduce.Float32.Size()
	return c.op() == reduce.Avg || widened && (c.op() == reduce.Sum || c.op() == reduce.Prod)
}

// choose and build may be called from any goroutine.
func (x *Executor) choose(key programKey) sched.Plan {
	if key.onGPUs {
		return x.gpuPlanner.Choose(key.kind.collective(), int(key.class), x.shared.Load().staging.Peers())
	}
	chosen := x.planner.ChooseFor(key.kind.collective(), int(key.class), key.traits)
	chosen.Uneven = key.kind.Uneven()
	return chosen
}

// build makes a program but for its connections.
func (x *Executor) build(chosen sched.Plan, key programKey) *program {
	p := &program{Plan: chosen, ranks: x.Size, onGPUs: key.onGPUs}
	layout := x.planner.Layout
	if p.Shared && x.local.region != nil {
		p.region, p.shareStride = x.local.region, x.local.region.ShareStride
	}
	if p.onGPUs {
		layout, p.shareStride = x.gpuPlanner.Layout, x.shared.Load().staging.Share()
	}
	p.Schedule = layout.Build(chosen, x.Rank, key.root, key.inPlace)
	if len(p.Peers) > 0 {
		p.links = make([]*link.Link, len(p.Steps))
	}
	if p.Uneven {
		p.open = make([]resolved, p.Frames)
	}
	for i, s := range p.Steps {
		p.messaged[messageSpace(&p.Steps[i])] = true
		p.operands += len(s.From)
		p.widest = max(p.widest, len(s.From))
		if i == 0 || s.Lag != p.Steps[i-1].Lag {
			p.stages = append(p.stages, stage{first: i, lag: int(s.Lag)})
		}
		p.stages[len(p.stages)-1].end = i + 1
	}
	return p
}

func (x *Executor) compile(chosen sched.Plan, key programKey) (*program, error) {
	p := x.build(chosen, key)
	p.calls = new(counter)
	if !key.lengths {
		p.calls = x.Meter.counter(key.kind, chosen.Algo)
	}
	for i, s := range p.Steps {
		if s.Action == sched.Send || s.Action == sched.Recv {
			p.links[i] = x.Links.Get(int(s.Peer), link.OnChannel(x.planner.Route(x.Rank, int(s.Peer), int(s.Channel))))
		}
	}
	for _, l := range p.links {
		if l == nil {
			continue
		}
		if err := x.connected(l); err != nil {
			return nil, err
		}
	}
	p.sharer = x.sharer(p)
	x.direct.connected(key, p)
	x.Log.Debug("planned", "collective", p.Collective, "algorithm", p.Algo, "tile", p.Tile, "depth", p.Depth, "gpus", p.onGPUs,
		"workers", p.sharer != nil)
	return p, nil
}
