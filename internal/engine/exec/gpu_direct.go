package exec

import (
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// directFrom is the bytes in a call's longer buffer from which the copies that GPUDirect saves
// outweigh the steps that it adds.
const directFrom = 1 << 20

// direct is a rank's use of GPUDirect RDMA. The messages are those of any other call, so each
// rank chooses alone. A kind of call is staged until its connections are made, and known to carry it.
type direct struct {
	tried  bool
	memory *device.Direct // nil unless proved

	mu    sync.Mutex
	links map[programKey][]*link.Link
}

func carriesGPU(l *link.Link) bool {
	if !l.IsReady() {
		return false
	}
	carrier, ok := l.Conn.(transport.GPUCarrier)
	return ok && carrier.CarriesGPU()
}

// connected notes the links of a program once they are made.
func (d *direct) connected(key programKey, p *program) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.links == nil || len(d.links) >= maxPrograms {
		d.links = map[programKey][]*link.Link{}
	}
	d.links[key] = p.links
}

func (d *direct) carries(key programKey) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	links := d.links[key]
	return links != nil && !slices.ContainsFunc(links, func(l *link.Link) bool { return l != nil && !carriesGPU(l) })
}

// goDirect makes a job one whose messages leave from the GPU and land there, if it can be. It returns its program.
func (s *Streams) goDirect(j *job) *program {
	call, memory := &j.call, s.direct.memory
	if memory == nil || call.Kind() >= AllToAllV || s.span(call.Signature) < directFrom {
		return nil
	}
	key := call.key(call.bytes())
	key.inPlace = false
	if !s.direct.carries(key) {
		return nil
	}
	p := s.program(key)
	if p.region != nil || p.widest > ptx.MaxSources {
		return nil
	}
	tile := &sched.Tile{Bytes: min(p.Tile, call.bytes())}
	stride, frames := (tile.Bytes+127)&^127, gpuFrames{}
	dstRows, srcRows := p.Collective.Segments(s.Size)
	for _, area := range [...]struct {
		space  sched.Space
		memory device.Memory
		bytes  int
	}{
		{sched.Src, memory.Collectives.In, srcRows * stride},
		{sched.Dst, memory.Collectives.Out, dstRows * stride},
		{sched.Scratch, memory.Scratch, (p.ScratchBytes(p.Schedule, tile) + 127) &^ 127},
	} {
		if p.Frames*area.bytes > len(area.memory.Host) {
			return nil
		}
		frames.bases[area.space], frames.stride[area.space] = area.memory.Address, area.bytes
	}
	j.relays, j.path = true, s.paths[plan.GPUDirect]
	j.frames, j.stride = frames, stride
	call.InPlace, call.Scaled = false, false
	return p
}
