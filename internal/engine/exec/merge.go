package exec

import (
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

// Where the planner merges a small all-to-all's messages between hosts, an AllToAllV first
// exchanges its lengths in that way, and then its short blocks. Only the long ones are swapped.

// merges reports whether the planner does so.
func (x *Executor) merges() bool {
	u := &x.uneven
	if !u.chosen {
		chosen := x.planner.Choose(sched.AllToAll, plan.SizeClass(plan.AlwaysMerged))
		u.merges, u.chosen = chosen.Hierarchical(), true
	}
	return u.merges
}

func (x *Executor) runAllToAllV(call *Call) error {
	u := &x.uneven
	if !x.merges() {
		x.swapper.count()
		return x.swapper.run(u.dst, u.src, allUnmerged)
	}
	p, err := x.program(call.key(plan.AlwaysMerged))
	if err != nil {
		return err
	}
	limit := min(plan.AlwaysMerged, p.Tile) // so that one tile is enough

	// The lowest bit says that the sender has something to merge.
	var some int64
	if slices.ContainsFunc(u.src, func(block []byte) bool { return len(block) > 0 && len(block) <= limit }) {
		some = 1
	}
	for rank, block := range u.src {
		u.told[rank] = int64(len(block))<<1 | some
	}
	if err := x.exchangeLengths(sched.AllToAll); err != nil {
		return err
	}
	for rank, heard := range u.heard {
		if heard>>1 != int64(len(u.dst[rank])) {
			return x.lengthsDiffer(rank, len(u.dst[rank]), int(heard>>1))
		}
		some |= heard & 1
	}

	if some == 0 {
		x.swapper.count()
	} else {
		if err := x.shareLengths(limit); err != nil {
			return err
		}
		if err := x.runOnLengths(p, call, 1); err != nil {
			return err
		}
	}
	return x.swapper.run(u.dst, u.src, limit)
}

// shareLengths lists, by local rank, the lengths of the blocks that each sends and then of
// those that it receives, with 0 for one past the limit.
func (x *Executor) shareLengths(limit int) error {
	u, region := &x.uneven, x.local.region
	u.lengths = u.lengths[:0]
	for _, blocks := range [...][][]byte{u.src, u.dst} {
		for _, block := range blocks {
			if len(block) > limit {
				block = nil
			}
			u.lengths = append(u.lengths, len(block))
		}
	}
	if region == nil {
		return nil
	}

	var epoch hostshm.Epoch
	if after := region.Begin(&epoch, false, true); after != 0 {
		if err := x.local.awaitFinished(after); err != nil {
			return err
		}
	}
	// A share holds these, since it has room for as many blocks.
	share := func(localRank int) []int {
		return unsafe.Slice((*int)(unsafe.Add(epoch.Staging, localRank*region.ShareStride)), 2*x.Size)
	}
	copy(share(region.LocalRank), u.lengths)
	if err := x.local.barrier(&epoch, 1); err != nil {
		return err
	}
	u.lengths = u.lengths[:0]
	for localRank := range x.local.ranks {
		for _, length := range share(localRank) {
			u.lengths = append(u.lengths, max(0, min(length, limit)))
		}
	}
	region.End(&epoch, false)
	return nil
}
