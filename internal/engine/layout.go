package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/plan"
)

// maxGraphs is how many kinds of host send their graphs to every rank. Any more
// send only their ports.
const maxGraphs = 64

// Layout is a group's ranks as the planner sees them, and the plans for them.
type Layout struct {
	ranks   []plan.RankInfo
	options plan.Options
	planner *plan.Planner
}

// Plan plans for a job's first group, of which own describes this rank's host.
// Every member gets the same plans.
func (n *Node) Plan(ctx context.Context, group *control.Group, own *plan.Hardware) (Layout, error) {
	n.ranks = make([]plan.RankInfo, group.Size())
	n.fabric.Hosts = map[uint64]plan.FabricHost{}
	kindOf := make([]int, group.Size()) // the first rank with the same hardware
	firstOfKind := map[uint64]int{}
	var payload []byte
	for rank := range n.ranks {
		intro, err := plan.Decode(group.Info(rank))
		if err != nil {
			return Layout{}, &errs.RankError{Rank: rank, Host: group.Host(rank), Cause: err}
		}
		n.ranks[rank] = intro.RankInfo
		if _, known := n.fabric.Hosts[intro.Host]; !known && intro.Location != "" {
			n.fabric.Hosts[intro.Host] = plan.FabricHost{Location: intro.Location}
		}
		if _, known := firstOfKind[intro.HardwareID]; !known {
			firstOfKind[intro.HardwareID] = rank
			if rank == group.Rank() {
				payload = own.Encode(len(firstOfKind) <= maxGraphs)
			}
		}
		kindOf[rank] = firstOfKind[intro.HardwareID]
	}

	kinds, err := group.Exchange(ctx, payload)
	if err != nil {
		return Layout{}, err
	}
	for rank, first := range kindOf {
		if rank != first {
			n.ranks[rank].Hardware = n.ranks[first].Hardware
		} else if n.ranks[rank].Hardware, err = plan.DecodeHardware(kinds[rank]); err != nil {
			return Layout{}, &errs.RankError{Rank: rank, Host: group.Host(rank), Cause: err}
		}
	}
	layout := n.layOut(n.ranks, nil)
	if slow := layout.planner.SlowHosts(); len(slow) > 0 && group.Rank() == 0 {
		n.Log.Warn("a host's ports are slower than the others', which holds back every call; `weft devices` shows them",
			"host", group.Host(slow[0]), "slow_hosts", len(slow))
	}
	return layout, nil
}

// planChild plans for a group that was split or shrunk from the parent's.
func (n *Node) planChild(group *control.Group, parent *plan.Planner) Layout {
	ranks := make([]plan.RankInfo, group.Size())
	for rank := range ranks {
		ranks[rank] = n.ranks[group.JobRank(rank)]
	}
	return n.layOut(ranks, parent)
}

func (n *Node) layOut(ranks []plan.RankInfo, parent *plan.Planner) Layout {
	options := plan.Options{Algo: n.Algo, Reproducible: n.Reproducible, Fabric: n.fabric, Parent: parent}
	return Layout{ranks, options, plan.New(ranks, options)}
}

// comparePlans breaks the group if this rank's plan is not that of rank 0.
func comparePlans(ctx context.Context, group *control.Group, p *plan.Planner) error {
	own := p.Sum()
	var payload []byte
	if group.Rank() == 0 {
		payload = own
	}
	sums, err := group.Exchange(ctx, payload)
	if err != nil || bytes.Equal(sums[0], own) {
		return err
	}
	group.Abort(errors.New("its plan differs from that of rank 0; run the same build of weft on every rank"))
	return fmt.Errorf("plan %x is not %.8x: %w", own, sums[0], group.Err())
}
