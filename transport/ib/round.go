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
	"time"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

// A round is how the two ends agree on a path, at first and after any change.
// Either may begin one by sending an offer. Each then sends one message a step,
// and both draw the same conclusions from the same two messages.

// As in NCCL, an address is tried 35 times, with n pauses after try n. Traffic waits
// only for the first few if it has another way; the supervisor makes the rest.
const (
	resolveTries      = 35
	quickResolveTries = 3
)

var resolvePause = 100 * time.Millisecond // tests shorten it

// fallbackTime lets the next transport outlast an outage.
func (e *endpoint) fallbackTime() time.Duration { return e.peerTimeout + 10*time.Second }

// grade ranks paths: the fallback, then spare pairs, then one more for each
// preferred pair and for each port that those use.
type grade int

const (
	gradeFallback grade = iota
	gradeSpare
)

func gradeOf(pairs []pair) grade {
	if len(pairs) == 0 {
		return gradeFallback
	}
	g := gradeSpare
	var used usage
	for _, p := range filter(pairs, isPreferred) {
		g += grade(3 - used.shared(&p))
		used.add(&p)
	}
	return g
}

func isPreferred(p pair) bool { return p.preferred }

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(v T) bool { return !keep(v) })
}

type round struct {
	*conn
	first    bool
	repair   bool
	queues   int
	planned  []pair
	problems []string // why pairs were passed over

	retry    map[[2]int]bool // by pair.port: an address did not resolve, at either end
	portless int             // ends none of whose ports has ever been up
}

// noPathError ends a round that followed the protocol but found nothing that works.
type noPathError struct{ problems []string }

func (e *noPathError) Error() string {
	if len(e.problems) == 0 {
		return "no two ports share a link layer and, for RoCE, an address family and version"
	}
	return "no RDMA path works: " + strings.Join(e.problems, "; ")
}

func (c *conn) offer(maxAge time.Duration) *message {
	e := c.endpoint
	proof := secure.Derive(c.link.Key, "ib offer", uint64(c.end))
	m := &message{Step: stepOffer, Version: protocolVersion, Proof: proof[:], Layout: c.layout, QueuePairs: e.opts.QueuePairs}
	for _, p := range e.ports[:min(len(e.ports), maxPorts)] {
		a := e.addressOf(p, maxAge)
		a.Near = c.chosen[p.device]
		if p.late {
			a.Late = true
			a.Near = p.near
			a.GBs *= c.lateShare()
		}
		m.Ports = append(m.Ports, a)
		m.Expected = m.Expected || p.expected
	}
	return m
}

// lateShare is the part of a late port that this link may load. Every link takes such
// a port in, so each gets as much of it as it has of the other near ports.
func (c *conn) lateShare() float64 {
	var chosen, near float64
	for _, p := range c.endpoint.ports {
		if p.near && !p.late {
			near++
		}
		if c.chosen[p.device] && !p.late {
			chosen++
		}
	}
	if chosen == 0 || chosen >= near {
		return 1
	}
	return chosen / near
}

