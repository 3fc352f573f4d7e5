package exec

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/device"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/plan"
)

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
	messages := 0
	for i := range calls {
		if calls[i].Kind().PointToPoint() {
			messages++
		}
	}
	if messages > 0 {
		err = s.pump.reserve(d, calls)
	}
	if err == nil && messages < len(calls) {
		bytes, _ := s.planner.Layout.Window()
		err = d.PinRing(&s.ring, bytes)
	}
	if err == nil && s.stream.Capturing {
		err = s.graphs.open(d)
	}
	return err
}
