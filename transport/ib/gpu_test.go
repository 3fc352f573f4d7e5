//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// gpuBuffer is registered GPU memory, and the test's own view of it.
type gpuBuffer struct{ buf, view []byte }

// gpu closes the descriptor at once, as NCCL does.
func (r *rank) gpu(t *testing.T, size int) gpuBuffer {
	t.Helper()
	m, view := fakecuda.AdapterMemory(t, size)
	var err error
	m.FD, err = unix.Dup(m.FD)
	must(t, err)
	pin, err := r.registry.Endpoint("ib").(transport.GPURegistrar).RegisterGPU(m)
	must(t, errors.Join(err, unix.Close(m.FD)))
	t.Cleanup(func() { must(t, pin.Close()) })
	return gpuBuffer{m.Buf, view}
}

func (r *rank) carriesGPU() bool { return r.Conn.(transport.GPUCarrier).CarriesGPU() }

// startGPU posts a message between GPU buffers, and returns what finishes and checks it.
func startGPU(a, b *rank, src, dst gpuBuffer, length int) (finish func() error) {
	a.messages++
	want := content(a.messages, length)
	copy(src.view, want)
	send, recv := &transport.Request{Buf: src.buf[:length], GPU: true}, &transport.Request{Buf: dst.buf, GPU: true}
	a.Send(send)
	b.Recv(recv)
	return func() error {
		err := together(func() error { return await(a, send) }, func() error { return await(b, recv) })
		if err == nil && !bytes.Equal(dst.view[:recv.N], want) {
			return errors.New("wrong data, or data that was not flushed")
		}
		return err
	}
}

func TestWaysToGPUMemory(t *testing.T) {
	const both = transport.DMABuf | transport.PeerMemory
	for name, c := range map[string]struct {
		library  string
		module   string
		noDMABuf int
		exported bool
		access   transport.GPUAccess
		dmabufs  int // registered
		refused  string
	}{
		"dma-buf":                  {"NEW", "", 0, true, transport.DMABuf, 1, ""},
		"dma-buf comes first":      {"NEW", "module/nvidia_peermem", 0, true, both, 1, ""},
		"no descriptor":            {"NEW", "module/nvidia_peermem", 0, false, both, 0, ""},
		"a dma-buf is refused":     {"NEW", "module/nvidia_peermem", int(unix.EINVAL), true, both, 0, ""},
		"an old library":           {"OLD", "kernel/mm/memory_peers/nv_mem", 0, true, transport.PeerMemory, 0, ""},
		"no descriptor, no module": {"NEW", "", 0, false, transport.DMABuf, 0, "nvidia_peermem"},
		"refused, no module":       {"NEW", "", int(unix.EINVAL), true, transport.DMABuf, 0, "a0: ibv_reg_dmabuf_mr: invalid argument"},
		"an old kernel":            {"NEW", "", int(unix.EPROTONOSUPPORT), true, 0, 0, "Linux 5.12"},
		"a driver without it":      {"NEW", "", int(unix.EOPNOTSUPP), true, 0, 0, "Linux 5.12"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, c.library, 0)
			f.system(&system{dmabufError: c.noDMABuf})
			s := f.rails(Options{}, 1)
			s.a.(fakeHost).tree["sys/"+c.module+"/version"] = file("1.0")
			a, b := s.connect(t)
			e := a.registry.Endpoint("ib")
			if d := e.Devices()[0]; d.GPU != c.access || d.Details["gpudirect"] != c.access.String() || a.carriesGPU() != (c.access != 0) {
				t.Fatalf("got %+v, want %v", d, c.access)
			}
			m, view := fakecuda.AdapterMemory(t, 100_000)
			m.Buf, view = m.Buf[100:], view[100:]
			m.Exported = c.exported
			pin, err := e.(transport.GPURegistrar).RegisterGPU(m)
			if c.refused != "" {
				mentions(t, err, "GPU memory", c.refused)
				return
			}
			must(t, err)
			for _, length := range []int{8, len(view)} {
				send, recv := &transport.Request{Buf: content(length, length)}, &transport.Request{Buf: m.Buf, GPU: true}
				b.Send(send)
				a.Recv(recv)
				must(t, together(func() error { return await(b, send) }, func() error { return await(a, recv) }))
				if !bytes.Equal(view[:length], send.Buf) {
					t.Errorf("%d bytes did not arrive", length)
				}
			}
			if n := f.counts(); n.dmabufs != c.dmabufs || n.reads != 2 {
				t.Errorf("got %+v, want %d dma-bufs and 2 reads", n, c.dmabufs)
			}
			must(t, pin.Close())
		})
	}
}

