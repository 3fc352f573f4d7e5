package exec

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
)

// Streams takes a communicator's calls on GPU buffers. Its methods are safe for concurrent use.
//
// A collective becomes a task (gpu_task.go) of one of two kinds. The host runs a staged one on
// pinned copies of its buffers (gpu_staged.go). The GPU does the copies and sums of a relayed
// one (gpu_relay.go), between the GPUs of a host (gpu_shared.go) or for an adapter that reaches
// its memory (gpu_direct.go). Sends and receives are in gpu_messages.go, and captured calls
// in gpu_graphs.go.
type Streams struct {
	*Env
	StreamHooks
	executor *Executor
	planner  *plan.Planner

	device atomic.Pointer[device.Device] // from the first call
	paths  map[plan.PathKind]*counter
	direct *direct
	graphs graphs
	pump   pump

	poison sync.Once

	// mu is held while a call is enqueued, and guards the rest.
	mu       sync.Mutex
	driver   cuda.Driver
	stream   device.Stream
	ring     device.Ring
	scaled   device.Memory // for the input of a relayed task
	latest   cuda.Stream   // that of the latest collective
	used     bool          // there has been one
	programs map[programKey]*program
	launcher launcher
	lengths  []int
}

// StreamHooks is what [Streams] needs from its communicator.
type StreamHooks struct {
	// Queue has a call run by RunQueued in its turn. Borrow runs f if no call is open.
	Queue  func(context.Context, *Call) error
	Borrow func(f func())

	// Between gives the path to try between two GPUs of this host.
	Between func(busID, peerBusID string) plan.GPUPath

	// Direct returns device memory that this rank's adapters have been shown to reach, or nil.
	Direct func(*device.Device) *device.Direct
}

// NewStreams returns one that has no GPU yet. The executor must be attached.
func NewStreams(x *Executor, m *Messages, hooks StreamHooks) *Streams {
	s := &Streams{Env: x.Env, StreamHooks: hooks, executor: x, planner: x.planner, direct: &x.direct}
	s.pump.Streams, s.pump.messages = s, m
	x.streams = s
	return s
}

// Err returns the error of the first call that failed. It is set before that call's stream is released.
func (s *Streams) Err() error {
	if d := s.device.Load(); d != nil {
		return d.Err()
	}
	return nil
}

// SharesGPU reports whether ranks of this host have connected to run their calls on one GPU.
func (s *Streams) SharesGPU() bool {
	shared := s.executor.shared.Load()
	return shared != nil && shared.staging != nil && shared.oneGPU
}

// Enqueue puts calls on a stream, as one batch, and reorders the slice. ctx bounds only what
// it waits for itself, and during ends the calls. outcome may be nil.
func (s *Streams) Enqueue(ctx, during context.Context, stream cuda.Stream, calls []Call, outcome *Outcome) (err error) {
	defer func(outcome *Outcome) { outcome.end(err) }(outcome)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Closed.Load() {
		return errs.ErrClosed
	}
	if err := s.Err(); err != nil {
		return err
	}
	d, err := s.enter(stream, calls)
	if err != nil {
		return &errs.ArgumentError{Call: calls[0].Kind().String(), Err: err}
	}
	defer d.Leave()
	if s.stream.Capturing {
		during, outcome = context.Background(), nil
	}

	collectives, messages := calls[:0], s.pump.listed[:0]
	for _, call := range calls {
		if call.Kind().PointToPoint() {
			messages = append(messages, call)
		} else {
			collectives = append(collectives, call)
		}
	}
	s.pump.listed = messages
	defer clear(messages)
	for run := range s.executor.packer.runs(collectives) {
		if err := s.enqueueCollective(ctx, during, run, outcome); err != nil {
			return s.giveUpEnqueueing(err)
		}
	}
	if len(messages) == 0 {
		return nil
	}
	if !s.stream.Capturing {
		err = s.awaitGraphs(ctx, d, Send)
	}
	if err == nil {
		err = s.pump.enqueue(during, messages, outcome)
	}
	return s.giveUpEnqueueing(err)
}

// giveUpEnqueueing breaks the communicator over an error, since the peers will wait for the call.
func (s *Streams) giveUpEnqueueing(err error) error {
	if err == nil || errors.Is(err, errs.ErrClosed) {
		return err
	}
	if s.Err() == nil {
		s.Abandoned.Store(true)
		return s.device.Load().Fail(s.giveUp(err))
	}
	return s.Err()
}

