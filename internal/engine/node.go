package engine

import (
	"errors"
	"log/slog"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/cgroup"
	"github.com/weftccl/weft/internal/host/workers"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// Node is what the communicators that stem from one Join share. Its maker and
// each of them hold it, and the last Release closes it.
type Node struct {
	Registry *transport.Registry
	Trace    *trace.Writer // may be nil
	Log      *slog.Logger
	Timeout  time.Duration
	CPUs     []int          // that this rank may run on
	Hardware *plan.Hardware // of this rank's host

	Transports   string // the setting, for messages
	Algo         string
	Reproducible bool
	GPUPaths     plan.GPUOptions
	Workers      int // the setting, or 0

	workers workers.Pool
	holders atomic.Int32 // besides its maker
}

// Release ends one hold.
func (n *Node) Release() (err error) {
	if n.holders.Add(-1) >= 0 {
		return nil
	}
	n.workers.Close()
	err = deregister(func(r *registration) bool { return r.node == n })
	if n.Registry != nil {
		err = errors.Join(err, n.Registry.Close())
	}
	if n.Trace != nil {
		if err := n.Trace.Close(); err != nil {
			n.Log.Warn("the trace is incomplete", "error", err)
		}
	}
	return err
}

// throttled reports whether the ranks of this host could use more processor time
// than the cgroup's quota. They are taken to share it, as those of a container do.
func (n *Node) throttled(p *plan.Planner, group *control.Group) bool {
	ranks := 0
	for rank := range group.Size() {
		if p.SameHost(rank, group.Rank()) {
			ranks++
		}
	}
	if p.Oversubscribed() { // no more can run at once
		ranks = min(ranks, runtime.NumCPU())
	}
	quota := cgroup.Own().CPUs
	if float64(ranks) <= quota {
		return false
	}
	n.Log.Info("waiting ranks will not spin, since the CPU quota is too small", "ranks", ranks, "quota", quota)
	return true
}

// spareCores returns how many cores this rank has for workers.
func spareCores(p *plan.Planner, rank int) int {
	return min(p.SpareCores(rank, cgroup.Own().CPUs), runtime.GOMAXPROCS(0)-1)
}
