package exec

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/plan"
)

// Streams takes a communicator's calls on GPU buffers. Its methods are safe for concurrent use.
//
// A collective becomes a job (gpu_job.go) of one of two kinds. The host runs a staged one on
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
	scaled   device.Memory // for the input of a relayed job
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

// enter checks the calls' memory and their stream, and takes up their GPU if it is the first.
func (s *Streams) enter(stream cuda.Stream, calls []Call) (d *device.Device, err error) {
	if s.driver == nil {
		if s.driver, err = cuda.Load(); err != nil {
			return nil, err
		}
	}
	ordinal, unmapped := -1, error(nil)
	d = s.device.Load()
	if d != nil {
		ordinal = d.Info.Ordinal
	}
	for i := range calls {
		for buf := range s.memoryOf(&calls[i]) {
			switch on, err := s.locate(buf, calls[i].elem()); {
			case errors.Is(err, cuda.ErrUnmapped):
				unmapped = err
			case err != nil:
				return nil, err
			case ordinal >= 0 && on != ordinal:
				return nil, fmt.Errorf("a buffer is on GPU %d, but this rank of the communicator uses GPU %d; give each GPU a communicator of its own", on, ordinal)
			default:
				ordinal = on
			}
		}
	}
	if d == nil {
		if d, err = s.open(stream, ordinal); err != nil {
			return nil, cmp.Or(unmapped, err)
		}
	}
	if err := d.Enter(); err != nil {
		return nil, err
	}
	s.stream = device.Stream{GPU: d.GPU, Handle: stream}
	s.stream.Capturing, err = d.Capturing(stream)
	if err == nil && !s.stream.Capturing { // a graph's own allocations are mapped only when it runs
		err = unmapped
	}
	if err == nil {
		err = s.reserve(d, calls)
	}
	if err != nil {
		d.Leave()
		return nil, err
	}
	return d, nil
}

func (s *Streams) locate(buf []byte, elem reduce.Type) (ordinal int, err error) {
	at, alignment := uintptr(address(buf)), elem.Size()
	if elem == reduce.Complex64 || elem == reduce.Complex128 {
		alignment /= 2
	}
	if at%uintptr(alignment) != 0 {
		return 0, fmt.Errorf("the buffer at %#x is not aligned to its elements, which a GPU needs", at)
	}
	return s.driver.Locate(at, len(buf))
}

// memoryOf yields the buffers of a call that are not empty.
func (e *Env) memoryOf(call *Call) func(yield func([]byte) bool) {
	return func(yield func([]byte) bool) {
		var lists [2][][]byte
		var whole [2][]byte
		switch kind := call.Kind(); {
		case kind.PointToPoint():
			whole[0] = call.buffer()
		case kind == AllToAllV:
			lists = [...][][]byte{unsafe.Slice((*[]byte)(call.Dst), e.Size), unsafe.Slice((*[]byte)(call.Src), e.Size)}
		case kind.Uneven():
			lists[0], whole[0] = call.blocks(e.Rank, e.Size)
		default:
			for i, b := range e.buffers(call) {
				if *b.at != nil {
					whole[i] = unsafe.Slice((*byte)(*b.at), b.rows*call.bytes())
				}
			}
		}
		for _, list := range [...][][]byte{lists[0], lists[1], whole[:]} {
			for _, buf := range list {
				if len(buf) > 0 && !yield(buf) {
					return
				}
			}
		}
	}
}

func (s *Streams) open(stream cuda.Stream, ordinal int) (d *device.Device, err error) {
	if ordinal < 0 {
		if ordinal, err = s.driver.StreamDevice(stream); err != nil {
			return nil, err
		}
	}
	if d, err = device.Open(s.driver, ordinal, stream); err != nil {
		return nil, err
	}
	s.programs, s.paths = map[programKey]*program{}, map[plan.PathKind]*counter{}
	for _, path := range []plan.PathKind{plan.Staged, plan.Pinned, plan.Peer, plan.GPUDirect} {
		s.paths[path] = s.Meter.gpuCounter(path)
	}
	s.device.Store(d)
	return d, nil
}

