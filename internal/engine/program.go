package engine

import (
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/sched"
)

// program is a schedule whose connections are made.
type program struct {
	sched.Plan
	*sched.Schedule
	links []*link // by step, for sends and receives

	calls *atomic.Uint64

	onBoard  bool
	operands int // of all the steps
	widest   int // of any one

	// The ops of the latest call, for its last tile and for the others.
	last, full resolved
}

type programKey struct {
	root       int
	collective sched.Collective
	class      uint8
	inPlace    bool
}

// maxPrograms bounds the cache, which a job that roots calls at every rank
// would otherwise fill without end.
const maxPrograms = 512

// program finds or builds the program for a call.
func (x *executor) program(call *Call) (*program, error) {
	key := programKey{call.root(), sched.Collective(call.kind()), uint8(sched.SizeClass(call.bytes())), call.InPlace}
	if call.kind() == Split {
		key.collective = sched.AllGather
	}
	if p := x.programs[key]; p != nil {
		return p, nil
	}
	p, err := x.compile(x.comm.layout.Choose(key.collective, int(key.class)), key.root, key.inPlace)
	if err != nil {
		return nil, err
	}
	if len(x.programs) >= maxPrograms {
		clear(x.programs)
	}
	x.programs[key] = p
	return p, nil
}

func (x *executor) compile(plan sched.Plan, root int, inPlace bool) (*program, error) {
	c := x.comm
	p := &program{Plan: plan, Schedule: c.layout.Build(plan, c.rank, root, inPlace), onBoard: plan.Shared && x.board != nil}
	p.calls = c.meter.counter(plan.Collective.String(), plan.Algo)
	if len(p.Peers) > 0 {
		p.links = make([]*link, len(p.Steps))
	}
	for i, s := range p.Steps {
		p.operands, p.widest = p.operands+len(s.From), max(p.widest, len(s.From))
		if s.Action == sched.Send || s.Action == sched.Recv {
			p.links[i] = c.links.get(int(s.Peer), collectiveLane)
		}
	}
	for _, peer := range p.Peers {
		if err := x.connected(c.links.get(peer, collectiveLane)); err != nil {
			return nil, err
		}
	}
	c.node.log.Debug("planned", "collective", plan.Collective, "algorithm", plan.Algo, "tile", plan.Tile, "depth", plan.Depth)
	return p, nil
}

// load makes p the current program, for segments of the given size.
func (x *executor) load(p *program, bytes int) {
	x.current, x.bytes, x.tiles = p, bytes, 1
	if bytes > p.Tile {
		x.tiles = (bytes + p.Tile - 1) / p.Tile
		x.resolve(p, &p.full, geometry{bytes, p.Tile, x.stream, x.mean})
	}
	x.resolve(p, &p.last, geometry{bytes, bytes - (x.tiles-1)*p.Tile, x.stream, x.mean})

	frames := min(x.tiles, p.Frames)
	x.frames, x.transfers = grown(x.frames, p.Frames), grown(x.transfers, frames*p.Requests)
	x.pointers = grown(x.pointers, p.widest)
	frameScratch := p.Scratch * partBytes(min(bytes, p.Tile), p.Parts)
	scratch := x.reserve(frames * frameScratch)
	for i := range frames {
		f := &x.frames[i]
		f.bases, f.transfers = grown(f.bases, peerBase(len(x.seats), sched.PeerSrc)), x.transfers[i*p.Requests:][:p.Requests]
		if frameScratch > 0 {
			f.bases[sched.Scratch] = unsafe.Pointer(&scratch[i*frameScratch])
		}
	}
}

// grown returns s, or a longer slice in its place. It is only for idle memory.
func grown[T any](s []T, n int) []T {
	if len(s) < n {
		return make([]T, n)
	}
	return s
}

// reserve returns the executor's scratch, aligned to a cache line.
func (x *executor) reserve(bytes int) []byte {
	if len(x.scratch) < bytes {
		// Powers of two bound the garbage that a rising series of sizes leaves.
		size := min(1<<sched.SizeClass(bytes), max(bytes, sched.ScratchBytes))
		x.scratch = make([]byte, max(size, bytes, sched.PartAlign))
	}
	return x.scratch
}
