package engine

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/plan"
)

// shareMemory gives each host's ranks a shared region. Sharing is proved by trying
// it: where any rank of a host fails, that host goes without. The other regions
// then change size, so every rank plans again and starts over.
func (n *Node) shareMemory(ctx context.Context, group *control.Group, l *Layout) (*hostshm.Region, error) {
	why := "some ranks do not use shm"
	for attempt := 0; ; attempt++ {
		p := l.planner
		if isolated := p.WithoutNetwork(); isolated >= 0 && group.Size() > 1 && !p.OneRegion() {
			if p.Hosts() > 1 {
				why = fmt.Sprintf("the job spans %d hosts", p.Hosts())
			}
			return nil, &errs.SettingError{Name: "WEFT_TRANSPORT", Value: n.Transports, Err: fmt.Errorf(
				"%s, but rank %d on %s has no transport besides shm; add socket", why, isolated, group.Host(isolated))}
		}
		if !p.SharesMemory() {
			// Still meet, so that a fast rank's early exit cannot fail a slow one's start.
			_, err := allGatherErrors(ctx, group, nil)
			return nil, err
		}
		region, failures, err := shareRegion(ctx, group, p, attempt)
		if err != nil || len(failures) == 0 {
			return region, err
		}
		_, localRank := p.ShmGroup(group.Rank())
		warn := localRank == 0 && p.WithoutNetwork() < 0
		l.ranks = slices.Clone(l.ranks)
		for _, rank := range slices.Sorted(maps.Keys(failures)) {
			l.ranks[rank].Shm = false
			why = fmt.Sprintf("rank %d cannot share memory: %s", rank, failures[rank])
			if warn && p.SameHost(rank, group.Rank()) {
				n.Log.Warn("this host's ranks will exchange messages in place of sharing memory, which is slower", "cause", why)
				warn = false
			}
		}
		l.planner = plan.New(l.ranks, l.options)
	}
}

// shareRegion has local rank 0 make a segment and the others fetch it. It returns
// the reasons of all the job's ranks that could not.
func shareRegion(ctx context.Context, group *control.Group, p *plan.Planner, attempt int) (*hostshm.Region, map[int][]byte, error) {
	ranks, localRank := p.ShmGroup(group.Rank())
	geometry := p.Geometry(group.Rank())
	key := group.Key(fmt.Sprintf("region %d %d", ranks[0], attempt))

	var (
		segment *shmem.Segment
		waker   *shmem.Waker
		offer   io.Closer
		failure error
	)
	if len(ranks) > 1 {
		waker, failure = shmem.NewWaker(key, localRank)
	}
	if waker != nil && localRank == 0 {
		segment, failure = shmem.Create(geometry.Size())
		if failure == nil {
			offer, failure = shmem.OfferOrFail(key, segment, group.Abort)
		}
	}
	failures, err := allGatherErrors(ctx, group, failure)
	if err == nil && len(failures) == 0 {
		if localRank > 0 {
			wait := control.Stall{Call: "the sharing of memory", Peers: ranks[:1], Behind: localRank - 1}
			fetching, stop := group.WaitContext(ctx, wait, func() bool { return group.Fault() != nil })
			segment, failure = shmem.Fetch(fetching, key, geometry.Size())
			stop()
		}
		failures, err = allGatherErrors(ctx, group, failure)
	}
	if offer != nil {
		_ = offer.Close() // every local rank has fetched, or has given up
	}
	if err == nil && len(failures) == 0 && segment != nil {
		return hostshm.New(geometry, localRank, segment, waker), nil, nil
	}
	if waker != nil {
		_ = waker.Close() // never used
	}
	if segment != nil {
		_ = segment.Close()
	}
	return nil, failures, err
}

// allGatherErrors tells every rank which ranks have a failure, and what it is.
func allGatherErrors(ctx context.Context, group *control.Group, failure error) (map[int][]byte, error) {
	const longest = 200
	var text []byte
	if failure != nil {
		text = []byte(failure.Error())
	}
	return group.Exchange(ctx, text[:min(len(text), longest)])
}
