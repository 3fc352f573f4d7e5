package fakecuda

import (
	"errors"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/cuda"
)

// graph is captured work, ready to launch.
type graph struct {
	id         uint64 // of its capture
	operations []operation
	holds      []*atomic.Uint32
	last       position // the end of its last launch
}

func (g *gpu) Capturing(h cuda.Stream) (bool, error) {
	defer g.lock().unlock()
	s, err := g.stream(h)
	return err == nil && s.capture != nil, err
}

func (g *gpu) Hold(h cuda.Stream, released *atomic.Uint32) (uint64, error) {
	d := g.lock()
	defer d.unlock()
	s, err := g.stream(h)
	if err != nil {
		return 0, err
	}
	if s.capture == nil {
		return 0, errors.New("the stream is not being captured")
	}
	if word := unsafe.Pointer(released); uintptr(word)%32 != 0 || *(*[7]uint32)(unsafe.Add(word, 4)) != [7]uint32{} {
		return 0, d.fault(errors.New("the word of a hold does not start 32 aligned and zeroed bytes"))
	}
	s.capture.holds = append(s.capture.holds, released)
	return s.capture.id, nil
}

// BeginCapture makes a stream collect its work instead of running it.
func (d *Driver) BeginCapture(h cuda.Stream) error { return d.BeginBranch(h, h) }

// BeginBranch is BeginCapture for a stream that joins the capture of another.
// Each branch ends as a graph of its own, to be replayed on its own stream beside the others.
func (d *Driver) BeginBranch(h, of cuda.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, origin := d.streams[h], d.streams[of]
	if s == nil || origin == nil || s.capture != nil || origin != s && origin.capture == nil {
		return errors.New("the stream cannot be captured")
	}
	s.capture = &graph{id: uint64(d.newHandle())}
	s.capture.id = origin.capture.id
	return nil
}

// EndCapture returns the work since BeginCapture as a graph.
func (d *Driver) EndCapture(h cuda.Stream) (uintptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.streams[h]
	if s == nil || s.capture == nil {
		return 0, errors.New("the stream is not being captured")
	}
	handle := d.newHandle()
	d.graphs[handle] = s.capture
	s.capture = nil
	return handle, nil
}

// Replay enqueues a graph, behind its own earlier launches.
func (d *Driver) Replay(handle uintptr, h cuda.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	g, s := d.graphs[handle], d.streams[h]
	if g == nil || s == nil || s.capture != nil {
		return errors.New("the graph cannot be launched on that stream")
	}
	if err := d.awaitRoom(s); err != nil {
		return err
	}
	launch := operation{kind: follow, follows: g.last, graph: slices.Clone(g.operations)}
	for i := range launch.graph {
		op := &launch.graph[i]
		if op.kind != record && op.kind != follow {
			continue
		}
		e, err := d.event(op.event)
		if err != nil {
			return err
		}
		op.follows = e.position
		if op.kind == record {
			e.position = position{s, s.enqueued + i + 2}
		}
	}
	s.push(&launch)
	g.last = s.end()
	return nil
}

// DestroyGraph releases a graph's holds some time after it has stopped running.
func (d *Driver) DestroyGraph(handle uintptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	g := d.graphs[handle]
	if g == nil {
		return errors.New("there is no such graph")
	}
	delete(d.graphs, handle)
	go func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.await(g.last)
		for _, released := range g.holds {
			if d.pinnedAt(uintptr(unsafe.Pointer(released)), 4) == nil {
				_ = d.fault(errors.New("the word of a hold was not pinned when its graph ended"))
			} else {
				released.Add(1)
			}
		}
	}()
	return nil
}
