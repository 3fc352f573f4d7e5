//go:build linux

package ib

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

const (
	stagingSize      = 8 << 20
	smallStagingSize = 2 << 20

	// ampleLimit, for each adapter in use, is a memory-lock limit that needs no care.
	ampleLimit = 64 << 20
)

// layout gives a rank's first connections long rings, so that more messages go
// without a grant, and the rest short ones. With the staging, 500 connections
// stay under 32 MiB.
func (e *endpoint) layout(conns int) flow.Layout {
	switch {
	case e.lowLimit || conns > 80:
		return flow.Small
	case conns > 16:
		return flow.Medium
	}
	return flow.Large
}

// makePool registers the staging with the near adapters now, so that a low limit
// shows at start-up. One that stands by gets it when first used.
func (e *endpoint) makePool() (err error) {
	near := e.adaptersInUse()
	limit, limited := lockLimit()
	size := stagingSize
	e.lowLimit = limited && limit < ampleLimit*uint64(len(near))
	if e.lowLimit {
		size = smallStagingSize
	}
	if e.staging, err = mapMemory(size); err != nil {
		return err
	}
	e.pool = flow.NewPool(e.staging)
	for i, a := range near {
		if a.staging, err = e.pin(a, e.staging, len(near)-i); err != nil {
			return err
		}
	}
	return nil
}

func (e *endpoint) stagingKeys(a *adapter) (_ flow.Keys, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.staging == nil {
		if a.staging, err = e.pin(a, e.staging, 1); err != nil {
			return flow.Keys{}, err
		}
	}
	return a.staging.keys(), nil
}

func (e *endpoint) adaptersInUse() []*adapter {
	return filter(e.adapters, func(a *adapter) bool { return a.role == fully })
}

// mapMemory rounds up to whole pages, which is what the kernel locks.
func mapMemory(size int) ([]byte, error) {
	size = (size + unix.Getpagesize() - 1) &^ (unix.Getpagesize() - 1)
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("mapping %s: %w", inUnits(uint64(size)), err)
	}
	return mem, nil
}

// pinned is memory registered with one adapter, of which size counts as locked.
type pinned struct {
	region   *verbs.Region
	endpoint *endpoint
	size     int
}

// pin registers buf. The kernel counts the pages once for each adapter, so an
// error asks for enough to register them that many more times.
func (e *endpoint) pin(a *adapter, buf []byte, times int) (*pinned, error) {
	region, err := a.device.Register(buf, !e.opts.NoRelaxedOrdering)
	if errors.Is(err, syscall.EFAULT) {
		err = fmt.Errorf("%w: the memory must be mapped and writable", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", a.name, e.explainLimit(err, len(buf)*times))
	}
	e.locked.Add(int64(len(buf)))
	return &pinned{region, e, len(buf)}, nil
}

func (p *pinned) keys() flow.Keys { return flow.Keys{Local: p.region.LKey, Remote: p.region.RKey} }

func (p *pinned) Close() error {
	p.endpoint.locked.Add(-int64(p.size))
	return p.region.Close()
}

// explainLimit adds the limit, the need and the remedy to an error that the
// memory-lock limit may have caused.
func (e *endpoint) explainLimit(err error, more int) error {
	limit, limited := lockLimit()
	if !limited || !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) && !errors.Is(err, syscall.EAGAIN) {
		return err
	}
	return fmt.Errorf("%w: the memory-lock limit (ulimit -l) is %s, and this communicator needs at least %s; raise it with "+
		"`ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's LimitMEMLOCK=infinity",
		err, inUnits(limit), inUnits(uint64(e.locked.Load())+uint64(more)))
}

func lockLimit() (limit uint64, limited bool) {
	var rlimit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit) != nil || rlimit.Cur == unix.RLIM_INFINITY {
		return 0, false
	}
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return rlimit.Cur, err != nil || caps[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0
}

// inUnits rounds up to the unit of ulimit -l, so that a need is never understated.
func inUnits(bytes uint64) human.Size { return human.Size((bytes + 1023) &^ 1023) }
