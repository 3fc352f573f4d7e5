package exec

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/wait"
)

// graphs keeps the collectives that CUDA graphs have captured. Nobody tells weft of a replay,
// so a goroutine looks for streams that have arrived at one.
//
// Ranks must run a replay in the same place among their other calls. So launching a graph
// records an event that later calls wait for, and graphs wait for one that other calls record.
// Messages are matched on the host when they are made, so there it is the caller who waits.
// The branches of a graph reach their calls in any order, and the host keeps that of the capture.
type graphs struct {
	exist             atomic.Bool
	replayed, ordered cuda.Event
	matched           cuda.Event // the messages of the graphs that have been launched

	mu       sync.Mutex
	tasks    []*task
	next     int // the likeliest to arrive
	watching bool
	watcher  sync.WaitGroup
}

func (g *graphs) open(d *device.Device) (err error) {
	for _, event := range []*cuda.Event{&g.replayed, &g.ordered, &g.matched} {
		if *event != 0 {
			continue
		}
		if *event, err = d.NewEvent(); err != nil {
			return err
		}
		d.OnFree(func() error { return d.DestroyEvent(*event) })
	}
	g.exist.Store(true)
	return nil
}

// follow and record go before and after a collective on its stream.
func (g *graphs) follow(s *device.Stream) {
	if _, theirs := g.events(s); g.exist.Load() {
		s.Follow(theirs)
	}
}

func (g *graphs) record(s *device.Stream) {
	if own, _ := g.events(s); g.exist.Load() {
		s.Record(own)
	}
}

func (g *graphs) events(s *device.Stream) (own, theirs cuda.Event) {
	if s.Capturing {
		return g.replayed, g.ordered
	}
	return g.ordered, g.replayed
}

// HasGraphs reports whether a call has ever been captured.
func (s *Streams) HasGraphs() bool { return s.graphs.exist.Load() }

// AwaitGraphs holds a call on host buffers back until the graphs launched so far have had their turn.
func (s *Streams) AwaitGraphs(ctx context.Context, call *Call) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Closed.Load() {
		return errs.ErrClosed
	}
	d := s.device.Load()
	err := d.Enter()
	if err == nil {
		defer d.Leave()
		err = s.awaitGraphs(ctx, d, call.Kind())
	}
	if call.Kind().Receives() && ctx.Err() != nil {
		return nil // Messages refuses it, which harms nothing
	}
	return s.giveUpEnqueueing(err)
}

type graphLaunch struct{}

func (graphLaunch) String() string { return "a graph that was launched" }

func (s *Streams) awaitGraphs(ctx context.Context, d *device.Device, kind Kind) error {
	event := s.graphs.replayed
	if kind.PointToPoint() {
		event = s.graphs.matched
	}
	for began := time.Now(); s.HasGraphs() && !s.Closed.Load() && d.Err() == nil; wait.Doze(began) {
		if reached, err := d.Reached(event); reached || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return gaveUp(ctx, graphLaunch{})
		}
		if err := streamStalled(s.Env, graphLaunch{}, 0, began); err != nil {
			return err
		}
	}
	return d.Err()
}

func (g *graphs) keep(s *Streams, t *task) {
	g.mu.Lock()
	defer g.mu.Unlock()
	t.previous = lastWhere(g.tasks, func(other *task) bool { return other.sem.Capture == t.sem.Capture })
	g.tasks = append(g.tasks, t)
	if !g.watching {
		g.watching = true
		g.watcher.Go(s.watchGraphs)
	}
}

func lastWhere[T any](list []*T, holds func(*T) bool) *T {
	for _, item := range slices.Backward(list) {
		if holds(item) {
			return item
		}
	}
	return nil
}

// arrived returns the task to replay next, or nil: one that a stream is waiting at, unless an
// earlier one of its graph has yet to run.
func (g *graphs) arrived() *task {
	if !g.exist.Load() {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range g.tasks {
		at := (g.next + i) % len(g.tasks)
		if t := g.tasks[at]; t.sem.Arrived() && !t.sem.Released() {
			g.next = at
			for t.previous != nil && t.previous.replays.Load() == t.replays.Load() && !t.previous.sem.Released() {
				t = t.previous
			}
			return t
		}
	}
	return nil
}

// watchGraphs runs replays while the executor is idle. At other times, an enqueued task that
// waits for its stream does.
func (s *Streams) watchGraphs() {
	replay := func() {
		for t := s.graphs.arrived(); t != nil; t = s.graphs.arrived() {
			_ = s.executor.runTask(context.Background(), t) // Err has it
		}
	}
	home, swept := wait.Home{CPU: -1}, time.Now()
	for backoff := s.backoff(true); !s.Closed.Load(); {
		if s.graphs.arrived() != nil {
			s.Borrow(replay)
			backoff.Reset()
			s.yield(&home)
		}
		stage := backoff.Next()
		s.idle(stage, &backoff, &home)
		if stage == wait.Parking && time.Since(swept) > wait.LongestNap {
			swept = time.Now()
			if !s.graphs.sweep() {
				return
			}
		}
	}
}

// sweep forgets the tasks whose graphs are gone, and reports whether any are left.
func (g *graphs) sweep() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.tasks = slices.DeleteFunc(g.tasks, func(t *task) bool { return t.sem.DiscardIfDestroyed() })
	g.watching = len(g.tasks) > 0
	return g.watching
}

// release makes the replays of the graphs that are left give NaN, and wait for nothing.
func (g *graphs) release(s *Streams) {
	g.sweep()
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, t := range g.tasks {
		_ = s.release(t, cmp.Or(s.Err(), errs.ErrClosed)) // Err has it
	}
	g.tasks = nil
}
