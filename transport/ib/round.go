//go:build linux

package ib

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/auth"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

// A round is how the two ends agree on a path, at first and after any change.
// Either may begin one by sending an offer. Each then sends one message a step,
// and both draw the same conclusions from the same two messages.

// How long a first message may take. A repair is in a hurry, and a rail that it
// wrongly passes over comes back with the next round.
const (
	firstProbeTime = 5 * time.Second
	laterProbeTime = time.Second

	fallbackTime = 10 * time.Second
)

// grade ranks paths: the fallback, then spare pairs, then one more for each
// preferred pair.
type grade int

const (
	gradeFallback grade = iota
	gradeSpare
)

func gradeOf(pairs []pair) grade {
	if len(pairs) == 0 {
		return gradeFallback
	}
	return gradeSpare + grade(len(filter(pairs, isPreferred)))
}

func isPreferred(p pair) bool { return p.preferred }

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return !keep(v) })
}

type round struct {
	*conn
	first    bool
	queues   int
	planned  []pair
	problems []string // why pairs were passed over
}

// noPathError ends a round that went by the rules but found nothing that works.
type noPathError struct{ problems []string }

func (e *noPathError) Error() string {
	if len(e.problems) == 0 {
		return "no two ports share a link layer and, for RoCE, an address family and version"
	}
	return "no RDMA path works: " + strings.Join(e.problems, "; ")
}

func (c *conn) offer(maxAge time.Duration) *message {
	e := c.endpoint
	proof := auth.Derive(c.link.Key, "ib offer", uint64(c.end))
	m := &message{Step: stepOffer, Version: protocolVersion, Proof: proof[:], Layout: c.layout, QueuePairs: e.opts.QueuePairs}
	for _, p := range e.ports[:min(len(e.ports), maxPorts)] {
		m.Ports = append(m.Ports, e.addressOf(p, maxAge))
	}
	return m
}

func (c *conn) newRound(mine, theirs *message) (*round, error) {
	if proof := auth.Derive(c.link.Key, "ib offer", uint64(1-c.end)); subtle.ConstantTimeCompare(proof[:], theirs.Proof) != 1 {
		return nil, errors.New("the peer does not hold this link's key")
	}
	var ends [2][]address
	ends[c.end], ends[1-c.end] = mine.Ports, theirs.Ports
	r := &round{conn: c, queues: max(mine.QueuePairs, theirs.QueuePairs, 1), planned: planPairs(ends)}
	c.ideal = max(gradeOf(r.planned), gradeSpare)
	for _, p := range r.planned {
		if !p.up() {
			r.problems = append(r.problems, c.railName(&p)+": "+cmp.Or(p.address[0].Down, p.address[1].Down))
		}
	}
	return r, nil
}

func (c *conn) railName(p *pair) string {
	return p.address[c.end].Name + " to " + p.address[1-c.end].Name
}

// firstRound tries the spare pairs only if no preferred one works.
func (c *conn) firstRound(ctx context.Context) error {
	mine := c.offer(math.MaxInt64)
	theirs, err := c.side.swap(ctx, mine)
	if err != nil {
		return err
	}
	r, err := c.newRound(mine, theirs)
	if err != nil {
		return err
	}
	r.first = true
	if err := c.makeSession(min(mine.Layout, theirs.Layout)); err != nil {
		return err
	}
	rails, err := r.trial(ctx, isPreferred)
	if err == nil && len(rails) == 0 {
		rails, err = r.trial(ctx, func(p pair) bool { return !p.preferred })
	}
	if err != nil {
		return err
	}
	if len(rails) == 0 {
		return &noPathError{r.problems}
	}
	if err := r.resume(ctx, rails); err != nil {
		return err
	}
	if c.grade < c.ideal {
		c.log.Warn("not every near RDMA port reaches the peer", "using", c.using, "cause", strings.Join(r.problems, "; "))
	}
	return nil
}

// laterRound replaces a broken path, or a working one if there is a better. The
// peer's offer is nil unless the peer began.
func (c *conn) laterRound(ctx context.Context, theirs *message) (err error) {
	mine := c.offer(tendEvery)
	if fault := c.currentFault(); fault != nil {
		mine.Fault = fault.Error()
	}
	if theirs == nil {
		theirs, err = c.side.swap(ctx, mine)
	} else {
		_ = c.side.send(ctx, mine) // the next step finds out
	}
	if err != nil {
		return err
	}
	r, err := c.newRound(mine, theirs)
	if err != nil {
		return err
	}
	if mine.Fault == "" && theirs.Fault == "" {
		return r.improve(ctx)
	}
	c.breakPath(fmt.Errorf("at the peer: %s", theirs.Fault))
	cause := c.currentFault()
	rails, err := r.trial(ctx, func(pair) bool { return true })
	if err == nil {
		err = r.resume(ctx, rails)
	}
	if err == nil {
		c.log.Warn("lost an RDMA path; traffic has moved", "cause", cause, "using", c.using)
	}
	return err
}

// improve leaves the present path running while it tries others.
func (r *round) improve(ctx context.Context) error {
	helps := func(p pair) bool { return p.up() && (p.preferred || r.grade == gradeFallback) }
	if gradeOf(filter(r.planned, helps)) <= r.grade {
		return nil
	}
	rails, err := r.trial(ctx, helps)
	if err != nil {
		return err
	}
	if gradeOf(pairsOf(rails)) <= r.grade {
		return closeRails(rails)
	}
	if err := r.resume(ctx, rails); err != nil {
		return err
	}
	r.log.Info("an RDMA path is back", "using", r.using)
	return nil
}