// reserve gets the memory that calls need, so that a shortage harms nothing.
func (s *Streams) reserve(d *device.Device, calls []Call) (err error) {
	if !s.direct.tried {
		s.direct.tried = true
		s.direct.memory = s.Direct(d)
	}
	for i := 0; i < len(calls) && err == nil; i++ {
		if calls[i].Kind().PointToPoint() {
			err = s.pump.reserve(d, calls)
			break
		}
	}
	for i := 0; i < len(calls) && err == nil && s.ring.In.Host == nil; i++ {
		if !calls[i].Kind().PointToPoint() {
			bytes, _ := s.planner.Layout.Window()
			s.ring, err = d.NewRing(bytes)
		}
	}
	if err == nil && s.stream.Capturing {
		err = s.graphs.open(d)
	}
	return err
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

	j := spareJobs.Get().(*job)
	j.call, j.captured = *call, s.stream.Capturing
	if len(calls) > 1 {
		j.fused = append(j.fused, calls...)
		j.call = NewBatch(j.fused)
		j.call.Timeout = call.Timeout
	}
	j.call.job = j
	var relayed *program
	switch {
	case shares:
		relayed, err = s.share(j)
	case s.Size == 1 && j.call.Kind() < AllToAllV && !call.Scaled:
		j.window().CutInto(s.ring, 1, 1)
		j.alone = true
	default:
		relayed = s.goDirect(j)
	}
	if err == nil && relayed == nil && !j.alone && !s.stage(j) {
		err = errNoWindow(call.Signature)
	}
	if err != nil {
		return err
	}
	if err := s.submit(during, j, outcome); err != nil {
		return err
	}

	// The job may be running from here on, as it must: a full stream blocks its caller.
	sem := j.sem
	s.graphs.follow(&s.stream)
	if j.gated {
		s.stream.Arrive(sem)
	}
	s.copyOwn(call, j.alone)
	if relayed == nil {
		s.enqueueWindows(j)
	} else {
		s.launch(j, relayed, call)
		sem.Last++
	}
	s.stream.Done(sem, sem.Last)
	j.enqueued.Store(true)
	s.graphs.record(&s.stream)
	return s.stream.Flush()
}

// submit hands a job to the executor, or keeps it for its replays.
func (s *Streams) submit(ctx context.Context, j *job, outcome *Outcome) (err error) {
	if j.sem, err = s.device.Load().Semaphore(&s.stream); err != nil {
		return err
	}
	if j.path == nil {
		j.path = s.paths[plan.Staged]
	}
	if !j.relays {
		for i := range j.windows {
			j.windows[i].Follow(j.sem)
		}
		j.sem.Last++
	}
	// On the stream of the job before, this one's first copy need not wait to be given the ring.
	const perThread = 2 // the handle that is another stream on each thread
	j.amongGraphs = s.HasGraphs()
	j.gated = j.relays || j.amongGraphs || s.used && (s.latest != s.stream.Handle || s.latest == perThread)
	s.latest, s.used = s.stream.Handle, true
	if j.captured {
		s.graphs.keep(s, j)
		return nil
	}
	j.outcome = outcome
	outcome.add()
	if err = s.Queue(ctx, &j.call); err != nil {
		outcome.end(err)
		j.sem.Discard()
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

func (s *Streams) launch(j *job, p *program, call *Call) {
	l := &s.launcher
	*l = launcher{stream: &s.stream, program: p, job: j, call: *call}
	l.buffers = s.buffers(&l.call)
	if j.shares {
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
	j := &job{call: *call, connects: true, outcome: NewOutcome()}
	j.call.job = j
	d.Leave()
	if err = s.Queue(ctx, &j.call); err == nil {
		<-j.outcome.Done()
		err = j.outcome.Err()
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

// release lets the stream of a collective that has failed go on, and returns the communicator's error.
func (s *Streams) release(j *job, err error) error {
	err = s.device.Load().Fail(err)
	if !j.connects {
		s.spoil(j)
	}
	return err
}

func (s *Streams) spoil(j *job) {
	if j.shares {
		staging := s.executor.shared.Load().staging
		staging.Failed().CompareAndSwap(0, uint32(staging.LocalRank+1))
	}
	s.poison.Do(s.ring.Poison)
	j.sem.Release()
}

// Close releases every stream, in graphs too. It follows the closing of the queue.
func (s *Streams) Close() {
	// First without the lock, which a caller may hold while its stream is full.
	s.pump.wait()
	s.awaitPeers()
	s.graphs.release(s)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.pump.wait()
	s.graphs.release(s)
	s.graphs.watcher.Wait()
}

// awaitPeers gives the other ranks' kernels a moment to finish with this one's staging buffers.
func (s *Streams) awaitPeers() {
	shared := s.executor.shared.Load()
	if shared == nil || shared.staging == nil {
		return
	}
	const longest = 5 * time.Second
	staging, began := shared.staging, time.Now()
	for localRank := range staging.Geometry.Ranks {
		for staging.Calls(localRank).Load() < staging.Calls(staging.LocalRank).Load() && s.Group.Fault() == nil && time.Since(began) < longest {
			wait.Doze(began)
		}
	}
}

// Free gives back the GPU. It follows the closing of the connections.
func (s *Streams) Free() (err error) {
	detach := func() {}
	if shared := s.executor.shared.Load(); shared != nil {
		detach = shared.detach
	}
	d := s.device.Load()
	if d == nil {
		detach()
		return nil
	}
	if s.direct.memory != nil {
		err = s.direct.memory.Registration.Close()
	}
	return errors.Join(err, d.Retire(detach))
}
