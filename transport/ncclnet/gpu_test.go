//go:build linux && (amd64 || arm64) && !nodlopen

package ncclnet

import (
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

const (
	withPeerMemory = "MEMORY_KINDS=(NET_HOST_MEMORY|NET_GPU_MEMORY)"
	withBoth       = "MEMORY_KINDS=(NET_HOST_MEMORY|NET_GPU_MEMORY|NET_DMABUF)"
)

func TestGPUConformance(t *testing.T) {
	for name, macros := range map[string][]string{
		"dma-buf":     {withBoth, "DEVICES=2", "MAX_MESSAGE=70001"},
		"peer memory": {withPeerMemory, "VERSION=8"},
	} {
		t.Run(name, func(t *testing.T) {
			file := BuildStrict(t, macros...)
			transporttest.RunGPU(t, New(Options{Plugin: file}), transporttest.Options{Large: 3 << 20, Messages: 300, GPU: fakecuda.AdapterGPU{}})
			if live, dmabufs := counter(t, file, "live_objects"), counter(t, file, "dmabufs"); live != 0 || (dmabufs > 0) != (name == "dma-buf") {
				t.Errorf("%d objects are left, and %d dma-bufs were registered", live, dmabufs)
			}
		})
	}
}

func TestHostMemoryMovesWhereGPUMemoryCannot(t *testing.T) {
	for name, c := range map[string]struct {
		macros          []string
		refused, logged string
	}{
		"the peer takes none":   {nil, "takes this GPU memory", ""},
		"the peer cannot loop":  {[]string{withBoth, "FAIL=LOOPBACK"}, "", "no queue is free"},
		"it cannot be admitted": {[]string{withPeerMemory, "FAIL=GPU"}, "", "no room in BAR1"},
	} {
		t.Run(name, func(t *testing.T) {
			able, _ := mustOpen(t, BuildStrict(t, withBoth))
			r, log := mustOpen(t, BuildStrict(t, c.macros...))
			m, _ := fakecuda.AdapterMemory(t, 4096)
			if _, err := r.Endpoint("ncclnet").(transport.GPURegistrar).RegisterGPU(m); (err == nil) != (c.refused == "") || err != nil && !strings.Contains(err.Error(), c.refused) {
				t.Errorf("got %v, want %q", err, c.refused)
			}
			conns := connectFromNewThreads(t, [2]*transport.Registry{able, r}, [2][]transport.Device{})
			if conns[1].(transport.GPUCarrier).CarriesGPU() || !strings.Contains(log.String(), c.logged) {
				t.Errorf("it claims to carry GPU memory, or the log lacks %q: %s", c.logged, log)
			}
			send, recv := &transport.Request{Buf: []byte("host")}, &transport.Request{Buf: make([]byte, 4)}
			conns[0].Send(send)
			conns[1].Recv(recv)
			if err := wait.Finish(t.Context(), conns[1], recv); err != nil || string(recv.Buf) != "host" {
				t.Errorf("got %q: %v", recv.Buf, err)
			}
			onGPU := &transport.Request{Buf: m.Buf, GPU: true}
			conns[1].Send(onGPU)
			if err := wait.Finish(t.Context(), conns[1], onGPU); err == nil {
				t.Error("GPU memory was sent")
			}
		})
	}
}