func pairsOf(rails []*rail) []pair {
	pairs := make([]pair, len(rails))
	for i, rail := range rails {
		pairs[i] = rail.pair
	}
	return pairs
}

// trial connects and proves the wanted pairs, all at once, and returns the rails
// that the connection should use.
func (r *round) trial(ctx context.Context, want func(pair) bool) (chosen []*rail, err error) {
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
		queues := r.queues
		if p.address[0].Bonded || p.address[1].Bonded {
			queues = max(queues, 2) // a queue pair stays on one member of a bond
		}
		ends[i], rails[i].err = rails[i].open(r.conn, queues)
	}
	far, err := r.compare(ctx, stepQueues, rails, ends)
	if err != nil {
		return nil, err
	}
	tries := 1
	if r.first {
		tries = 3
	}
	var connecting sync.WaitGroup // resolving a route can take a second
	for i, rail := range rails {
		if rail.err == nil {
			connecting.Go(func() { rail.err = rail.connect(r.conn, far[i], tries) })
		}
	}
	connecting.Wait()
	if _, err := r.compare(ctx, stepReady, rails, make([]railEnd, len(rails))); err != nil {
		return nil, err
	}
	r.prove(ctx, rails)
	if _, err := r.compare(ctx, stepProved, rails, make([]railEnd, len(rails))); err != nil {
		return nil, err
	}
	return r.choose(rails), nil
}

func (r *round) newRail(p pair) *rail {
	port := r.endpoint.ports[p.port[r.end]]
	return &rail{
		pair: p, name: r.railName(&p), port: port, outage: port.outage.Load(),
		adaptive: *cmp.Or(r.endpoint.opts.AdaptiveRouting, new(!p.address[0].Ethernet)),
		lane:     flow.Lane{Adapter: port.adapter.index, MaxWrite: min(p.address[0].MaxWrite, p.address[1].MaxWrite)},
	}
}

// compare swaps ends with the peer, and fails each rail that failed at either.
func (r *round) compare(ctx context.Context, step string, rails []*rail, ends []railEnd) ([]railEnd, error) {
	for i, rail := range rails {
		if rail.err != nil {
			ends[i].Err = rail.err.Error()
		}
	}
	reply, err := r.side.swap(ctx, &message{Step: step, Rails: ends})
	if err != nil {
		return nil, err
	}
	if len(reply.Rails) != len(rails) {
		return nil, fmt.Errorf("%w: the peer tried %d pairs of ports, not %d", flow.ErrProtocol, len(reply.Rails), len(rails))
	}
	for i, end := range reply.Rails {
		if rails[i].err == nil && end.Err != "" {
			rails[i].err = fmt.Errorf("at the peer: %s", end.Err)
		}
	}
	return reply.Rails, nil
}

// prove fails the rails whose first message is not acknowledged in time.
func (r *round) prove(ctx context.Context, rails []*rail) {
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
	for nap := 20 * time.Microsecond; ; nap = min(2*nap, 5*time.Millisecond) {
		late := time.Since(start) > limit || ctx.Err() != nil
		waiting := false
		for _, rail := range rails {
			if rail.err != nil || rail.idle() {
				continue
			}
			if _, rail.err = rail.poll(nil); rail.err == nil && !rail.idle() {
				if waiting = true; late {
					rail.err = fmt.Errorf("no answer to a first message in %v", limit)
				}
			}
		}
		if !waiting || late {
			return
		}
		time.Sleep(nap)
	}
}

// choose takes the preferred rails that work. Failing any, it takes as many
// spares as there should have been rails, no two on one port.
func (r *round) choose(rails []*rail) []*rail {
	var preferred, spare []*rail
	var used usage
	for _, rail := range rails {
		switch {
		case rail.err != nil:
			r.problems = append(r.problems, rail.blame(rail.err).Error())
		case rail.pair.preferred:
			preferred = append(preferred, rail)
		case used.shared(&rail.pair) == 0 && len(spare) < max(int(r.ideal-gradeSpare), 1):
			used.add(&rail.pair)
			spare = append(spare, rail)
		}
	}
	if preferred != nil {
		return preferred
	}
	return spare
}

// resume moves the session to the rails or, with none, to the fallback.
func (r *round) resume(ctx context.Context, rails []*rail) error {
	next, err := r.makePath(ctx, rails)
	mine := &message{Step: stepResume, Position: r.suspend()}
	if err != nil {
		mine.Fault = err.Error()
	}
	theirs, swapErr := r.side.swap(ctx, mine)
	switch {
	case swapErr != nil:
		err = swapErr
	case err == nil && theirs.Fault != "":
		err = &noPathError{append(r.problems, "at the peer: "+theirs.Fault)}
	case err == nil:
		err = r.install(next, theirs.Position)
	}
	if err != nil {
		if next != nil {
			_ = next.close(expired())
		}
		return err
	}
	r.grade, r.using = gradeOf(pairsOf(rails)), next.String()
	return nil
}

func (r *round) makePath(ctx context.Context, rails []*rail) (path, error) {
	if len(rails) > 0 {
		return newRailPath(rails, r.meter.counter), nil
	}
	if r.link.Fallback == nil {
		return nil, &noPathError{r.problems}
	}
	ctx, cancel := context.WithTimeout(ctx, fallbackTime)
	defer cancel()
	conn, err := r.link.Fallback(ctx)
	if err != nil {
		return nil, &noPathError{append(r.problems, "the fallback transport: "+err.Error())}
	}
	return &fallbackPath{flow.NewStream(conn, r.layout), conn}, nil
}
