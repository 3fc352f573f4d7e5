//go:build linux

// Package gputest tests calls on GPU buffers through the public API: on the stand-in
// driver, or with TESTGPU=real on the machine's GPUs.
package gputest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{
		"everything": testjob.Role(onGPU(everything, nil)),
		"types":      testjob.Role(onGPU(everyTypeAndOp, nil)),
		"killed":     testjob.Role(onGPU(oneIsKilled, nil)),
	})
}

// standIn is for ranks that share a process. On a real GPU their streams would share hardware
// queues, in which one rank's copy can lie behind another's wait.
func standIn(t *testing.T, options fakecuda.Options) *fakecuda.Driver {
	t.Helper()
	if testgpu.Real() {
		t.Skip("runs on the stand-in")
	}
	return fakecuda.Install(t, options)
}

// skipIfShort leaves a case to the full run.
func skipIfShort(t *testing.T, long bool) {
	t.Helper()
	if long && testing.Short() {
		t.Skip("not a short test")
	}
}

// noise has a prime length, so that no data which is out of place by whole chunks looks right.
var noise = sync.OnceValue(func() []byte {
	random := make([]byte, 1_000_003)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // it never fails
	return random
})

// rank is one end of a job, with a stream on a GPU.
type rank struct {
	*weft.Comm
	ctx    context.Context
	gpu    *testgpu.Device
	stream cuda.Stream
	random *rand.Rand

	onHost bool // it passes host buffers where the others pass their GPUs'

	// Three equal parts of device memory: before, during and after a call. The host's
	// are the input, the host's result and the GPU's.
	memory uintptr
	host   []byte
	room   int
}

func (r *rank) neighbours() (next, previous int) {
	return (r.Rank() + 1) % r.Size(), (r.Rank() + r.Size() - 1) % r.Size()
}

func (r *rank) onNewStream() *rank {
	return &rank{Comm: r.Comm, ctx: r.ctx, gpu: r.gpu, stream: r.gpu.NewStream(), random: r.random}
}

type body func(r *rank) error

// onGPU runs a body, and hands its GPU to a function that will close it.
func onGPU(run body, keep func(*testgpu.Device)) testjob.Body {
	return func(ctx context.Context, c *weft.Comm) error {
		gpu, err := testgpu.Open(c.Rank())
		if err != nil {
			return err
		}
		if keep != nil {
			keep(gpu)
		}
		r := &rank{Comm: c, ctx: ctx, gpu: gpu, stream: gpu.NewStream(), random: rand.New(rand.NewPCG(1, uint64(c.Rank())))}
		return cmp.Or(run(r), gpu.Err())
	}
}

// job runs a body on n ranks in this process. Freeing waits for every rank's streams, so it comes last.
func job(t *testing.T, n int, run body, options ...testjob.Option) {
	t.Helper()
	testjob.Run(t, n, onGPU(run, closeAtEnd(t)), options...)
}

// freeRetired frees the memory of communicators that a graph or a stream has outlived.
func freeRetired(t *testing.T) {
	t.Helper()
	job(t, 1, func(r *rank) error { return cmp.Or(r.enqueueBarrier(), r.gpu.Synchronize(r.stream)) })
}

func (r *rank) enqueueBarrier() error {
	return r.Do(r.ctx, &weft.Call{Kind: weft.KindBarrier, Stream: r.on()})
}

func closeAtEnd(t *testing.T) func(*testgpu.Device) {
	var mu sync.Mutex
	return func(gpu *testgpu.Device) {
		mu.Lock()
		defer mu.Unlock()
		t.Cleanup(func() {
			if err := gpu.Close(); err != nil {
				t.Error(err)
			}
		})
	}
}

func processes(t *testing.T, n int, role string, env ...string) {
	t.Helper()
	if _, stderr, err := testrank.Spawn(t, n, role, env...); err != nil {
		t.Errorf("%v\n%s", err, stderr)
	}
}

func sockets(c *weft.Config)      { c.Transports = []string{"socket"} }
func twoHosts(c *weft.Config)     { c.HostID = fmt.Sprint("host", c.Rank/2) }
func noPeers(c *weft.Config)      { c.P2PDisable = true }
func reproducible(c *weft.Config) { c.Reproducible = true }

