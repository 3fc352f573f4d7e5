package engine

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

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
	all     []plan.RankInfo // by control.Group.Place
	options plan.Options
	planner *plan.Planner
}

// Plan plans for a job's first group. Every member gets the same plans.
func (n *Node) Plan(ctx context.Context, group *control.Group) (Layout, error) {
	return n.planWith(ctx, group, nil)
}

// planWith plans from scratch, but for what rank 0 knows of the network. Either
// all members give that, or none.
func (n *Node) planWith(ctx context.Context, group *control.Group, known *plan.Fabric) (Layout, error) {
	fabric, err := shareFabric(ctx, group, known)
	if err != nil {
		return Layout{}, err
	}
	ranks := make([]plan.RankInfo, group.Size())
	kindOf := make([]int, group.Size()) // the first rank with the same hardware
	firstOfKind := map[uint64]int{}
	var payload []byte
	for rank := range ranks {
		intro, err := plan.Decode(group.Info(rank))
		if err != nil {
			return Layout{}, blame(group, rank, err)
		}
		ranks[rank] = intro.RankInfo
		if _, known := fabric.Hosts[intro.Host]; !known && intro.Location != "" {
			fabric.Hosts[intro.Host] = plan.FabricHost{Location: intro.Location}
		}
		if _, known := firstOfKind[intro.HardwareID]; !known {
			firstOfKind[intro.HardwareID] = rank
			if rank == group.Rank() {
				payload = n.Hardware.Encode(len(firstOfKind) <= maxGraphs)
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
			ranks[rank].Hardware = ranks[first].Hardware
		} else if ranks[rank].Hardware, err = plan.DecodeHardware(kinds[rank]); err != nil {
			return Layout{}, blame(group, rank, err)
		}
	}
	layout := n.layOut(ranks, ranks, fabric, nil)
	if slow := layout.planner.SlowHosts(); len(slow) > 0 && group.Rank() == 0 {
		n.Log.Warn("a host's ports are slower than the others', which holds back every call; `weft devices` shows them",
			"host", group.Host(slow[0]), "slow_hosts", len(slow))
	}
	return layout, nil
}

func shareFabric(ctx context.Context, group *control.Group, known *plan.Fabric) (fabric plan.Fabric, err error) {
	if known != nil {
		var payload []byte
		if group.Rank() == 0 {
			payload, _ = json.Marshal(known) // it holds only text and whole numbers
		}
		payloads, err := group.Exchange(ctx, payload)
		if err != nil {
			return fabric, err
		}
		if err := json.Unmarshal(payloads[0], &fabric); err != nil {
			return fabric, blame(group, 0, err)
		}
	}
	if fabric.Hosts == nil {
		fabric.Hosts = map[uint64]plan.FabricHost{}
	}
	return fabric, nil
}

func blame(group *control.Group, rank int, cause error) error {
	return &errs.RankError{Rank: rank, ID: group.ID(rank), Host: group.Host(rank), Cause: cause}
}

// planChild plans for a group that was split or shrunk from the parent's.
func (n *Node) planChild(group *control.Group, parent *Layout) Layout {
	ranks := make([]plan.RankInfo, group.Size())
	for rank := range ranks {
		ranks[rank] = parent.all[group.Place(rank)]
	}
	return n.layOut(ranks, parent.all, parent.options.Fabric, parent.planner)
}

func (n *Node) layOut(ranks, all []plan.RankInfo, fabric plan.Fabric, parent *plan.Planner) Layout {
	options := plan.Options{Algo: n.Algo, Reproducible: n.Reproducible, Fabric: fabric, Parent: parent}
	return Layout{ranks, all, options, plan.New(ranks, options)}
}

// comparePlans breaks the group if this rank's plan is not that of rank 0. The
// same exchange shows whether all ranks are in the same Grow.
func comparePlans(ctx context.Context, group *control.Group, p *plan.Planner, growing intent) (allGrowing bool, _ error) {
	own := p.Sum()
	var payload []byte
	if group.Rank() == 0 {
		payload = slices.Clone(own)
	}
	said, err := group.Exchange(ctx, append(payload, growing...))
	if err != nil {
		return false, err
	}
	if first, same := bytes.CutPrefix(said[0], own); same {
		said[0] = first
		differs := func(theirs []byte) bool { return intent(theirs) != growing }
		return growing != notGrowing && len(said) == group.Size() && !slices.ContainsFunc(slices.Collect(maps.Values(said)), differs), nil
	}
	group.Abort(errors.New("its plan differs from that of rank 0; run the same build of weft on every rank"))
	return false, fmt.Errorf("plan %x is not %.8x: %w", own, said[0], group.Err())
}