func TestHostTrafficNeedsNoLoopback(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	a, b := f.rails(Options{}, 1).connect(t)
	b.gpu(t, 100)
	must(t, exchange(a, b, 8, 1<<20))
	if n := f.counts(); n.routes != 2 || n.reads != 0 {
		t.Errorf("got %+v, want one queue pair at each end and no read", n)
	}
}

func TestGPUTrafficMovesToAnAdapterThatStoodBy(t *testing.T) {
	for _, port := range []string{"a0", "b0"} {
		t.Run(port, func(t *testing.T) {
			f := newFabric(t, "NEW", 1)
			a, b := withFallback(t, f, 2, firstIsNear, 0)
			const size = 5 << 20
			src, dst := a.gpu(t, size), b.gpu(t, size)
			must(t, startGPU(a, b, src, dst, size)())
			if n := f.counts().dmabufs; n != 2 {
				t.Errorf("%d registrations, want none on the adapters that stand by", n)
			}
			finish := startGPU(a, b, src, dst, size)
			f.set(port, linkDown)
			must(t, finish())
			must(t, startGPU(a, b, a.gpu(t, 8), b.gpu(t, 8), 8)())
			if sent := a.traffic()["a1"].Sent + b.traffic()["b1"].Received; sent == 0 || !a.carriesGPU() || !b.carriesGPU() {
				t.Errorf("the spare carried %d bytes", sent)
			}
		})
	}
}

func TestGPUTrafficOutlastsACut(t *testing.T) {
	for i, port := range []string{"a0", "b1", "b0", "a1"} {
		t.Run(port, func(t *testing.T) {
			f := newFabric(t, "NEW", uint32(i+1))
			a, b := f.rails(Options{}, 2).connect(t)
			const size = 4 << 20
			src, dst := a.gpu(t, size), b.gpu(t, size)
			time.AfterFunc(time.Duration(i+1)*time.Millisecond, func() { f.set(port, linkCut) })
			for !strings.Contains(a.log.String(), "lost an RDMA path") {
				must(t, startGPU(a, b, src, dst, size)())
			}
			must(t, startGPU(a, b, src, dst, 100)())
		})
	}
}

func TestGPURequestNeverTakesTheFallback(t *testing.T) {
	for i, name := range []string{"a send waits", "a receive waits", "a send gives up", "a receive gives up"} {
		gpuSends, returns := i%2 == 0, i < 2
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			s := f.rails(Options{}, 1)
			s.fallback = faultconn.New(faultconn.Options{Name: "next"})
			if !returns {
				s.peerTimeout = 200 * time.Millisecond
			}
			a, b := s.connect(t)
			g := a.gpu(t, 1000)
			f.set("b0", linkDown)
			untilLogged(t, a, b, "fallback")
			if a.carriesGPU() {
				t.Error("the fallback claims to carry GPU memory")
			}
			onGPU, onHost := &transport.Request{Buf: g.buf, GPU: true}, &transport.Request{Buf: make([]byte, 1000)}
			if gpuSends {
				copy(g.view, content(0, 1000))
				a.Send(onGPU)
				b.Recv(onHost)
			} else {
				copy(onHost.Buf, content(0, 1000))
				b.Send(onHost)
				a.Recv(onGPU)
			}
			if returns {
				time.AfterFunc(50*time.Millisecond, func() { f.set("b0", linkUp) })
			}
			err := together(func() error { return await(a, onGPU) }, func() error { return await(b, onHost) })
			if !returns {
				mentions(t, err, "no RDMA path has reached the GPU memory for 200ms", "NCCL_NET_GDR_LEVEL")
			} else if err != nil || !bytes.Equal(g.view, content(0, 1000)) || !bytes.Equal(onHost.Buf, g.view) {
				t.Errorf("after the port came back: %v, or wrong data", err)
			}
		})
	}
}

// shimmed is this host's transport on testdata/dmabuf.c.
type shimmed struct {
	backEnd
	library string
}

func (s shimmed) Open(_ context.Context, env transport.Env) (transport.Endpoint, error) {
	return open(host{}, s.library, s.opts, env)
}

func TestGuestGPUMemory(t *testing.T) {
	Guest(t, 4)
	if _, devices := LivePorts(t); devices[0].GPU != 0 {
		t.Errorf("Soft-RoCE claims %v", devices[0].GPU)
	}
	library := filepath.Join(t.TempDir(), "dmabuf.so")
	shell(t, `cc -shared -fPIC -nostdlib -o "$1" testdata/dmabuf.c -l:libibverbs.so.1`, library)
	on := func(hca string) shimmed { return shimmed{backEnd{Options{HCA: hca}}, library} }
	transporttest.RunGPU(t, on("rxe0,rxe1"), transporttest.Options{
		Peer: on("rxe2,rxe3"), GPU: fakecuda.AdapterGPU{}, Large: 200_000, Messages: 50, Timeout: hung, Settle: 100 * time.Millisecond,
	})
}
