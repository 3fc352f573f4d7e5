package plan

import (
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/hostshm"
)

// geometry sizes the region of the largest shm group, within about 20 MiB
// whatever its ranks.
func geometry(groups [][]int, oversubscribed bool) hostshm.Geometry {
	ranks := 0
	for _, group := range groups {
		ranks = max(ranks, len(group))
	}
	g := hostshm.Geometry{
		Ranks: ranks, Slots: 64, SlotBytes: slotFor(4096),
		Stagings: 10, LockstepStagings: 2, StagingBytes: min(ranks*256<<10, 1536<<10),
	}
	if len(groups) > 1 && ranks > 1 {
		// A staging buffer holds a whole tile, which the network then cuts into many messages.
		g.Stagings = 6
		g.LockstepStagings = 0
		g.StagingBytes = 3 << 20
	}
	switch {
	case ranks > 64:
		g.Slots = 16
		g.SlotBytes = slotFor(256)
	case ranks > 16:
		g.Slots = 32
		g.SlotBytes = slotFor(1024)
	case len(groups) == 1 && ranks > 1 && oversubscribed && tuning.LongRunAhead.On():
		// A root that runs further ahead gives up its core less often.
		g.Slots = min(256, 1024/ranks)
	}
	return g
}

// slotFor adds to a payload what the slot's header leaves of its cache line.
func slotFor(payload int) int { return payload + 64 - hostshm.SlotHeader }
