package transporttest

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/weftccl/weft/transport"
)

// gpuArena is registered GPU memory that requests are cut from.
type gpuArena struct {
	io.Closer
	buf, view []byte
}

// arena registers room for requests of those lengths with one end.
func (f *fixture) arena(side int, lengths ...int) *gpuArena {
	f.Helper()
	if f.GPU == nil {
		f.Fatal("Options.GPU is not set")
	}
	size := 0
	for _, length := range lengths {
		size += length + 2*guardLength
	}
	m, view := f.GPU.AllocGPU(f.TB, size)
	registrar, ok := f.endpoint(side).(transport.GPURegistrar)
	if !ok {
		f.Fatal("the endpoint is not a GPURegistrar")
	}
	pin, err := registrar.RegisterGPU(m)
	f.must("RegisterGPU", err)
	f.Cleanup(func() { _ = pin.Close() }) // before the memory goes; a check may have closed it
	return &gpuArena{pin, m.Buf, view}
}

// request returns one in GPU memory or, for a nil arena, in host memory.
func (a *gpuArena) request(length int) *request {
	if a == nil {
		return newRequest(length)
	}
	size := length + 2*guardLength
	r := &request{Request: transport.Request{Buf: a.buf[guardLength:][:length], GPU: true}, padded: a.view[:size]}
	copy(r.padded, bytes.Repeat([]byte{guardByte}, size))
	a.buf, a.view = a.buf[size:], a.view[size:]
	return r
}

func checkGPU(f *fixture) {
	lengths := append(append(f.classes(), 1), f.mixedLengths(f.Messages/10)...)
	room := slices.Repeat(lengths, 3)
	// One end registers before it connects, and the other after.
	from := f.arena(0, room...)
	a, b := f.pair()
	to := f.arena(1, room...)
	for _, e := range []*end{a, b} {
		if carrier, ok := e.Conn.(transport.GPUCarrier); !ok || !carrier.CarriesGPU() {
			f.Fatal("the connection does not say that it carries GPU memory")
		}
	}
	for round, name := range []string{"GPU to GPU", "host to GPU", "GPU to host", "mixed"} {
		var recvs []*request
		for i, length := range lengths {
			kinds := [][2]*gpuArena{{from, to}, {nil, to}, {from, nil}, {nil, nil}}[round]
			if name == "mixed" {
				kinds = [2]*gpuArena{[]*gpuArena{from, nil}[i%2], []*gpuArena{to, nil}[i/2%2]}
			}
			a.sendFrom(kinds[0].request(length), i)
			recvs = append(recvs, kinds[1].request(length))
			b.postRecv(recvs[i])
		}
		f.concurrently(name, a.sleepUntilDone, b.sleepUntilDone)
		for i, r := range recvs {
			f.must(name, r.verify(i, lengths[i]))
		}
	}
}

func checkGPUTruncation(f *fixture) {
	a, b := f.pair()
	long := f.Large / 2
	from, to := f.arena(0, 9, long, 9, long, 8), f.arena(1, 8, 8, 8, 8, 100)
	lengths := []int{9, long, 9, long, 9, long, 8}
	senders, receivers := []*gpuArena{from, from, nil, nil, from, from, from}, []*gpuArena{to, to, to, to, nil, nil, to}
	var recvs []*request
	for i, length := range lengths {
		a.sendFrom(senders[i].request(length), i)
		recvs = append(recvs, receivers[i].request(8))
		b.postRecv(recvs[i])
	}
	f.finish("messages that do not fit", a, b)
	for i, r := range recvs {
		f.must("messages that do not fit, and then one that does", r.verify(i, lengths[i]))
	}
}

func checkGPUAfterPeerClosed(f *fixture) {
	a, b := f.pair()
	r := f.arena(1, 1000).request(1000)
	a.send(0, 1000)
	f.finish("a short send", a)
	f.must("Close", a.closeAndFlush())
	time.Sleep(f.Settle)
	b.postRecv(r)
	f.finish("a message that was sent before Close", b)
	f.must("a message that was sent before Close", r.verify(0, 1000))
}

func checkGPUAllocations(f *fixture) {
	lengths := f.allocationLengths()
	from, to := f.arena(0, lengths...), f.arena(1, slices.Repeat(lengths, 2)...)
	f.countAllocations(from, to)
	f.countAllocations(nil, to)
}

// checkGPUDeregistered wants an error, where host memory would be staged.
func checkGPUDeregistered(f *fixture) {
	for _, length := range []int{8, f.Large} {
		for side := range 2 {
			a, b := f.pair()
			var arenas [2]*gpuArena
			arenas[side] = f.arena(side, length)
			send, recv := arenas[0].request(length), arenas[1].request(length)
			if side == 0 {
				a.sendFrom(send, 0)
			} else {
				b.postRecv(recv)
			}
			f.must("closing a registration", arenas[side].Close())
			if side == 0 {
				b.postRecv(recv)
			} else {
				a.sendFrom(send, 0)
			}
			if err := drive(f.Timeout, a, b); err == nil || errors.Is(err, errHung) {
				f.Fatalf("%d bytes whose registration is closed: got %v, want a failed connection", length, err)
			}
		}
	}
}
