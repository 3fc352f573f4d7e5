package exec

import (
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/engine/link"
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
	return links != nil && allCarryGPU(links)
}

func allCarryGPU(links []*link.Link) bool {
	return !slices.ContainsFunc(links, func(l *link.Link) bool { return l != nil && !carriesGPU(l) })
}

// goDirect makes a task one whose messages leave from the GPU and land there, if it can be. It returns its program.
func (s *Streams) goDirect(t *task) *program {
	call := &t.call
	if s.direct.memory == nil || call.Kind() >= AllToAllV || s.span(call.Signature) < directFrom {
		return nil
	}
	key := call.key(call.bytes())
	if !s.direct.carries(key) || s.program(key).region != nil {
		return nil
	}
	return s.frame(t, key)
}
