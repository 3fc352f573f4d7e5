package exec

import (
	"context"
	"errors"
	"unsafe"

	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/sched"
)

// relayed is a task whose copies and sums the GPU does. The host does the rest of the same
// schedule: flags, messages and the comparing of tags. All the GPU's work between two acts that
// a peer can see is one step of the stream, which the host clears when it has waited for
// whatever comes before the second. gpu_launch.go enqueues those steps.
type relayed struct {
	relays bool
	shares bool // it has the GPUs' staging buffers
	homed  bool // and can use those on the GPUs

	frames gpuFrames

	steps   uint32 // that the stream has been let into
	pending bool   // the next one has work
}

// gpuFrames is weft's memory for each open tile: its scratch, and a copy of the caller's buffers
// where those cannot serve.
type gpuFrames [sched.Spaces]struct {
	device.Memory // empty for a space that is not there
	stride        int
}

func (g *gpuFrames) has(space sched.Space) bool { return g[space].Address != 0 }

func (g *gpuFrames) at(space sched.Space, frame int) device.Memory {
	return g[space].Slice(frame*g[space].stride, g[space].stride)
}

// framed reports whether the stream has work at the start and the end of each tile.
func (r *relayed) framed() bool { return r.frames.has(sched.Src) || r.frames.has(sched.Dst) }

func computes(s *sched.Step) bool { return s.Action == sched.Copy || s.Action == sched.Combine }

// publishes reports whether a step lets others at memory.
func publishes(s *sched.Step) bool {
	return s.Action == sched.Post || s.Action == sched.Send || s.Action == sched.Recv
}

// messageSpace returns where a step's message lies, or None.
func messageSpace(s *sched.Step) sched.Space {
	switch s.Action {
	case sched.Send:
		return s.From[0].Space
	case sched.Recv:
		return s.To.Space
	default:
		return sched.None
	}
}

// runRelayed returns the stream's last step.
func (x *Executor) runRelayed(ctx context.Context, t *task) (last uint32, err error) {
	x.current = prepared{}
	t.steps, t.pending = 0, false
	if err := x.Run(ctx, &t.call); err != nil {
		return 0, err
	}
	t.pending = true // the last step poisons the output if a peer has failed
	if err := x.step(t, nil, 0); err != nil {
		return 0, err
	}
	if t.shares {
		if err := x.endShared(); err != nil {
			return 0, err
		}
	}
	t.sem.Clear(t.steps)
	return t.steps + 1, nil
}

// relay is perform for a relayed task.
func (x *Executor) relay(f *frame, s stage) error {
	t, steps := x.current.task, x.current.Steps
	for i := s.first; i < s.end; i++ {
		if computes(&steps[i]) {
			t.pending = t.pending || f.ops[i].bytes > 0
			continue
		}
		if publishes(&steps[i]) && t.pending {
			if err := x.step(t, f, i+1); err != nil {
				return err
			}
		}
		space := messageSpace(&steps[i])
		x.onGPU = t.frames[space].OnGPU || space == sched.Staging && t.version == device.InPeerMemory
		if err := x.perform(f, f.ops[i:i+1]); err != nil {
			return err
		}
	}
	return nil
}

// step lets the stream take its next step, and waits for that. If the flags that the one after
// needs come meanwhile, it clears that too: a GPU that ranks share would change hands at the wait.
func (x *Executor) step(t *task, f *frame, next int) error {
	if t.steps == 0 {
		t.sem.Start(t.version)
	} else {
		t.sem.Clear(t.steps)
	}
	t.steps++
	t.pending = false
	peeks := f != nil && x.current.onGPUs
	return x.awaitStream(func() bool {
		if peeks && x.needsNothing(f, next) {
			t.sem.Clear(t.steps)
			peeks = false
		}
		return t.sem.Done(t.steps)
	}, x.interrupted)
}

// needsNothing reports whether a step of the stream begins at an op, and all its flags are raised.
func (x *Executor) needsNothing(f *frame, from int) (works bool) {
	c := &x.current
	for i := from; i < len(c.Steps); i++ {
		switch s := &c.Steps[i]; s.Action {
		case sched.Post:
			return works
		case sched.Wait:
			slot := c.region.Slot(&f.epoch, int(s.LocalRank))
			if slot.Flag.Load() < f.epoch.FlagValue(s.Phase) || slot.Tag != x.Journal.tag {
				return false
			}
		default:
			works = works || f.ops[i].bytes > 0
		}
	}
	// The step goes on into the next tile.
	for i := 0; c.Steps[i].Action != sched.Post; i++ {
		works = works && c.Steps[i].Action != sched.Wait
	}
	return works
}

// openOnGPU points a frame at weft's memory, into which the stream copies the tile.
func (x *Executor) openOnGPU(f *frame, tile int) {
	t := x.current.task
	for _, space := range [...]sched.Space{sched.Src, sched.Dst, sched.Scratch} {
		if t.frames.has(space) {
			f.bases[space] = address(t.frames.at(space, tile%x.current.Frames).Host)
		}
	}
	t.pending = t.pending || t.framed()
}

// closeOnGPU comes before the end of a tile.
func (x *Executor) closeOnGPU(t *task) error {
	t.pending = t.pending || t.framed()
	if t.pending && x.current.freesStaging() {
		return x.step(t, nil, 0)
	}
	return nil
}

// freesStaging reports whether it is the end of a tile, and no flag, that lets others reuse its buffer.
func (p *program) freesStaging() bool { return p.region != nil && !p.Lockstep }

// sharedBuffer returns a tile's staging buffer, for the host's sums or for messages.
func (x *Executor) sharedBuffer(tile int) unsafe.Pointer {
	staging := x.shared.Load().staging
	if t := x.current.task; t != nil && t.relays && t.version == device.InPeerMemory {
		return address(device.At(staging.Operand(tile, 0, staging.LocalRank)[device.InPeerMemory], 1))
	}
	return staging.Buffer(tile)
}

// endShared checks, once this rank has read all that it needs, that no peer's stream was
// running unchecked meanwhile.
func (x *Executor) endShared() error {
	staging := x.shared.Load().staging
	if failed := int(staging.Failed().Load()); failed != 0 {
		peer := x.local.ranks[(failed-1)%len(x.local.ranks)]
		return x.Group.Blame(peer, errors.New("it released its CUDA stream in the middle of a call"), x.impatience())
	}
	staging.Calls(staging.LocalRank).Add(1)
	return nil
}