func algo(name string) testjob.Option { return func(c *weft.Config) { c.Algo = name } }

func timeout(d time.Duration) testjob.Option { return func(c *weft.Config) { c.Timeout = d } }

// arena lays buffers out in some memory, with a gap after each that no call may touch.
type arena struct {
	memory []byte // nil while it only measures
	used   int
}

func (a *arena) take(count int, elem weft.Type) []byte {
	size := elem.Size()
	at := (a.used+15)&^15 + size // aligned to no more than an element
	a.used = at + count*size + 1
	if a.memory == nil {
		return make([]byte, 0, 1)
	}
	return a.memory[at : at+count*size]
}

// layout makes some calls of a rank.
type layout func(a *arena) []weft.Call

// trial is a layout, with its input and the host's result. It lasts until its rank's next.
type trial struct {
	*rank
	layout           layout
	input, want, got []byte
}

func (r *rank) trial(l layout) *trial {
	var measured arena
	l(&measured)
	bytes := measured.used + 16
	if bytes > r.room {
		r.room = (bytes + bytes/8 + 255) &^ 255
		r.memory, r.host = r.gpu.Alloc(3*r.room), r.gpu.HostAlloc(3*r.room)
	}
	return &trial{rank: r, layout: l, input: r.host[:bytes], want: r.host[r.room:][:bytes], got: r.host[2*r.room:][:bytes]}
}

// runOnHost makes a new input, and finds what the calls make of it on the host.
func (t *trial) runOnHost() error {
	for at := copy(t.input, noise()[t.random.IntN(len(noise())):]); at < len(t.input); {
		at += copy(t.input[at:], noise())
	}
	for _, call := range t.layout(&arena{memory: t.input}) {
		for i := 0; call.Type == weft.TypeBool && i < len(call.Src); i++ {
			call.Src[i] &= 1
		}
	}
	copy(t.want, t.input)
	t.gpu.Upload(t.memory, t.input)
	return t.DoBatch(t.ctx, t.layout(&arena{memory: t.want}))
}

// enqueue puts the calls between two copies of the application's, which they must not pass.
func (t *trial) enqueue() error {
	during := t.memory + uintptr(t.room)
	t.gpu.Copy(t.stream, during, t.memory, len(t.input))
	calls := t.layout(&arena{memory: weft.DeviceBuffer(during, len(t.input), weft.TypeUint8)})
	for i := range calls {
		calls[i].Stream = weft.CUDAStream(uintptr(t.stream))
	}
	var err error
	if len(calls) == 1 {
		err = t.Do(t.ctx, &calls[0])
	} else {
		err = t.DoBatch(t.ctx, calls)
	}
	t.gpu.Copy(t.stream, during+uintptr(t.room), during, len(t.input))
	return err
}

func (t *trial) result() ([]byte, error) {
	err := t.gpu.Synchronize(t.stream)
	return t.gpu.DownloadInto(t.got, t.memory+2*uintptr(t.room)), cmp.Or(err, t.Err())
}

func (t *trial) check(got []byte, err error) error {
	if err == nil && !bytes.Equal(got, t.want) {
		at := 0
		for got[at] == t.want[at] {
			at++
		}
		err = fmt.Errorf("byte %d of %d is %#x, and on the host %#x", at, len(got), got[at], t.want[at])
	}
	if err != nil {
		call := t.layout(&arena{memory: t.input})[0]
		return fmt.Errorf("%v of %v, %v, with %d and %d bytes: %w", call.Kind, call.Type, call.Op, len(call.Dst), len(call.Src), err)
	}
	return nil
}

// compare runs some calls on the host and then on the GPU, which must give the same bits.
func (r *rank) compare(l layout) error {
	t := r.trial(l)
	if err := t.runOnHost(); err != nil {
		return err
	}
	if r.onHost {
		return t.check(t.input, t.DoBatch(t.ctx, l(&arena{memory: t.input})))
	}
	if err := t.enqueue(); err != nil {
		return t.check(nil, err)
	}
	return t.check(t.result())
}

