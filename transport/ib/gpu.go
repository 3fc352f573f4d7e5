//go:build linux

package ib

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

var (
	_ transport.GPURegistrar = (*endpoint)(nil)
	_ transport.GPUCarrier   = (*conn)(nil)
)

// gpuAccess goes by the same signs as NCCL.
func gpuAccess(tree fs.FS, device *verbs.Device) (access transport.GPUAccess) {
	for _, module := range []string{"module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem", "kernel/mm/memory_peers/nv_mem_nc"} {
		if _, err := fs.Stat(tree, "sys/"+module+"/version"); err == nil {
			access = transport.PeerMemory
		}
	}
	if device.TakesDMABuf() {
		access |= transport.DMABuf
	}
	return access
}

func (e *endpoint) RegisterGPU(m transport.GPUMemory) (io.Closer, error) {
	r := e.newRegistration(m.Buf)
	r.region.GPU = true
	if err := r.openGPU(m); err != nil {
		return nil, fmt.Errorf("registering %s of GPU memory: %w", inUnits(uint64(len(m.Buf))), err)
	}
	return r, nil
}

func (r *registration) openGPU(m transport.GPUMemory) (err error) {
	if len(m.Buf) == 0 {
		return errors.New("the range is empty")
	}
	if !slices.ContainsFunc(r.endpoint.adapters, func(a *adapter) bool { return m.Via(a.gpu) != 0 }) {
		return errors.New("no adapter reaches it: that needs the nvidia_peermem module, or a dma-buf with Linux 5.12 and rdma-core 34")
	}
	if m.Exported { // an adapter that stands by needs the descriptor later
		if m.FD, err = unix.FcntlInt(uintptr(m.FD), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return fmt.Errorf("duplicating its dma-buf: %w", err)
		}
	}
	r.gpu = m
	if err = r.open(); err != nil {
		return errors.Join(err, r.unpin())
	}
	return nil
}

// pinGPU passes over an adapter that has no way to the memory.
func (r *registration) pinGPU(a *adapter) error {
	m, relaxed := r.gpu, !r.endpoint.opts.NoRelaxedOrdering
	var region *verbs.Region
	var err error
	if m.Via(a.gpu) == transport.DMABuf {
		region, err = a.device.RegisterDMABuf(m.Buf, m.FD, m.Offset, relaxed)
	}
	if region == nil && a.gpu&transport.PeerMemory != 0 {
		exported := err
		region, err = a.device.RegisterPeerMemory(m.Buf, relaxed)
		err = errors.Join(exported, err)
	}
	if region != nil {
		r.add(a, m.Buf, &pinned{region: region, endpoint: r.endpoint})
		return nil
	}
	if err != nil {
		return fmt.Errorf("%s: %w", a.name, err)
	}
	return nil
}

func (c *conn) CarriesGPU() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	p, ok := c.path.(*railPath)
	return ok && !slices.ContainsFunc(p.rails, func(r *rail) bool {
		a := r.port.adapter
		return a.gpu == 0 || !c.endpoint.regions.ReachGPU(a.index)
	})
}

// The methods from here on need c.mu.

func (c *conn) attachLoopback() {
	if c.loopback.path != nil {
		c.session.SetLoopback(&c.loopback)
	}
}

func (c *conn) dropLoopback() {
	c.loopback.close()
	c.session.SetLoopback(nil)
}

// limitStall ends the wait of a GPU request for a path. Once the connection has failed,
// no repair would end a flush on a port that is down, so that counts too.
func (c *conn) limitStall() {
	switch {
	case c.session == nil || c.reported || !c.session.Stalled() && (c.err == nil || !c.session.Flushing()):
		c.stalledAt = time.Time{}
	case c.stalledAt.IsZero():
		c.stalledAt = time.Now()
	case time.Since(c.stalledAt) > c.endpoint.peerTimeout:
		c.fail(fmt.Errorf("no RDMA path has reached the GPU memory for %v, and it cannot travel by another transport; "+
			"mend the port, or turn GPUDirect off with NCCL_NET_GDR_LEVEL=LOC", c.endpoint.peerTimeout))
	}
}
