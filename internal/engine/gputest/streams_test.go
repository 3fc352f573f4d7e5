//go:build linux

package gputest

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

// warm sets up every path, which may wait for the peers.
func warm(r *rank) error {
	return all(one(sum(long)), one(sum(short)), exchange(1))(r)
}

// A stream that takes few operations blocks the caller until the call has begun to run.
func TestAFullStreamIsNoDeadlock(t *testing.T) {
	for _, path := range paths[:3] {
		t.Run(path.name, func(t *testing.T) {
			skipIfShort(t, path.name != "peer")
			standIn(t, fakecuda.Options{Queue: 2})
			job(t, 2, all(collectives(long), exchange(long)), path.option)
		})
	}
}

func TestEnqueueingAllocatesNothing(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector drops what is pooled")
	}
	standIn(t, fakecuda.Options{MaxDelay: -1, Queue: 1 << 14})
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection empties the pools
	for _, count := range []int{short, middling} {
		var allocations float64
		job(t, 2, all(warm, func(r *rank) (err error) {
			buf := weft.DeviceBuffer(r.gpu.Alloc(4*count), count, weft.TypeInt32)
			call := weft.Call{Kind: weft.KindAllReduce, Type: weft.TypeInt32, Dst: buf, Src: buf, Stream: r.on()}
			const calls = 50
			run := func() {
				for range calls {
					err = cmp.Or(err, r.Do(r.ctx, &call))
				}
				err = cmp.Or(err, r.gpu.Synchronize(r.stream))
			}
			// The first runs are behind a stream that is held, so that they make as many jobs as any can need.
			for range 2 {
				r.gpu.Delay(r.stream, 50*time.Millisecond)
				run()
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			run()
			runtime.ReadMemStats(&after)
			if r.Rank() == 0 {
				allocations = float64(after.Mallocs-before.Mallocs) / calls
			}
			return cmp.Or(err, r.Barrier(r.ctx))
		}))
		if allocations >= 1 {
			t.Errorf("two ranks allocate %v times in a call of %d elements", allocations, count)
		}
	}
}

func TestBadArgumentsHarmNothing(t *testing.T) {
	fake := standIn(t, fakecuda.Options{})
	job(t, 1, func(r *rank) error {
		other, err := testgpu.Open(1)
		if err != nil {
			return err
		}
		defer other.Close()
		at := r.gpu.Alloc(2 << 20)
		good := weft.Call{Kind: weft.KindAllReduce, Type: weft.TypeInt32, Dst: weft.DeviceBuffer(at, 4, weft.TypeInt32), Stream: r.on()}
		good.Src = good.Dst
		refused := func(text string, change func(*weft.Call)) {
			call := good
			change(&call)
			err = errors.Join(err, wantError[*weft.ArgumentError](r.Do(r.ctx, &call), text))
		}
		fake.Set(func(o *fakecuda.Options) { o.RefusePin = true })
		refused("pin", func(*weft.Call) {})
		fake.Set(func(o *fakecuda.Options) { o.RefusePin = false })
		refused("host memory", func(c *weft.Call) { c.Src = make([]byte, 16) })
		refused("no Stream", func(c *weft.Call) { c.Stream = weft.Stream{} })
		refused("no Stream", func(c *weft.Call) {
			*c = weft.Call{Kind: weft.KindAllToAllV, DstBlocks: [][]byte{c.Dst[8:]}, SrcBlocks: [][]byte{make([]byte, 8)}}
		})
		refused("aligned", func(c *weft.Call) { c.Src = weft.DeviceBuffer(at+101, 4, weft.TypeInt32) })
		refused("allocation", func(c *weft.Call) { c.Src = weft.DeviceBuffer(at+2<<20-4, 4, weft.TypeInt32) })
		refused("memory", func(c *weft.Call) { c.Src = weft.DeviceBuffer(0, 4, weft.TypeInt32) })
		refused("memory", func(c *weft.Call) { c.Src = weft.DeviceBuffer(^uintptr(15), 4, weft.TypeInt32) })
		refused("stream", func(c *weft.Call) { c.Stream = weft.CUDAStream(uintptr(other.NewStream())) })
		err = errors.Join(err, r.Start(r.ctx, &good).Wait())
		refused("on GPU 1", func(c *weft.Call) { c.Src = weft.DeviceBuffer(other.Alloc(16), 4, weft.TypeInt32) })
		sends := slices.Repeat([]weft.Call{{Kind: weft.KindSend, Src: good.Src, Stream: r.on()}}, 513)
		err = errors.Join(err, wantError[*weft.ArgumentError](r.DoBatch(r.ctx, sends), "at most 512"))
		fake.Set(func(o *fakecuda.Options) { o.RefusePin = true })
		refused("pin", func(c *weft.Call) { c.Kind = weft.KindSend })
		barrier := weft.Call{Kind: weft.KindBarrier}
		return errors.Join(err, wantError[*weft.ArgumentError](r.DoBatch(r.ctx, []weft.Call{good, barrier}), "Stream"), r.Start(r.ctx, &good).Wait(), r.Err())
	})
}

// A rank with no block of its own still has a part in the call, which its stream must wait for.
func TestAStreamWaitsForTheWholeCall(t *testing.T) {
	standIn(t, fakecuda.Options{})
	job(t, 2, func(r *rank) error {
		const bytes = 8 << 20
		call := weft.Call{Kind: weft.KindScatterV, Type: weft.TypeUint8, Stream: r.on()}
		if r.Rank() == 0 {
			call.Dst = weft.DeviceBuffer(r.gpu.Alloc(bytes), bytes, weft.TypeUint8)
			call.SrcBlocks = [][]byte{call.Dst, nil}
		}
		return cmp.Or(r.Do(r.ctx, &call), r.gpu.Synchronize(r.stream), r.Close(), r.Err())
	})
}

func TestARefusalToPinLeaksNothing(t *testing.T) {
	fake := standIn(t, fakecuda.Options{MostPinned: 6 << 20}) // room for half of the ring
	job(t, 1, func(r *rank) error {
		refused := wantError[*weft.ArgumentError](r.enqueueBarrier(), "pin")
		fake.Set(func(o *fakecuda.Options) { o.MostPinned = 10 << 20 })
		return cmp.Or(refused, r.enqueueBarrier(), r.gpu.Synchronize(r.stream), r.Err())
	})
}

func TestSharesGPU(t *testing.T) {
	for _, gpus := range []int{1, 2} {
		t.Run(fmt.Sprint(gpus), func(t *testing.T) {
			fakecuda.Install(t, fakecuda.Options{Devices: gpus})
			job(t, 2, all(warm, func(r *rank) error {
				if r.SharesGPU() != (gpus == 1) {
					return fmt.Errorf("SharesGPU is %v", r.SharesGPU())
				}
				return nil
			}))
		})
	}
}
