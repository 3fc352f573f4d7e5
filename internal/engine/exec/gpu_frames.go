package exec

import (
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// The caller's side of a relayed task: what memory its tiles have.

// share makes a task one that the GPUs of this host run together. It returns nil for one that must be staged.
func (s *Streams) share(t *task) (*program, error) {
	staging := s.executor.shared.Load().staging
	if err := staging.Pin(s.device.Load()); err != nil {
		return nil, err
	}
	key := t.call.key(t.call.bytes())
	key.onGPUs = s.executor.gpuPlanner != nil
	if t.call.Scaled {
		tiles := staging.Geometry.Stagings
		if key.onGPUs {
			tiles = 1
		}
		var err error
		if s.scaled, err = staging.Scratch(s.device.Load(), tiles); err != nil {
			return nil, err
		}
	}
	p := s.frame(t, key)
	if p == nil {
		return nil, nil
	}
	if !p.onGPUs && !p.homesSet && staging.Peers() {
		p.homes, p.homesSet = s.planner.Layout.Homes(p.Plan, s.Rank, key.root), true
	}
	t.shares, t.homed = true, p.onGPUs || p.homes != nil
	return p, nil
}

// frame makes a task relayed, and returns its program, unless its tiles do not fit. What
// messages touch must be weft's memory: on the GPU if the adapters reach that, or else pinned.
func (s *Streams) frame(t *task, key programKey) *program {
	call, p := &t.call, s.program(key)
	areas, direct := s.pinnedAreas(), s.direct.memory != nil && s.direct.carries(key)
	if direct {
		memory := s.direct.memory
		areas = [...]device.Memory{sched.Src: memory.Collectives.In, sched.Dst: memory.Collectives.Out, sched.Scratch: memory.Scratch}
	}
	// Both buffers then have frames, since their rows are equally far apart.
	copies := p.messaged[sched.Src] || p.messaged[sched.Dst]
	if key.inPlace && (copies || call.Scaled) {
		key.inPlace = false
		p = s.program(key)
		copies = copies || p.messaged[sched.Src] || p.messaged[sched.Dst]
	}
	if call.Scaled && !copies {
		areas[sched.Src] = s.scaled
	}

	tile := sched.Tile{Bytes: min(p.Tile, call.bytes())}
	stride := (tile.Bytes + sched.PartAlign - 1) &^ (sched.PartAlign - 1)
	dstRows, srcRows := p.Collective.Segments(s.Size)
	var frames gpuFrames
	for space, bytes := range [...]int{sched.Src: srcRows * stride, sched.Dst: dstRows * stride, sched.Scratch: p.ScratchBytes(p.Schedule, &tile)} {
		space := sched.Space(space)
		if bytes == 0 || space != sched.Scratch && !copies && (space != sched.Src || !call.Scaled) {
			continue
		}
		frames[space].Memory, frames[space].stride = areas[space], (bytes+15)&^15
		if p.Frames*frames[space].stride > len(areas[space].Host) {
			return nil
		}
	}
	if p.widest > ptx.MaxSources {
		return nil
	}

	t.relays, t.frames = true, frames
	t.stride = call.bytes()
	if t.framed() {
		t.stride = stride // a scaled call's Dst has one row
	}
	t.path = s.paths[plan.Pinned]
	if direct {
		t.path = s.paths[plan.GPUDirect]
	}
	call.InPlace, call.Scaled = key.inPlace, false
	return p
}

// pinnedAreas lays frames out in the half of the ring that is never poisoned.
func (s *Streams) pinnedAreas() [sched.Scratch + 1]device.Memory {
	third := len(s.ring.In.Host) / 3 &^ 4095
	return [...]device.Memory{sched.Src: s.ring.In.Slice(0, third), sched.Dst: s.ring.In.Slice(third, third), sched.Scratch: s.ring.In.Slice(2*third, third)}
}
