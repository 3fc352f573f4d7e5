package exec

import (
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/sched"
)

// mapFrom is the size from which an allreduce in one region first asks whether
// all the buffers are shared. Below it, asking costs more than it can save.
const mapFrom = 1 << 20

// locations is the payload of a slot that says where a rank's buffers are.
type locations struct{ src, dst hostshm.Location }

func (l *locations) shared() bool { return l.src.Bytes != 0 && l.dst.Bytes != 0 }

// runMapped runs an allreduce straight on the ranks' buffers, if all of them came
// from Alloc. One epoch frames the run: the ranks publish their locations and meet,
// and meet again once nobody touches another's buffers.
func (x *Executor) runMapped(call *Call) (ran bool, err error) {
	region, arena := x.local.region, x.local.region.Arena
	bytes := call.bytes()
	own := locations{arena.Locate(call.Src, bytes), arena.Locate(call.Dst, bytes)}
	defer func() {
		if err == nil || !own.shared() {
			return
		}
		// Peers may be working on these buffers still, or be frozen halfway.
		if failure := errors.Join(arena.Detach(own.src, bytes), arena.Detach(own.dst, bytes)); failure != nil {
			err = fmt.Errorf("%w; free this call's buffers, which peers may still write to: %w", err, failure)
		}
	}()
	var epoch hostshm.Epoch
	if err := publish(&x.local, &epoch, own); err != nil {
		return false, err
	}
	for localRank := range x.local.ranks {
		if !published[locations](&x.local, &epoch, localRank).shared() {
			region.End(&epoch, true)
			return false, nil
		}
	}

	if x.mapped == nil {
		if x.mapped, err = x.compile(x.planner.Mapped(), programKey{kind: call.Kind()}); err != nil {
			return false, err
		}
	}
	defer x.prepare(x.current.program, call)
	x.prepare(x.mapped, call)
	bases := x.space.frames[0].bases
	defer clear(bases)
	arena.Trim()
	for localRank, rank := range x.local.ranks {
		src, dst := call.Src, call.Dst
		if at := *published[locations](&x.local, &epoch, localRank); localRank != region.LocalRank {
			if src, err = arena.Map(at.src, bytes); err == nil {
				dst, err = arena.Map(at.dst, bytes)
			}
			if err != nil {
				return false, x.giveUp(fmt.Errorf("mapping a buffer of rank %d: %w", rank, err))
			}
		}
		bases[peerBase(localRank, sched.PeerSrc)], bases[peerBase(localRank, sched.PeerDst)] = src, dst
	}
	if err := x.run(call); err != nil {
		return true, err
	}
	if err := x.local.barrier(&epoch, 2); err != nil {
		return true, err
	}
	region.End(&epoch, true)
	return true, nil
}
