package exec

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/base/fpmode"
	"github.com/weftccl/weft/internal/base/tuning"
	"github.com/weftccl/weft/internal/host/cacheline"
	"github.com/weftccl/weft/internal/host/hostshm"
)

// Looks at a flag before the first yield.
const (
	flagSpins     = 1000 // tens of microseconds, as far apart as Python ranks arrive
	sameCoreSpins = 200  // while the other ranks of this core are waiting too
)

// localRanks waits for the ranks that share this one's region.
type localRanks struct {
	*driver
	region   *hostshm.Region
	ranks    []int // by local rank
	sameCore []int // local ranks
	spins    int
	mode     fpmode.Early // for the sum that follows a wait
}

func (l *localRanks) attach(region *hostshm.Region, ranks []int) {
	l.region, l.ranks = region, ranks
	l.spins = flagSpins
	if l.Oversubscribed {
		l.spins = 1
	}
	for localRank, rank := range ranks {
		if slices.Contains(l.SameCore, rank) && tuning.SameCoreSpin.On() {
			l.sameCore = append(l.sameCore, localRank)
		}
	}
}

// resume takes the staging buffers back after a rest.
func (l *localRanks) resume() error {
	for {
		busy, err := l.region.Resume()
		if err != nil {
			return l.giveUp(fmt.Errorf("taking back the shared memory of an idle communicator: %w; free some memory, or raise the limit", err))
		}
		if busy.Word == nil {
			return nil
		}
		if err := l.wait(&goal{peer: l.ranks[busy.LocalRank], region: l.region, localRank: busy.LocalRank, word: busy.Word, value: busy.Until}); err != nil {
			return err
		}
	}
}

// awaitFinished waits until every local rank has finished an epoch.
func (l *localRanks) awaitFinished(epoch uint64) error {
	for localRank, rank := range l.ranks {
		if word := l.region.Finished(localRank); !cacheline.Spin(word, epoch, l.spins) {
			if err := l.wait(&goal{peer: rank, region: l.region, localRank: localRank, word: word, value: epoch}); err != nil {
				return err
			}
		}
	}
	l.region.AllFinished(epoch)
	return nil
}

// awaitFlag waits for a local rank to post, and checks that it is in the same call.
func (l *localRanks) awaitFlag(e *hostshm.Epoch, localRank int, phase int32, lockstep bool) error {
	slot, value := l.region.Slot(e, localRank), e.FlagValue(phase)
	posted := cacheline.Spin(&slot.Flag, value, l.spins) ||
		lockstep && l.coreIsIdle(e, value) && cacheline.Spin(&slot.Flag, value, sameCoreSpins)
	if !posted {
		l.mode.Cancel()
		if err := l.wait(&goal{peer: l.ranks[localRank], region: l.region, localRank: localRank, word: &slot.Flag, value: value}); err != nil {
			return err
		}
	}
	if slot.Tag != l.journal.tag {
		l.mode.Cancel()
		return l.mismatch(l.ranks[localRank])
	}
	return nil
}

// coreIsIdle reports whether the ranks that share this core have all come as far
// as this one, so that yielding to them would gain nothing.
func (l *localRanks) coreIsIdle(e *hostshm.Epoch, value uint64) bool {
	for _, localRank := range l.sameCore {
		if l.region.Slot(e, localRank).Flag.Load() < value {
			return false
		}
	}
	return len(l.sameCore) > 0
}

// barrier waits for all the local ranks, inside an epoch.
func (l *localRanks) barrier(e *hostshm.Epoch, phase int32) error {
	l.region.Post(e, phase, l.journal.tag)
	for localRank := range l.ranks {
		if err := l.awaitFlag(e, localRank, phase, true); err != nil {
			return err
		}
	}
	return nil
}

// publish begins an epoch, and returns when every local rank's slot has its value. T holds
// no pointer, and fits in a slot.
func publish[T any](l *localRanks, e *hostshm.Epoch, own T) error {
	if after := l.region.Begin(e, true, false); after != 0 {
		if err := l.awaitFinished(after); err != nil {
			return err
		}
	}
	*published[T](l, e, l.region.LocalRank) = own
	return l.barrier(e, 1)
}

func published[T any](l *localRanks, e *hostshm.Epoch, localRank int) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(l.region.Slot(e, localRank)), hostshm.SlotHeader))
}

// tell appends every local rank's value to a list, in an epoch of its own.
func tell[T any](l *localRanks, own T, all []T) ([]T, error) {
	var epoch hostshm.Epoch
	if err := publish(l, &epoch, own); err != nil {
		return all, err
	}
	for localRank := range l.ranks {
		all = append(all, *published[T](l, &epoch, localRank))
	}
	l.region.End(&epoch, true)
	return all, nil
}
