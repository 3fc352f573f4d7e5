package exec

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/wait"
)

// task is a collective on GPU buffers. Its caller enqueues the stream's part (gpu_streams.go),
// and the executor runs the host's, in its turn among the other calls.
type task struct {
	call    Call // as the executor sees it
	fused   []Call
	outcome *Outcome
	path    *counter

	sem     *device.Semaphore
	gated   bool // the stream waits for the start
	version uint32

	staged
	relayed

	enqueued atomic.Bool // its caller is done with it
	connects bool        // it only sets up the GPUs' staging buffers, for the call that follows

	amongGraphs bool // graphs that are launched later wait for it, so any that arrives first is earlier
	captured    bool
	previous    *task // in its graph
	replays     atomic.Uint32
}

var spareTasks = sync.Pool{New: func() any { return new(task) }}

func (t *task) recycle() {
	clear(t.fused)
	*t = task{fused: t.fused[:0], staged: t.emptied()}
	spareTasks.Put(t)
}

// Outcome is the end of some enqueued calls.
type Outcome struct {
	open atomic.Int32
	err  atomic.Pointer[error]
	done chan struct{}

	status Status
}

// NewOutcome returns one for [Streams.Enqueue].
func NewOutcome() *Outcome {
	o := &Outcome{done: make(chan struct{})}
	o.add()
	return o
}

func (o *Outcome) add() {
	if o != nil {
		o.open.Add(1)
	}
}

func (o *Outcome) end(err error) {
	if o == nil {
		return
	}
	if err != nil {
		o.err.CompareAndSwap(nil, new(err))
	}
	if o.open.Add(-1) == 0 {
		close(o.done)
	}
}

// Done is closed when the stream has done the calls, or has been released.
func (o *Outcome) Done() <-chan struct{} { return o.done }

// Err returns the first error.
func (o *Outcome) Err() error {
	if err := o.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Status follows Done. It is zero unless the one message among the calls is a RecvTagged.
func (o *Outcome) Status() Status { return o.status }

// tiledTask returns the call's task, if that must hear of each tile.
func (c *Call) tiledTask() *task {
	if t := c.task; t != nil && (t.hooked || t.relays) {
		return t
	}
	return nil
}

// openTaskTile points a frame at the memory through which a tile of a GPU's buffers passes.
func (x *Executor) openTaskTile(f *frame, tile int) error {
	for i := range f.transfers { // the sends of the tile that had this frame may still be reading
		if tr := &f.transfers[i]; tr.listed {
			if err := x.finish(tr); err != nil {
				return err
			}
		}
	}
	if x.current.task.hooked {
		return x.showTile(f, tile)
	}
	x.openOnGPU(f, tile)
	return nil
}

// RunQueued is Run for any collective, one that was enqueued on a stream too.
func (x *Executor) RunQueued(ctx context.Context, call *Call) error {
	if call.task == nil {
		return x.Run(ctx, call)
	}
	return x.runTask(ctx, call.task)
}

func (x *Executor) runTask(ctx context.Context, t *task) error {
	x.begin(ctx, &t.call)
	var err error
	if t.connects {
		err = x.connectTask(t)
	} else {
		err = x.pace(ctx, t)
	}
	x.onGPU = false
	if t.hooked || t.relays || t.connects {
		x.current = prepared{}
	}
	if err != nil {
		x.Abandoned.Store(true)
		x.quiesce()
		err = x.streams.release(t, err)
	}
	t.outcome.end(err)
	if err == nil && !t.captured && t.enqueued.Load() {
		t.recycle()
	}
	return err
}

// pace runs a task's call, and keeps its stream in step.
func (x *Executor) pace(ctx context.Context, t *task) error {
	if err := x.awaitArrival(ctx, t); err != nil {
		return err
	}
	if t.gated {
		t.sem.Reset()
	}
	t.replays.Add(1)
	run := x.runStaged
	if t.relays {
		run = x.runRelayed
	}
	last, err := run(ctx, t)
	if err == nil {
		err = x.awaitStream(func() bool { return t.sem.Done(last) }, x.stopped)
	}
	if err == nil {
		t.path.Add(1)
		t.sem.Finish()
	}
	return err
}

// awaitArrival waits for the stream to reach a task. Until then the call has not begun, so
// its peers see this rank as late. Graphs that were launched before it go first.
func (x *Executor) awaitArrival(ctx context.Context, t *task) error {
	s := x.streams
	arrived := func() bool { return t.gated && t.sem.Arrived() || !t.gated && t.sem.Done(1) }
	for {
		if err := s.Err(); err != nil {
			return err
		}
		var replay *task
		err := x.awaitStream(func() bool {
			if arrived() {
				return true
			}
			if t.amongGraphs {
				replay = s.graphs.arrived()
			}
			return replay != nil && replay != t
		}, x.admit)
		if err != nil || replay == nil || replay == t {
			return err
		}
		_ = x.runTask(context.Background(), replay) // Err has it
		x.begin(ctx, &t.call)
	}
}

// awaitStream waits for this rank's own stream, unless stop gives a reason not to.
func (d *driver) awaitStream(reached func() bool, stop func() error) error {
	for backoff := d.backoff(true); !reached(); {
		moved, err := d.poll()
		if moved {
			backoff.Reset()
		}
		stage := backoff.Next()
		if err == nil && stage == wait.Spinning {
			continue
		}
		if d.Closed.Load() && reached() { // its caller has seen the stream go on, and closed
			return nil
		}
		if err == nil {
			err = stop()
		}
		if err == nil && stage == wait.Parking {
			err = streamStalled(d.Env, d.call, d.ownTimeout, backoff.Since())
		}
		if err != nil {
			return err
		}
		d.idle(stage, &backoff, &d.home)
	}
	return nil
}

// streamStalled breaks the communicator if a stream has kept a call waiting past its timeout.
// The stream may be held by another call, so that one first has time to name a rank.
func streamStalled[Call fmt.Stringer](e *Env, call Call, own time.Duration, since time.Time) error {
	if timeout, name := control.Limit(own, e.Timeout); time.Since(since)-stallGrace > timeout {
		return e.giveUp(fmt.Errorf("the CUDA stream of %v made no progress in %v (%s); earlier work on it is stuck, or the GPU has failed", call, timeout, name))
	}
	return nil
}

// idle passes the time between two looks at a stream, which has no way to wake a thread.
func (e *Env) idle(stage wait.Stage, backoff *wait.Backoff, home *wait.Home) {
	switch stage {
	case wait.Spinning:
	case wait.Yielding:
		e.yield(home)
	case wait.Parking:
		wait.Doze(backoff.Since())
	}
}
