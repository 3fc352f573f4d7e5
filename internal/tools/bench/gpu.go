package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan/place"
)

// loneCalls is how many calls are enqueued on an idle stream for a row.
const loneCalls = 15

// findGPU returns the GPU that Device names, or no driver for host memory.
func (o *Options) findGPU() (driver cuda.Driver, ordinal int, err error) {
	name, index, numbered := strings.Cut(strings.ToLower(o.Device), ":")
	if !numbered && (name == "" || name == "cpu" || name == "host") {
		return nil, 0, nil
	}
	if numbered {
		ordinal, err = strconv.Atoi(index)
	}
	if name != "cuda" && name != "gpu" || err != nil || ordinal < 0 {
		return nil, 0, fmt.Errorf("--device %q: want cpu, cuda or cuda:N", o.Device)
	}
	if o.Alloc {
		return nil, 0, errors.New("--alloc takes host memory, so it does not go with --device cuda")
	}
	var all []cuda.Device
	if driver, err = cuda.Load(); err == nil {
		all, err = driver.Devices()
	}
	switch {
	case err != nil:
		return nil, 0, fmt.Errorf("--device %s: %w", o.Device, err)
	case ordinal >= len(all):
		return nil, 0, fmt.Errorf("--device %s: this process sees %s", o.Device, human.Count(len(all), "GPU"))
	case !numbered:
		ordinal = int(place.LocalRank(os.Getenv)) % len(all)
	}
	return driver, ordinal, nil
}

// gpu holds a copy on the device of each of the meter's buffers. Inputs are written, and
// results checked, in the host's.
type gpu struct {
	cuda.GPU
	stream  cuda.Stream
	mirrors []mirror
	undo    []func() error
}

// mirror is one buffer: the host's copy, the address at which the GPU reaches that, and the GPU's own.
type mirror struct {
	host        []byte
	pinned, own uintptr
}

// openGPU returns nil for host memory.
func (o *Options) openGPU() (*gpu, error) {
	driver, ordinal, err := o.findGPU()
	if driver == nil {
		return nil, err
	}
	g := &gpu{}
	if g.GPU, err = driver.Open(ordinal); err != nil {
		return nil, err
	}
	err = g.entered(func() (err error) {
		g.stream, err = g.NewStream()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	g.undo = append(g.undo, func() error { return g.DestroyStream(g.stream) })
	return g, nil
}

func (g *gpu) entered(f func() error) error {
	if err := g.Enter(); err != nil {
		return err
	}
	defer g.Leave()
	return f()
}

func (g *gpu) free() error {
	err := g.entered(func() (err error) {
		for _, undo := range slices.Backward(g.undo) {
			err = errors.Join(err, undo())
		}
		return err
	})
	return errors.Join(err, g.Close())
}

// newBuffer returns the host's copy of a new buffer.
func (g *gpu) newBuffer(size int) ([]byte, error) {
	page := os.Getpagesize()
	host, err := syscall.Mmap(-1, 0, (size/page+1)*page, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	g.undo = append(g.undo, func() error { return syscall.Munmap(host) })
	m := mirror{host: host}
	err = g.entered(func() (err error) {
		if m.pinned, err = g.Pin(host); err != nil {
			return err
		}
		g.undo = append(g.undo, func() error { return g.Unpin(host) })
		if m.own, err = g.Alloc(len(host)); err != nil {
			return err
		}
		g.undo = append(g.undo, func() error { return g.Free(m.own) })
		return nil
	})
	g.mirrors = append(g.mirrors, m)
	return host[:size], err
}

// find returns the mirror of a part of a buffer.
func (g *gpu) find(part []byte) mirror {
	for _, m := range g.mirrors {
		if at := uintptr(unsafe.Pointer(unsafe.SliceData(part))) - uintptr(unsafe.Pointer(&m.host[0])); at < uintptr(len(m.host)) {
			return mirror{part, m.pinned + at, m.own + at}
		}
	}
	return mirror{}
}

// adopt moves a call to the GPU's buffers and stream.
func (g *gpu) adopt(call *weft.Call) {
	onGPU := func(part []byte) []byte {
		if len(part) == 0 {
			return nil
		}
		return weft.DeviceBuffer(g.find(part).own, len(part), weft.TypeUint8)
	}
	call.Stream = weft.CUDAStream(uintptr(g.stream))
	call.Dst, call.Src = onGPU(call.Dst), onGPU(call.Src)
	for i := range call.DstBlocks {
		call.DstBlocks[i], call.SrcBlocks[i] = onGPU(call.DstBlocks[i]), onGPU(call.SrcBlocks[i])
	}
}

// move copies spans to the GPU, or from it.
func (g *gpu) move(spans []span, toGPU bool) error {
	return g.entered(func() (err error) {
		for _, s := range spans {
			m := g.find(s.data)
			dst, src := m.pinned, m.own
			if toGPU {
				dst, src = src, dst
			}
			err = cmp.Or(err, g.Copy(g.stream, dst, 0, src, 0, len(s.data), 1))
		}
		return cmp.Or(err, g.Synchronize(g.stream))
	})
}

// finish waits for the calls that have only been enqueued.
func (m *meter) finish() error {
	if m.gpu == nil {
		return nil
	}
	err := m.gpu.entered(func() error { return m.gpu.Synchronize(m.gpu.stream) })
	return cmp.Or(m.comm.Err(), err)
}

// timeLoneCalls returns the slowest rank's median seconds in Do, and until the stream is done.
// The timed loops cannot tell: their calls overlap, and wait for room in the stream's queue.
func (m *meter) timeLoneCalls(ctx context.Context) (enqueue, latency float64, err error) {
	var enqueued, finished []float64
	calls := float64(max(len(m.calls), 1))
	for range loneCalls {
		if err := m.comm.Barrier(ctx); err != nil {
			return 0, 0, err
		}
		start := time.Now()
		if err := m.enqueue(ctx, 1); err != nil {
			return 0, 0, err
		}
		enqueued = append(enqueued, time.Since(start).Seconds()/calls)
		if err := m.finish(); err != nil {
			return 0, 0, err
		}
		finished = append(finished, time.Since(start).Seconds()/calls)
	}
	slowest := []float64{Median(enqueued), Median(finished)}
	err = weft.AllReduce(ctx, m.comm, slowest, slowest, weft.Max)
	return slowest[0], slowest[1], err
}

// pathsSince names the paths that this rank's calls have taken since some counts.
func (m *meter) pathsSince(before map[string]uint64) string {
	now := m.comm.Stats().GPUPaths
	maps.DeleteFunc(now, func(path string, calls uint64) bool { return calls == before[path] })
	return strings.Join(slices.Sorted(maps.Keys(now)), ",")
}
