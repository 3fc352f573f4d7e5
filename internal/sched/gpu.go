package sched

import (
	"slices"

	"github.com/weftccl/weft/internal/host/hostshm"
)

// A GPU's buffers reach the host through a window, which must hold all the tiles that are
// open. Ranks of one call may differ in their memory, so every plan keeps to that.
const (
	window, tilesInWindow = 36 << 20, 32 << 20

	// TilesInRegion is so the longest staging buffer of a job that has one region.
	TilesInRegion, windowInRegion = 2 << 20, 4 << 20

	// gpuStaging is the length of a staging buffer where GPUs run the schedules. Two of
	// them, the windows and the semaphores make just under 128 MiB.
	gpuStaging = 55 << 20
)

// Window returns the bytes of a window each way, and the most that a plan by messages has open.
func (l *Layout) Window() (bytes, open int) {
	if l.OneRegion() || l.n == 1 {
		return windowInRegion, TilesInRegion
	}
	return window, tilesInWindow
}

// OnGPUs returns the layout in which GPUs run the schedules of one shared region. Its tiles
// are as long as memory allows, since each step costs a launch. Every plan is in lockstep,
// so that two staging buffers serve in an order that is known when a call is enqueued.
func (l *Layout) OnGPUs() *Layout {
	gpus := NewLayout(l.Topology, l.Machines, hostshm.Geometry{
		Ranks: l.n, Stagings: 2, LockstepStagings: 2, StagingBytes: gpuStaging, SlotBytes: -1,
	})
	gpus.onGPUs = true
	return gpus
}

// GPUAlgorithms lists those that can run c there. In each, a block lies in the share of one
// rank, and so on one GPU.
func GPUAlgorithms(c Collective) []*Algorithm {
	if c == AllReduce || c == Reduce {
		return []*Algorithm{shared, sharedSplit}
	}
	return []*Algorithm{shared}
}

// Homes places the staging blocks of a hierarchical plan on the GPUs of rank's shm group. It gives
// each block's local rank: the one that sends or receives it, if any does. It returns nil if a step's
// blocks would then lie on several GPUs.
func (l *Layout) Homes(p Plan, rank, root int) (homes []int32) {
	group, _ := l.ShmGroup(rank)
	schedules := make([]*Schedule, len(group))
	for local, member := range group {
		schedules[local] = l.Build(p, member, root, false)
	}
	for _, messages := range [...]bool{true, false} {
		for local, schedule := range schedules {
			for _, s := range schedule.Steps {
				if messages != (s.Action == Send || s.Action == Recv) {
					continue
				}
				for _, r := range append([]Ref{s.To, s.Out}, s.From...) {
					if r.Space != Staging {
						continue
					}
					end := int(r.Index + s.Hi - s.Lo + s.Extra)
					homes = append(homes, slices.Repeat([]int32{-1}, max(0, end-len(homes)))...)
					if r.Owner != 0 || !settle(homes[r.Index:end], int32(local), messages) {
						return nil
					}
				}
			}
		}
	}
	return homes
}

// settle gives some blocks one home: local if it must be, or else the one that any has already.
func settle(homes []int32, local int32, must bool) bool {
	if i := slices.IndexFunc(homes, func(home int32) bool { return home >= 0 }); i >= 0 && !must {
		local = homes[i]
	}
	for i, home := range homes {
		if home >= 0 && home != local {
			return false
		}
		homes[i] = local
	}
	return true
}

// meet ends a tile with a barrier.
func (b *builder) meet() {
	b.round = b.plan.rounds - 2
	b.post()
	b.round++
	for local := range b.localTeam().others {
		b.wait(local, b.round-1)
	}
}
