package engine

import (
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan"
)

// controlCallbacks answers a communicator's peers, as a control.Engine and a control.Waiter.
type controlCallbacks struct {
	*exec.Journal
	comm *Comm
}

// Incoming joins in a connection that a peer has begun.
func (c controlCallbacks) Incoming(peer, kind int) {
	if env := &c.comm.env; peer >= 0 && peer < env.Size && peer != env.Rank && kind >= 0 && link.Kind(kind).Channel() < plan.MaxChannels {
		env.Links.Get(peer, link.Kind(kind))
		c.comm.messages.Incoming(peer, link.Kind(kind))
	}
}

// Blocked adds the collectives to what the messages say.
func (c controlCallbacks) Blocked(among func(rank int) bool) control.Blocked {
	b := c.comm.messages.Blocked(among)
	state := c.comm.collectives.state.Load()
	awaited, changes := c.Parked()
	b.Changes += changes
	b.Waiting = b.Waiting || state&blocking != 0
	if state&driving != 0 {
		b.Collective, b.Awaited = true, awaited
		b.Moving = b.Moving || awaited < 0
		if b.Call == "" {
			b.Call, _ = c.Call(c.Started())
		}
	}
	return b
}
