package exec

import (
	"slices"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// claimLateTo is the longest payload whose next slot is best prefetched after the
// waits. Its lines then come in time, and hold up no flag.
const claimLateTo = 1024

// overlap moves work to where a call in the slots would wait for other cores anyway.
func (p *program) overlap(r *resolved, tile *sched.Tile) {
	if r.prefetch {
		p.placeClaim(r.ops, tile)
	}
	wait := slices.IndexFunc(r.ops, func(o op) bool { return o.code == opWait })
	if wait < 0 || !r.float || !earlyMode {
		return
	}
	next := wait + slices.IndexFunc(r.ops[wait:], func(o op) bool { return o.code != opWait })
	r.ops[wait].readsMode = next > wait && r.ops[next].code.combines()
}

// placeClaim picks the op after which this rank prefetches as much of its next slot as it fills of this one.
func (p *program) placeClaim(ops []op, tile *sched.Tile) {
	payload := 0
	post, lastWait := -1, -1
	for i := range p.Steps {
		switch s := &p.Steps[i]; {
		case s.Action == sched.Post:
			post = i
		case s.Action == sched.Wait:
			lastWait = i
		case s.To.Space == sched.Slot:
			payload = max(payload, p.Offset(s.To, s, tile)+ops[i].bytes)
		}
	}
	if post < 0 {
		return
	}
	if p.Lockstep && payload <= claimLateTo {
		post = max(post, lastWait)
	}
	ops[post].claim = int32(hostshm.SlotHeader + payload)
}
