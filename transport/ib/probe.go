//go:build linux

package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

// How long a probe may take. A repair holds up traffic, so it waits less, and less
// still once a rail has answered. A rail wrongly passed over returns next round.
const (
	firstProbeTime = 5 * time.Second
	laterProbeTime = time.Second
	stragglerTime  = 250 * time.Millisecond
)

// tryPairs connects and probes the wanted pairs, all at once, and returns the rails
// that the connection should use.
func (r *round) tryPairs(ctx context.Context, want func(pair) bool) (chosen []*rail, err error) {
	pairs := filter(r.planned, func(p pair) bool { return p.up() && want(p) })
	if len(pairs) == 0 {
		return nil, nil
	}
	rails, ends := make([]*rail, len(pairs)), make([]railEnd, len(pairs))
	defer func() {
		_ = closeRails(filter(rails, func(rail *rail) bool { return !slices.Contains(chosen, rail) }))
	}()
	for i, p := range pairs {
		rails[i] = r.newRail(p)
		delete(r.retry, p.port)
		queues := r.queues
		if p.address[0].Bonded || p.address[1].Bonded {
			queues = max(queues, 2) // a queue pair stays on one member of a bond
		}
		ends[i], rails[i].err = rails[i].open(r.conn, queues)
	}
	far, err := r.exchangeEnds(ctx, stepQueues, rails, ends)
	if err != nil {
		return nil, err
	}
	if err := r.connect(ctx, rails, far); err != nil {
		return nil, err
	}
	r.probe(ctx, rails)
	if _, err := r.exchangeEnds(ctx, stepProbed, rails, make([]railEnd, len(rails))); err != nil {
		return nil, err
	}
	return r.choose(rails), nil
}

// connect negotiates options in NCCL's order: the second end connects with those
// that the first offers, and the first then with those that the second accepted.
func (r *round) connect(ctx context.Context, rails []*rail, far []railEnd) error {
	negotiate := false
	for i, rail := range rails {
		if rail.err != nil || rail.ece.Vendor != far[i].ECE.Vendor || rail.ece.Options == 0 || far[i].ECE.Options == 0 {
			rail.ece = verbs.ECE{}
			far[i].ECE = verbs.ECE{}
		} else {
			negotiate = true
		}
	}
	waits := negotiate && r.end == 0
	if !waits {
		r.connectAll(rails, far)
	}
	if negotiate {
		accepted, err := r.exchangeEnds(ctx, stepECE, rails, make([]railEnd, len(rails)))
		if err != nil {
			return err
		}
		for i := range far {
			if far[i].ECE.Options != 0 {
				far[i].ECE = accepted[i].ECE
			}
		}
	}
	if waits {
		r.connectAll(rails, far)
	}
	_, err := r.exchangeEnds(ctx, stepReady, rails, make([]railEnd, len(rails)))
	return err
}

func (r *round) connectAll(rails []*rail, far []railEnd) {
	var connecting sync.WaitGroup // the kernel waits a second for an address to resolve
	for i, rail := range rails {
		if rail.err == nil {
			connecting.Go(func() { rail.err = rail.connect(r.conn, far[i]) })
		}
	}
	connecting.Wait()
}

func (r *round) newRail(p pair) *rail {
	port := r.endpoint.ports[p.port[r.end]]
	return &rail{
		pair: p, name: r.railName(&p), port: port, outage: port.outage.Load(),
		adaptive: *cmp.Or(r.endpoint.opts.AdaptiveRouting, new(!p.address[0].Ethernet)),
		qp:       flow.QP{Adapter: port.adapter.index, MaxWrite: min(p.address[0].MaxWrite, p.address[1].MaxWrite)},
	}
}

// exchangeEnds trades ends with the peer, and fails each rail that failed at either.
func (r *round) exchangeEnds(ctx context.Context, step string, rails []*rail, ends []railEnd) ([]railEnd, error) {
	for i, rail := range rails {
		ends[i].ECE = rail.ece
		if rail.err != nil {
			ends[i].Err = rail.err.Error()
			ends[i].Unresolved = errors.Is(rail.err, errUnresolved)
		}
	}
	reply, err := r.side.exchange(ctx, &message{Step: step, Rails: ends})
	if err != nil {
		return nil, err
	}
	if len(reply.Rails) != len(rails) {
		return nil, fmt.Errorf("%w: the peer tried %d pairs of ports, not %d", flow.ErrProtocol, len(reply.Rails), len(rails))
	}
	for i, end := range reply.Rails {
		if end.Unresolved || ends[i].Unresolved {
			r.retry[rails[i].pair.port] = true
		}
		if rails[i].err == nil && end.Err != "" {
			rails[i].err = fmt.Errorf("at the peer: %s", end.Err)
		}
	}
	return reply.Rails, nil
}

// probe fails the rails whose first message is not acknowledged in time.
func (r *round) probe(ctx context.Context, rails []*rail) {
	limit := laterProbeTime
	if r.first {
		limit = firstProbeTime
	}
	for _, rail := range rails {
		if rail.err == nil {
			rail.err = rail.probe(r.mem)
		}
	}
	start := time.Now()
	_ = wait.Until(context.Background(), func() (bool, error) { // a late rail fails, so this ends
		late := time.Since(start) > limit || ctx.Err() != nil
		waiting := false
		for _, rail := range rails {
			if rail.err != nil || rail.idle() {
				continue
			}
			_, err := rail.poll(nil)
			rail.err = cmp.Or(err, rail.portFailure())
			switch {
			case rail.err != nil:
			case rail.idle():
				if r.repair {
					limit = min(limit, time.Since(start)+stragglerTime)
				}
			case late:
				rail.err = fmt.Errorf("no answer to a first message in %v", limit.Round(time.Millisecond))
			default:
				waiting = true
			}
		}
		return !waiting, nil
	})
}

// choose takes the preferred rails that work. Failing any, it takes as many
// spares as there should have been rails, no two on one port.
func (r *round) choose(rails []*rail) []*rail {
	var preferred, spare []*rail
	var used usage
	for _, rail := range rails {
		switch {
		case rail.err != nil:
			if problem := rail.wrap(rail.err).Error(); !slices.Contains(r.problems, problem) {
				r.problems = append(r.problems, problem)
			}
		case rail.pair.preferred:
			preferred = append(preferred, rail)
		case used.shared(&rail.pair) == 0 && len(spare) < max(len(filter(r.planned, isPreferred)), 1):
			used.add(&rail.pair)
			spare = append(spare, rail)
		}
	}
	if preferred != nil {
		return preferred
	}
	return spare
}
