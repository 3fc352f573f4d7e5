package fakecuda

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/cuda"
)

// Handles below firstHandle are those of the default streams, one for each device.
const (
	perThreadStream = 2
	firstHandle     = 0x1000
)

// stream is a queue, and the goroutine that runs it. The driver's lock guards it.
type stream struct {
	ordinal   int
	counted   bool
	destroyed bool
	capture   *graph
	err       error // the first fault

	queue        []operation // a ring
	first, count int
	work         sync.Cond

	enqueued, done int // in operations, a graph's included

	random *rand.Rand
}

// position is a point in a stream's work. The zero value has been reached.
type position struct {
	stream *stream
	after  int
}

func (p position) reached() bool { return p.stream == nil || p.stream.done >= p.after }

func (s *stream) end() position { return position{s, s.enqueued} }

type event struct {
	position
	ordinal int
	counted bool
}

func (d *Driver) await(p position) {
	for !p.reached() && !d.closed {
		d.progress.Wait()
	}
}

// drain waits for what a device's streams have been given so far.
func (d *Driver) drain(ordinal int) {
	var ends []position
	for _, s := range d.streams {
		if s.ordinal == ordinal {
			ends = append(ends, s.end())
		}
	}
	for _, end := range ends {
		d.await(end)
	}
}

func (d *Driver) newHandle() uintptr {
	d.handles++
	return d.handles
}

func (d *Driver) startStream(h cuda.Stream, ordinal int) *stream {
	s := &stream{ordinal: ordinal, queue: make([]operation, d.options.Queue), random: rand.New(rand.NewPCG(d.options.Seed, uint64(h)))}
	s.work.L = &d.mu
	d.streams[h] = s
	go d.serve(h, s)
	return s
}

func (d *Driver) serve(h cuda.Stream, s *stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer delete(d.streams, h)
	runner := &runner{d: d, s: s}
	for !d.closed && (s.count > 0 || !s.destroyed) {
		if s.count == 0 {
			s.work.Wait()
			continue
		}
		runner.run(&s.queue[s.first])
		s.first = (s.first + 1) % len(s.queue)
		s.count--
	}
}

// delay is called with the lock held, and gives it up meanwhile.
func (d *Driver) delay(s *stream) {
	most := d.options.MaxDelay
	d.mu.Unlock()
	defer d.mu.Lock()
	if most > 0 && s.random.IntN(8) == 0 {
		time.Sleep(time.Duration(s.random.Int64N(int64(most))))
	} else {
		runtime.Gosched()
	}
}

func (d *Driver) awaitRoom(s *stream) error {
	for s.count == len(s.queue) && !d.closed {
		d.progress.Wait()
	}
	if d.closed {
		return errors.New("the driver has shut down")
	}
	return nil
}

func (s *stream) push(op *operation) {
	s.queue[(s.first+s.count)%len(s.queue)] = *op
	s.count++
	s.enqueued += 1 + len(op.graph)
	s.work.Signal()
}

// enqueue runs an operation in its turn, or adds it to the graph that is being captured.
func (d *Driver) enqueue(s *stream, op *operation) error {
	if s.capture != nil {
		s.capture.operations = append(s.capture.operations, *op)
		return nil
	}
	if err := d.awaitRoom(s); err != nil {
		return err
	}
	s.push(op)
	return nil
}

func (g *gpu) stream(h cuda.Stream) (*stream, error) {
	isDefault := h <= perThreadStream
	if isDefault {
		h = cuda.Stream(perThreadStream + 1 + g.ordinal)
	}
	switch s := g.d.streams[h]; {
	case s == nil && isDefault:
		return g.d.startStream(h, g.ordinal), nil
	case s == nil || s.destroyed:
		return nil, fmt.Errorf("%#x is not a stream", uintptr(h))
	case s.ordinal != g.ordinal:
		return nil, fmt.Errorf("the stream belongs to GPU %d, not to GPU %d: pass a stream of the buffers' device", s.ordinal, g.ordinal)
	default:
		return s, s.err
	}
}

// StreamDevice takes no thread to have a current device.
func (d *Driver) StreamDevice(h cuda.Stream) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := d.streams[h]; s != nil {
		return s.ordinal, nil
	}
	return 0, errors.New("the stream has no device: pass one that was made on a GPU, or make a GPU current on this thread")
}

func (g *gpu) NewStream() (cuda.Stream, error) {
	d := g.lock()
	defer d.unlock()
	h := cuda.Stream(d.newHandle())
	d.startStream(h, g.ordinal).counted = g.counted
	return h, nil
}

func (g *gpu) Synchronize(h cuda.Stream) error {
	d := g.lock()
	defer d.unlock()
	s, err := g.stream(h)
	if err != nil {
		return err
	}
	if s.capture != nil {
		return d.fault(errors.New("waiting for a stream that is being captured"))
	}
	d.await(s.end())
	return s.err
}

func (g *gpu) DestroyStream(h cuda.Stream) error {
	d := g.lock()
	defer d.unlock()
	s, err := g.stream(h)
	if s == nil {
		return d.fault(err)
	}
	s.destroyed = true
	s.counted = false
	s.work.Signal()
	return nil
}

func (g *gpu) NewEvent() (cuda.Event, error) {
	d := g.lock()
	defer d.unlock()
	h := cuda.Event(d.newHandle())
	d.events[h] = &event{ordinal: g.ordinal, counted: g.counted}
	return h, nil
}

func (d *Driver) event(h cuda.Event) (*event, error) {
	if e := d.events[h]; e != nil {
		return e, nil
	}
	return nil, d.fault(fmt.Errorf("%#x is not an event", uintptr(h)))
}

func (g *gpu) Record(h cuda.Stream, e cuda.Event) error { return g.order(record, h, e) }

func (g *gpu) Follow(h cuda.Stream, e cuda.Event) error { return g.order(follow, h, e) }

func (g *gpu) order(kind kind, h cuda.Stream, handle cuda.Event) error {
	d := g.lock()
	defer d.unlock()
	s, err := g.stream(h)
	if err != nil {
		return err
	}
	e, err := d.event(handle)
	if err != nil {
		return err
	}
	if kind == record && e.ordinal != s.ordinal {
		return d.fault(errors.New("recording an event of another device"))
	}
	if err := d.enqueue(s, &operation{kind: kind, event: handle, follows: e.position}); err != nil {
		return err
	}
	if kind == record && s.capture == nil {
		e.position = s.end()
	}
	return nil
}

func (g *gpu) Reached(h cuda.Event) (bool, error) {
	d := g.lock()
	defer d.unlock()
	e, err := d.event(h)
	return err == nil && e.reached(), err
}

func (g *gpu) DestroyEvent(h cuda.Event) error {
	d := g.lock()
	defer d.unlock()
	_, err := d.event(h)
	delete(d.events, h)
	return err
}