// shape is a call whose buffers have yet to be laid out.
type shape struct {
	weft.Call
	count   int
	inPlace bool
}

// call lays a shape out. Uneven blocks have about its count, or are empty or short.
func (r *rank) call(a *arena, s shape) weft.Call {
	call := s.Call
	me, n := r.Rank(), r.Size()
	uneven := func(i int) int { return []int{s.count, s.count / 3, min(s.count, 5), 0, s.count + 7}[i%5] }
	list := func(count func(rank int) int) (blocks [][]byte) {
		for rank := range n {
			blocks = append(blocks, a.take(count(rank), call.Type))
		}
		return blocks
	}
	dstBlocks, srcBlocks := call.Kind.Blocks(n, me == call.Root)
	switch dstList, srcList := call.Kind.Lists(me == call.Root); {
	case dstList && srcList:
		call.DstBlocks = list(func(peer int) int { return uneven(me * peer) })
		call.SrcBlocks = call.DstBlocks
		if !s.inPlace {
			call.SrcBlocks = list(func(peer int) int { return uneven(me * peer) })
		}
		return call
	case dstList:
		call.DstBlocks = list(uneven)
	case srcList:
		call.SrcBlocks = list(uneven)
	}
	count := s.count
	if call.Kind > weft.KindAllToAllV && call.Kind < weft.KindSend {
		count = uneven(me)
	}
	call.Dst, call.Src = a.take(dstBlocks*count, call.Type), a.take(srcBlocks*count, call.Type)
	switch own := count * call.Type.Size(); {
	case !s.inPlace || a.memory == nil:
	case call.DstBlocks != nil:
		call.Src = call.DstBlocks[me]
	case dstBlocks == srcBlocks:
		call.Dst = call.Src
	case dstBlocks > srcBlocks && srcBlocks > 0:
		call.Src = call.Dst[me*own:][:own]
	case dstBlocks > 0 && srcBlocks > 0:
		call.Dst = call.Src[me*own:][:own]
	}
	return call
}

func (r *rank) layout(shapes ...shape) layout {
	return func(a *arena) (calls []weft.Call) {
		for _, s := range shapes {
			calls = append(calls, r.call(a, s))
		}
		return calls
	}
}

func sum(count int) shape {
	return shape{Call: weft.Call{Kind: weft.KindAllReduce, Type: weft.TypeInt32}, count: count}
}

// took checks that the calls on the GPU took these paths, and no other.
func (r *rank) took(paths ...string) error {
	// A call is counted a moment after its stream has gone on.
	barrier := weft.Call{Kind: weft.KindBarrier}
	if err := r.Do(r.ctx, &barrier); err != nil {
		return err
	}
	got := r.Stats().GPUPaths
	if !r.onHost && !slices.Equal(slices.Sorted(maps.Keys(got)), slices.Sorted(slices.Values(paths))) {
		return fmt.Errorf("the calls took the paths %v, want %v", got, paths)
	}
	return nil
}

// all runs bodies in turn.
func all(bodies ...body) body {
	return func(r *rank) error {
		for _, run := range bodies {
			if err := run(r); err != nil {
				return err
			}
		}
		return nil
	}
}

func one(s shape) body { return func(r *rank) error { return r.compare(r.layout(s)) } }

// together returns when both of two ranks have come. A Barrier would not do before a
// fault, which may fail the Barrier of the other rank.
func together() body {
	met := make(chan struct{})
	return func(r *rank) error {
		select {
		case met <- struct{}{}:
		case <-met:
		case <-r.ctx.Done():
		}
		return r.ctx.Err()
	}
}

func took(paths ...string) body { return func(r *rank) error { return r.took(paths...) } }

// wantError checks that err has a type, and holds a text.
func wantError[T error](err error, text string) error {
	if _, ok := errors.AsType[T](err); !ok || !bytes.Contains([]byte(err.Error()), []byte(text)) {
		return fmt.Errorf("got the error %q, want a %T with %q", fmt.Sprint(err), *new(T), text)
	}
	return nil
}
