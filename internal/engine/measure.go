package engine

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/plan/measure"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// probing is the kind of the connections that measure. No link has it, and so none has their keys.
const probing link.Kind = -1

// Measure plans a job's first group again for what its network shows, if it has enough
// hosts and no labels. Its children keep the result. All members call it, after Plan.
func (n *Node) Measure(ctx context.Context, group *control.Group, flat Layout, loopback bool) (Layout, error) {
	p := flat.planner
	if p.Hosts() < measure.MinHosts || len(flat.options.Fabric.Hosts) > 0 || p.WithoutNetwork() >= 0 {
		return flat, nil
	}
	// Loopback is no network. Rank 0 speaks for all, since only some may know of it.
	var skip []byte
	if loopback && group.Rank() == 0 {
		skip = []byte{1}
	}
	if skips, err := group.Exchange(ctx, skip); err != nil || len(skips) > 0 {
		return flat, err
	}

	job := measure.Job{Group: group, Connect: func(ctx context.Context, peer int, side io.ReadWriter) (transport.Conn, error) {
		conn, _, err := dialer{group, n.Registry, &flat}.Connect(ctx, peer, probing, side)
		return conn, err
	}}
	job.Limit = min(5*time.Second, n.Timeout/2) // the others must not time out on a rank that waits
	seen := map[uint64]bool{}
	for rank, r := range flat.ranks {
		if !seen[r.Host] {
			seen[r.Host] = true
			job.Ranks = append(job.Ranks, rank)
		}
	}
	began := time.Now()
	found, err := measure.Run(ctx, job)
	if err != nil && !errors.Is(err, measure.ErrGaveUp) {
		return flat, err
	}
	if group.Rank() == 0 {
		n.logMeasurement(job, found, err, time.Since(began))
	}
	if found.Flat() {
		return flat, nil
	}
	hosts := make([]measure.Host, len(job.Ranks))
	for host, rank := range job.Ranks {
		r, peer := flat.ranks[rank], job.Ranks[(host+1)%len(hosts)]
		hosts[host] = measure.Host{ID: r.Host, All: r.Hardware.Ports, Probed: p.Ports(rank, peer, sched.NoChannel)}
	}
	return n.layOut(flat.ranks, flat.all, found.Fabric(hosts), nil), nil
}

func (n *Node) logMeasurement(job measure.Job, found measure.Network, failure error, took time.Duration) {
	if failure != nil {
		n.Log.Warn("the network could not be measured, so the plan takes it for flat; set WEFT_LOCATION, or WEFT_MEASURE=0", "cause", failure)
		return
	}
	n.Log.Info("measured the network", "took", took, "uplinks", found.Uplinks)
	const maxWarnings = 8
	warnings := 0
	for host, rank := range job.Ranks {
		if mbs, slow := found.Slow[host]; slow && warnings < maxWarnings {
			warnings++
			n.Log.Warn("a host's link is slow, which holds back every call; check its cable, port and load", "host", job.Group.Host(rank),
				"MB/s", mbs, "others_MB/s", found.TypicalMBs, "slow_hosts", len(found.Slow))
		}
	}
}