func (c *conn) newRound(mine, theirs *message) (*round, error) {
	if proof := secure.Derive(c.link.Key, "ib offer", uint64(1-c.end)); subtle.ConstantTimeCompare(proof[:], theirs.Proof) != 1 {
		return nil, errors.New("the peer does not hold this link's key")
	}
	var ends [2][]address
	ends[c.end], ends[1-c.end] = mine.Ports, theirs.Ports
	r := &round{conn: c, queues: max(mine.QueuePairs, theirs.QueuePairs, 1), planned: planPairs(ends), retry: map[[2]int]bool{}}
	c.peerClosing = theirs.Closing
	for i, ports := range [][]address{mine.Ports, theirs.Ports} {
		if slices.ContainsFunc(ports, func(a address) bool { return len(a.GIDs) > 0 }) {
			continue
		}
		r.portless++
		for _, a := range ports {
			r.problems = append(r.problems, []string{"", "at the peer: "}[i]+a.Name+": "+a.Down)
		}
	}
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

func (c *conn) firstRound(ctx context.Context) error {
	mine := c.offer(math.MaxInt64)
	theirs, err := c.side.exchange(ctx, mine)
	if err != nil {
		return err
	}
	r, err := c.newRound(mine, theirs)
	if err != nil {
		return err
	}
	r.first = true
	if r.portless == 2 && !mine.Expected && !theirs.Expected { // most likely neither has a cable
		return fmt.Errorf("%w: %w", transport.ErrNotApplicable, &noPathError{r.problems})
	}
	if err := c.makeSession(min(mine.Layout, theirs.Layout)); err != nil {
		return err
	}
	rails, err := r.firstRails(ctx)
	if err != nil {
		return err
	}
	// With no path, the registry would move this link to the next transport for good.
	// A port may come up, and an address resolve, so start on the fallback instead.
	mayClear := len(r.retry) > 0 || r.portless > 0 || slices.ContainsFunc(r.planned, func(p pair) bool { return !p.up() })
	if len(rails) == 0 && !mayClear {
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

// firstRails tries the spare pairs only if no preferred one works.
func (r *round) firstRails(ctx context.Context) ([]*rail, error) {
	tries := resolveTries
	if r.link.Fallback != nil {
		tries = quickResolveTries
	}
	for try := 1; ; try++ {
		due := func(p pair) bool { return try == 1 || r.retry[p.port] }
		rails, err := r.tryPairs(ctx, func(p pair) bool { return due(p) && p.preferred })
		if err == nil && len(rails) == 0 {
			rails, err = r.tryPairs(ctx, func(p pair) bool { return due(p) && !p.preferred })
		}
		r.countUnresolved()
		if err != nil || len(rails) > 0 || len(r.retry) == 0 || try == tries {
			return rails, err
		}
		if !secure.Sleep(ctx, time.Duration(try)*resolvePause) {
			return nil, errors.Join(ctx.Err(), &noPathError{r.problems})
		}
	}
}

func (r *round) countUnresolved() {
	r.unresolved++
	if len(r.retry) == 0 {
		r.unresolved = 0
	}
}

// laterRound replaces a broken path, or a working one if there is a better. The
// peer's offer is nil unless the peer began.
func (c *conn) laterRound(ctx context.Context, theirs *message) (err error) {
	mine := c.offer(progressEvery)
	if fault := c.currentFault(); fault != nil {
		mine.Fault = fault.Error()
	}
	mine.Closing = c.isClosing()
	if theirs == nil {
		theirs, err = c.side.exchange(ctx, mine)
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
	defer r.countUnresolved()
	if mine.Fault == "" && theirs.Fault == "" {
		return r.improve(ctx)
	}
	c.breakPath(fmt.Errorf("at the peer: %s", theirs.Fault))
	cause := c.currentFault()
	r.repair = true
	rails, err := r.tryPairs(ctx, func(pair) bool { return true })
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
	rails, err := r.tryPairs(ctx, helps)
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

// resume moves the session to the rails or, with none, to the fallback.
func (r *round) resume(ctx context.Context, rails []*rail) error {
	next, err := r.makePath(ctx, rails)
	mine := &message{Step: stepResume, Position: r.suspend()}
	if err != nil {
		mine.Fault = err.Error()
	}
	theirs, exchangeErr := r.side.exchange(ctx, mine)
	switch {
	case exchangeErr != nil:
		err = exchangeErr
	case err == nil && theirs.Fault != "":
		err = &noPathError{append(r.problems, "at the peer: "+theirs.Fault)}
	case err == nil:
		err = r.install(next, theirs.Position)
	}
	if err != nil {
		if next != nil {
			_ = next.close(wait.Ended)
		}
		return err
	}
	r.grade = gradeOf(pairsOf(rails))
	r.using = next.String()
	return nil
}

func (r *round) makePath(ctx context.Context, rails []*rail) (path, error) {
	for _, rail := range rails {
		r.endpoint.use(rail.port.adapter, asSpare)
	}
	if len(rails) > 0 {
		return newRailPath(rails, r.meter.counter), nil
	}
	if r.link.Fallback == nil {
		return nil, &noPathError{r.problems}
	}
	ctx, cancel := context.WithTimeout(ctx, r.endpoint.fallbackTime())
	defer cancel()
	conn, err := r.link.Fallback(ctx)
	if err != nil {
		return nil, &noPathError{append(r.problems, "the fallback transport: "+err.Error())}
	}
	return &fallbackPath{flow.NewStream(conn, r.layout), conn}, nil
}
