package exec

import (
	"context"
	"fmt"
	"slices"

	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
)

// messageTask is the sends and receives of one batch on GPU buffers. They are matched when they
// are enqueued, in order with all others, and their bodies pass through windows a piece at a time.
type messageTask struct {
	parts   []gpuMessage
	spans   [lanes]span
	sem     *device.Semaphore
	copier  *device.Copier
	stream  cuda.Stream
	outcome *Outcome

	begun   bool // its transfers
	started bool // it has its spans to itself

	captured bool
	capture  uint64
	previous *messageTask // in its graph
	replays  uint32
}

type gpuMessage struct {
	call     Call
	window   device.Window
	lane     int
	transfer *Transfer

	// A message that may come before the stream does lands here first.
	early *[]byte
}

// The memory for messages: each way, pinned and on the GPU.
const (
	receiveLane = 1 << iota
	directLane
	lanes
)

// span is part of a lane.
type span struct{ from, to int }

func (a span) overlaps(b span) bool { return max(a.from, b.from) < min(a.to, b.to) }

const (
	// A lane is no longer than the collectives' window either, so that all fit in 128 MiB.
	shortestLane, longestLane = 4 << 20, 16 << 20

	// A message has room for two chunks. They are shorter beside other streams' messages, and in a batch of many.
	longestPiece, crowdedPiece, shortestPiece = 1 << 20, 64 << 10, 2 << 10

	// mostMessages is the sends, and the receives, that a batch has room for.
	mostMessages = shortestLane / 2 / (2 * shortestPiece)
)

// reserve checks a batch and pins the lanes.
func (p *pump) reserve(d *device.Device, calls []Call) error {
	if d.NoCopier != nil {
		return d.NoCopier
	}
	var count [2]int
	for i := range calls {
		if calls[i].Kind().Receives() {
			count[1]++
		} else if calls[i].Kind().PointToPoint() {
			count[0]++
		}
	}
	if max(count[0], count[1]) > mostMessages {
		return fmt.Errorf("a batch on a GPU takes at most %d sends and as many receives; use AllToAllV", mostMessages)
	}
	window, _ := p.planner.Layout.Window()
	return d.PinRing(&p.pinned, min(window, longestLane))
}

func (p *pump) laneMemory(lane int) device.Memory {
	ring := &p.pinned
	if lane&directLane != 0 {
		ring = &p.direct.memory.Messages
	}
	if lane&receiveLane != 0 {
		return ring.Out
	}
	return ring.In
}

func (p *pump) enqueue(ctx context.Context, calls []Call, outcome *Outcome) (err error) {
	s := &p.stream
	t := &messageTask{parts: make([]gpuMessage, len(calls)), stream: s.Handle, outcome: outcome, captured: s.Capturing}
	for i := range t.parts {
		m := &t.parts[i]
		m.call, m.lane = calls[i], p.laneFor(&calls[i])
		addBlock(&m.window, address(m.call.buffer()), m.call.bytes(), 1, m.call.Kind().Receives())
	}
	if t.sem, err = p.device.Load().Semaphore(s); err != nil {
		return err
	}
	t.capture = t.sem.Capture
	p.place(t)
	p.add(ctx, t)

	s.Arrive(t.sem)
	if s.Capturing {
		s.Record(p.graphs.matched)
	}
	t.copier.Enqueue(s)
	return s.Flush()
}

func (m *gpuMessage) landsEarly() bool {
	return m.call.Kind().Receives() && m.call.bytes() <= BufferedBytes
}

func (p *pump) laneFor(call *Call) (lane int) {
	receives := call.Kind().Receives()
	if receives {
		lane = receiveLane
	}
	if p.direct.memory != nil && call.bytes() > BufferedBytes && call.Root() != Any && p.messages.carriesGPU(call.Root(), receives) {
		lane |= directLane
	}
	return lane
}

// place gives a task's messages their room, with the longest chunks for which there is enough.
func (p *pump) place(t *messageTask) {
	piece := longestPiece
	for !p.findSpans(t, piece) {
		piece /= 2
	}
	next := t.spans
	listings := p.laneMemory(0).Slice(next[0].from, device.CopierBytes)
	next[0].from += device.CopierBytes
	windows := make([]*device.Window, len(t.parts))
	for i := range t.parts {
		m := &t.parts[i]
		for k := range m.window.Blocks {
			m.window.Blocks[k].Unit = piece
		}
		own := p.laneMemory(m.lane).Slice(next[m.lane].from, m.room(piece))
		m.window.CutInto(device.Ring{In: own, Out: own}, 1, 2)
		windows[i] = &m.window
		next[m.lane].from += len(own.Host)
	}
	t.copier = device.NewCopier(t.sem, listings, windows)
}

func (m *gpuMessage) room(piece int) int { return (min(m.call.bytes(), 2*piece) + 255) &^ 255 }

// findSpans reports whether chunks of a length will do.
func (p *pump) findSpans(t *messageTask, piece int) bool {
	bytes := [lanes]int{device.CopierBytes}
	for i := range t.parts {
		bytes[t.parts[i].lane] += t.parts[i].room(piece)
	}
	for lane, bytes := range bytes {
		if bytes == 0 {
			continue
		}
		limit := len(p.laneMemory(lane).Host)
		// A task leaves as much again for other streams, which would otherwise wait for its peers.
		at, free := p.findRoom(t, lane, max(bytes, 2*(bytes-device.CopierBytes)), limit)
		if bytes > limit || !free && piece > crowdedPiece {
			return false
		}
		if !free {
			at, _ = p.findRoom(t, lane, bytes, limit)
		}
		t.spans[lane] = span{at, at + bytes}
	}
	return true
}

// findRoom looks for a span that no task of another stream has. Tasks whose spans overlap take turns.
func (p *pump) findRoom(t *messageTask, lane, bytes, limit int) (at int, free bool) {
	p.tasksMu.Lock()
	defer p.tasksMu.Unlock()
	for at+bytes <= limit {
		i := slices.IndexFunc(p.tasks, func(other *messageTask) bool {
			return other.stream != t.stream && other.spans[lane].overlaps(span{at, at + bytes})
		})
		if i < 0 {
			return at, true
		}
		at = p.tasks[i].spans[lane].to
	}
	return 0, false
}

func (m *gpuMessage) path() plan.PathKind {
	if m.lane&directLane != 0 {
		return plan.GPUDirect
	}
	return plan.Staged
}
