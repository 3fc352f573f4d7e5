package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/tools/devices"
)

const (
	gpuCheck = "gpu"

	// trialPinned is the most that a communicator pins.
	trialPinned = 128 << 20
	// trialTimeout leaves the driver time to compile the kernels.
	trialTimeout = 2 * time.Minute
)

// listGPUs reports the GPUs and their paths. What is amiss is no problem, since jobs on host memory still run.
func (r *Report) listGPUs(gpus devices.List) {
	for _, gpu := range gpus {
		if !gpu.Used {
			r.add(gpuCheck, Warning, "mend the driver if a job is to use GPU buffers", "%s", gpu.Reason)
			continue
		}
		r.ok(gpuCheck, "%s at %v: %s", gpu.Name, gpu.Details["busid"], gpu.Reason)
		for _, p := range gpu.Paths {
			const format = "%s to %s: %s, since %s"
			if p.Assumed {
				r.add(gpuCheck, Note, "give a container its /sys, or describe the host in WEFT_TOPO_FILE", format, gpu.Name, p.Target(), p.Kind, p.Why)
			} else {
				r.ok(gpuCheck, format, gpu.Name, p.Target(), p.Kind, p.Why)
			}
		}
	}
}

// tryGPUs tries every GPU or, in a job, one for each rank, since a context takes much of a GPU's memory.
func (r *Report) tryGPUs(ctx context.Context, gpus devices.List, rank, ranks int) {
	for ordinal, gpu := range gpus {
		if !gpu.Used || ranks > 1 && ordinal != rank%len(gpus) {
			continue
		}
		done := make(chan error, 1)
		go func() { done <- tryGPU(ordinal) }()
		var err error
		select {
		case err = <-done:
		case <-ctx.Done():
			return
		case <-time.After(trialTimeout):
			err = fmt.Errorf("it has not answered in %v", trialTimeout)
		}
		if err != nil {
			r.add(gpuCheck, Warning, "see whether nvidia-smi shows it busy or in error", "calls on the buffers of %s would fail: %v", gpu.Name, err)
		} else {
			r.ok(gpuCheck, "%s pins %v, runs weft's kernels, and lets a stream wait for the host", gpu.Name, human.Size(trialPinned))
		}
	}
}

func tryGPU(ordinal int) (err error) {
	driver, err := cuda.Load()
	if err != nil {
		return err
	}
	g, err := driver.Open(ordinal)
	if err != nil {
		return err
	}
	defer g.Close()
	if err := g.Enter(); err != nil {
		return err
	}
	defer g.Leave()
	segment, err := shmem.Create(trialPinned)
	if err != nil {
		return err
	}
	defer segment.Close()
	pinned, err := g.Pin(segment.Mem)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, g.Unpin(segment.Mem)) }()
	own, err := g.Alloc(1 << 20)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, g.Free(own)) }()
	return tryStream(g, segment.Mem, pinned, own)
}

// tryStream has the default stream wait for the host, and then double what the host wrote meanwhile.
func tryStream(g cuda.GPU, host []byte, pinned, own uintptr) error {
	const at, size = 4096, 4096
	ready, data := (*atomic.Uint32)(unsafe.Pointer(&host[0])), host[at:at+size]
	double := &ptx.Work{Routine: ptx.Fold, Type: reduce.Uint8, Op: reduce.Sum, Bytes: size, To: ptx.Operand{own}, From: []ptx.Operand{{own}, {own}}}
	// Under CUDA_LAUNCH_BLOCKING the calls below wait for the stream, so they cannot be what releases it.
	time.AfterFunc(20*time.Millisecond, func() {
		copy(data, bytes.Repeat([]byte{21}, size))
		ready.Store(1)
	})
	err := cmp.Or(g.Signal(0, 0, 0, pinned, 1), g.Copy(0, own, 0, pinned+at, 0, size, 1), g.Launch(0, double),
		g.Copy(0, pinned+at, 0, own, 0, size, 1), g.Synchronize(0))
	for ready.Load() == 0 {
		time.Sleep(time.Millisecond)
	}
	if err == nil && bytes.Count(data, []byte{42}) != size {
		return errors.New("a sum behind a stream's wait came out wrong")
	}
	return err
}