// enqueueCollective enqueues one, or several that are fused.
func (s *Streams) enqueueCollective(ctx, during context.Context, calls []Call, outcome *Outcome) (err error) {
	call := &calls[0]
	shares := len(calls) == 1 && s.mayShare(call)
	if shares && s.executor.shared.Load() == nil {
		if shares, err = s.connect(ctx, call); err != nil {
			return err
		}
	}

	t := spareTasks.Get().(*task)
	t.call, t.captured = *call, s.stream.Capturing
	if len(calls) > 1 {
		t.fused = append(t.fused, calls...)
		t.call = NewBatch(t.fused)
		t.call.Timeout = call.Timeout
	}
	t.call.task = t
	var relayed *program
	switch {
	case shares:
		relayed, err = s.share(t)
	case s.Size == 1 && t.call.Kind() < AllToAllV && !call.Scaled:
		t.window().CutInto(s.ring, 1, 1)
		t.alone = true
	default:
		relayed = s.goDirect(t)
	}
	if err == nil && relayed == nil && !t.alone && !s.stage(t) {
		err = errNoWindow(call.Signature)
	}
	if err != nil {
		return err
	}
	if err := s.submit(during, t, outcome); err != nil {
		return err
	}

	// The task may be running from here on, as it must: a full stream blocks its caller.
	sem := t.sem
	s.graphs.follow(&s.stream)
	if t.gated {
		s.stream.Arrive(sem)
	}
	s.copyOwn(call, t.alone)
	if relayed == nil {
		s.enqueueWindows(t)
	} else {
		s.launch(t, relayed, call)
		sem.Last++
	}
	s.stream.Done(sem, sem.Last)
	t.enqueued.Store(true)
	s.graphs.record(&s.stream)
	return s.stream.Flush()
}

// submit hands a task to the executor, or keeps it for its replays.
func (s *Streams) submit(ctx context.Context, t *task, outcome *Outcome) (err error) {
	if t.sem, err = s.device.Load().Semaphore(&s.stream); err != nil {
		return err
	}
	if t.path == nil {
		t.path = s.paths[plan.Staged]
	}
	if !t.relays {
		for i := range t.windows {
			t.windows[i].Follow(t.sem)
		}
		t.sem.Last++
	}
	// On the stream of the task before, this one's first copy need not wait to be given the ring.
	const perThread = 2 // the handle that is another stream on each thread
	t.amongGraphs = s.HasGraphs()
	t.gated = t.relays || t.amongGraphs || s.used && (s.latest != s.stream.Handle || s.latest == perThread)
	s.latest, s.used = s.stream.Handle, true
	if t.captured {
		s.graphs.keep(s, t)
		return nil
	}
	t.outcome = outcome
	outcome.add()
	if err = s.Queue(ctx, &t.call); err != nil {
		outcome.end(err)
		t.sem.Discard()
	}
	return err
}

// copyOwn copies what a rank sends itself, where no schedule does.
func (s *Streams) copyOwn(call *Call, alone bool) {
	dst, src := call.Dst, call.Src
	bytes := call.bytes()
	switch {
	case call.Kind() == AllToAllV:
		own := unsafe.Slice((*[]byte)(src), s.Size)[s.Rank]
		dst, src = address(unsafe.Slice((*[]byte)(dst), s.Size)[s.Rank]), address(own)
		bytes = len(own)
	case !alone:
		return
	}
	if src != nil && dst != src {
		s.stream.Copy(uintptr(dst), bytes, uintptr(src), bytes, bytes, 1)
	}
}

func (s *Streams) launch(t *task, p *program, call *Call) {
	l := &s.launcher
	*l = launcher{stream: &s.stream, program: p, task: t, call: *call}
	l.buffers = s.buffers(&l.call)
	if t.shares {
		l.staging = s.executor.shared.Load().staging
	}
	l.enqueue()
}

func (s *Streams) mayShare(call *Call) bool {
	return s.executor.isLong(call.Signature) && s.executor.mayRunOnGPUs(call.Signature, s.program(call.key(call.bytes())))
}

// connect sets up the GPUs' staging buffers with the peers, and reports whether the call uses them.
func (s *Streams) connect(ctx context.Context, call *Call) (shares bool, err error) {
	if s.stream.Capturing { // the peers are running nothing
		return false, nil
	}
	d := s.device.Load()
	if err := s.awaitGraphs(ctx, d, call.Kind()); err != nil {
		return false, err
	}
	t := &task{call: *call, connects: true, outcome: NewOutcome()}
	t.call.task = t
	d.Leave()
	if err = s.Queue(ctx, &t.call); err == nil {
		<-t.outcome.Done()
		err = t.outcome.Err()
	}
	err = cmp.Or(err, d.Enter())
	return s.mayShare(call), err
}

// program returns the caller's own copy of one, which has no connections.
func (s *Streams) program(key programKey) *program {
	if s.programs[key] == nil {
		if len(s.programs) >= maxPrograms {
			clear(s.programs)
		}
		s.programs[key] = s.executor.build(s.executor.choose(key), key)
	}
	return s.programs[key]
}

// noPeerAccess says why this rank's GPU is not to reach another, or nothing.
func (s *Streams) noPeerAccess(d *device.Device, peer gpuOffer) string {
	path := s.Between(d.Info.BusID, string(bytes.TrimRight(peer.busID[:], "\x00")))
	if path.Kind != plan.Peer {
		return path.Why
	}
	if path.Assumed {
		s.Log.Debug("trying peer access", "why", path.Why)
	}
	return ""
}
