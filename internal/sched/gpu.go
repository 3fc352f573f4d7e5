package sched

import "github.com/weftccl/weft/internal/host/hostshm"

// A GPU's buffers reach the host through a window, which must hold all the tiles that are
// open. Ranks of one call may differ in their memory, so every plan keeps to that.
const (
	windowInRegion, tilesInRegion = 4 << 20, 2 << 20
	window, tilesInWindow         = 44 << 20, 32 << 20

	// gpuStaging is the length of a staging buffer where GPUs run the schedules. Two of
	// them, the windows and the semaphores make just under 128 MiB.
	gpuStaging = 55 << 20
)

// Window returns the bytes of a window each way, and the most that a plan by messages has open.
func (l *Layout) Window() (bytes, open int) {
	if l.OneRegion() {
		return windowInRegion, tilesInRegion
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

// meet ends a tile with a barrier.
func (b *builder) meet() {
	b.round = b.plan.rounds - 2
	b.post()
	b.round++
	for local := range b.localTeam().others {
		b.wait(local, b.round-1)
	}
}
