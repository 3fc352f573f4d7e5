package plan

import (
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// geometry sizes the region of the largest shm group: about 20 MiB, and up to 60 MiB in
// a job of thousands of ranks. The channels that use every port once have portShares in all.
func geometry(groups [][]int, portShares int, l load) hostshm.Geometry {
	var ranks, all int
	for _, group := range groups {
		ranks = max(ranks, len(group))
		all += len(group)
	}
	g := hostshm.Geometry{
		Ranks: ranks, Slots: 64, SlotBytes: slotFor(4096),
		Stagings: 10, LockstepStagings: 2, StagingBytes: min(ranks*256<<10, 1536<<10),
	}
	if len(groups) == 1 && ranks > 1 {
		g.StagingBytes = min(g.StagingBytes*(1+l.spare(l.cores)), sched.TilesInRegion)
	}
	if len(groups) > 1 && ranks > 1 {
		// A staging buffer holds a whole tile, which the network then cuts into many messages.
		g.Stagings = 6
		g.LockstepStagings = 0
		g.StagingBytes = 3 << 20
		if portShares > 1 {
			// An allgather's tile has a part of every rank's segment for each share. With less room, ports would idle.
			const mib = 1 << 20
			g.StagingBytes = min(max(g.StagingBytes, (all*portShares*sched.PartAlign+mib-1)/mib*mib), 10*mib)
		}
	}
	switch {
	case ranks > 64:
		g.Slots = 16
		g.SlotBytes = slotFor(256)
	case ranks > 16:
		g.Slots = 32
		g.SlotBytes = slotFor(1024)
	case len(groups) == 1 && ranks > 1 && l.oversubscribed() && tuning.LongRunAhead.On():
		// A root that runs further ahead gives up its core less often.
		g.Slots = min(256, 1024/ranks)
	}
	return g
}

// slotFor adds to a payload what the slot's header leaves of its cache line.
func slotFor(payload int) int { return payload + 64 - hostshm.SlotHeader }
