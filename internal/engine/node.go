package engine

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/trace"
	"github.com/weftccl/weft/transport"
)

// Node is what the communicators that stem from one Join share. Its maker and
// each of them hold it, and the last Release closes it.
type Node struct {
	Registry *transport.Registry
	Trace    *trace.Writer // may be nil
	Log      *slog.Logger
	Timeout  time.Duration
	CPUs     []int // that this rank may run on

	Transports   string // the setting, for messages
	Algo         string
	Reproducible bool

	holders       atomic.Int32 // besides its maker
	registrations sync.Map     // of *registration
}

// Release ends one hold.
func (n *Node) Release() (err error) {
	if n.holders.Add(-1) >= 0 {
		return nil
	}
	for r := range n.registrations.Range {
		err = errors.Join(err, r.(*registration).Close())
	}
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
