// Package pack fits channels, each a tour of the same stops, onto links of
// limited capacity, for the highest total rate.
//
// It first looks for channels of equal rate that reach the upper bound. Failing
// that, it solves the linear program over all tours, which gives unequal rates.
// Effort is counted in steps and never in time, and every product is rounded
// before it is added, so the answer is the same on every machine.
package pack

import (
	"cmp"
	"math"
	"slices"
)

// Full is the weight of a route that loads a link with exactly its own rate.
const Full = 10

// Use is the load that a route puts on one link.
type Use struct {
	Link   int
	Weight int64
}

// Route is a way between two stops, or between a stop and a gate.
type Route struct {
	Uses    []Use
	Penalty int // of two answers with the same total, the lower penalty wins
}

// Problem describes the channels that are wanted. Each must use some link.
type Problem struct {
	Capacity []int64   // of each link, in any unit; rates come in the same
	Hop      [][]Route // from stop to stop

	// A channel enters its first stop from a gate and leaves its last for one.
	// Both are indexed by gate, then stop. With no gates, it closes by a Hop.
	In, Out [][]Route
	AnyGate bool // it may leave by another gate than it entered

	Cut []int // links that every channel must use one of

	MaxChannels int
	Equal       bool // all get the same rate
	Exactly     bool // there must be MaxChannels, all equal
}

// Channel is one tour and its rate.
type Channel struct {
	Order   []int
	In, Out int // gates, or -1
	Rate    int64
}

// totalRate adds the rates.
func totalRate(channels []Channel) (total int64) {
	for _, c := range channels {
		total += c.Rate
	}
	return total
}

// Steps allowed for each phase; a step takes a few nanoseconds.
const (
	briefSteps = 3_000_000
	equalSteps = 20_000_000
	lpSteps    = 40_000_000
)

type solver struct {
	Problem
	used  []int   // the links that any route uses
	grain []int64 // the greatest common divisor of the weights on each link
	steps int     // left for this phase
	seed  uint64
	tours tourFinder
}

// Solve returns the channels, fastest first.
func Solve(p Problem) []Channel {
	s, mayDiffer := newSolver(p), !p.Equal && !p.Exactly
	prices := make([]float64, len(p.Capacity))
	for _, link := range p.Cut {
		prices[link] = 1
	}
	limit := s.limitBy(prices)
	best := s.equalChannels(limit, nil, briefSteps)
	if !limit.reached(best) {
		unequal, duals := s.unequalChannels(best, limit.total)
		if duals != nil {
			if tighter := s.limitBy(duals); tighter.total < limit.total*(1-tolerance) {
				limit = tighter
			}
		}
		if !mayDiffer {
			unequal = nil
		}
		if float64(totalRate(unequal)) < limit.total-0.5 {
			best = s.equalChannels(limit, best, equalSteps)
		}
		gain := float64(totalRate(unequal)-totalRate(best)) / float64(max(1, totalRate(best)))
		if gain > tolerance || gain >= 0 && len(unequal) < len(best) {
			best = unequal
		}
	}
	if mayDiffer {
		best = joinTwins(best)
	}
	slices.SortStableFunc(best, func(a, b Channel) int {
		return cmp.Or(cmp.Compare(b.Rate, a.Rate), cmp.Compare(s.penalty(a), s.penalty(b)), cmp.Compare(a.In, b.In))
	})
	return best
}

// joinTwins makes one channel of those that take the same tour.
func joinTwins(channels []Channel) []Channel {
	var joined []Channel
	for _, c := range channels {
		twin := slices.IndexFunc(joined, func(o Channel) bool { return o.In == c.In && o.Out == c.Out && slices.Equal(o.Order, c.Order) })
		if twin < 0 {
			joined = append(joined, c)
		} else {
			joined[twin].Rate += c.Rate
		}
	}
	return joined
}

// Bound returns the highest total that any number of channels can reach, and
// the links that hold it there, the one that matters most first. It returns no
// links if the problem is too large to prove it.
func Bound(p Problem) (total int64, links []int) {
	s := newSolver(p)
	if len(p.Hop) > exactStops || len(s.used) > maxRows {
		return 0, nil
	}
	s.steps = lpSteps
	lp := s.newSimplex(nil)
	if !lp.optimise(math.Inf(1), true) {
		return 0, nil
	}
	worth := func(link int) int64 { return int64(lp.duals[link] * float64(s.Capacity[link]*Full)) }
	links = slices.DeleteFunc(slices.Clone(s.used), func(link int) bool { return worth(link) == 0 })
	slices.SortStableFunc(links, func(a, b int) int { return cmp.Compare(worth(b), worth(a)) })
	return int64(math.Ceil(s.limitBy(lp.duals).total - 1e-3)), links
}

func newSolver(p Problem) *solver {
	s := &solver{Problem: p, grain: make([]int64, len(p.Capacity)), seed: 1}
	for _, routes := range slices.Concat(p.Hop, p.In, p.Out) {
		for _, route := range routes {
			for _, use := range route.Uses {
				s.grain[use.Link] = gcd(s.grain[use.Link], use.Weight)
			}
		}
	}
	for link, grain := range s.grain {
		if grain > 0 {
			s.used = append(s.used, link)
		}
	}
	s.tours = newTourFinder(len(p.Hop))
	return s
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// routes visits the routes of a channel.
func (s *solver) routes(c Channel) func(func(Route) bool) {
	return func(yield func(Route) bool) {
		for i := 1; i < len(c.Order); i++ {
			if !yield(s.Hop[c.Order[i-1]][c.Order[i]]) {
				return
			}
		}
		first, last := c.Order[0], c.Order[len(c.Order)-1]
		if c.In < 0 {
			yield(s.Hop[last][first])
		} else if yield(s.In[c.In][first]) {
			yield(s.Out[c.Out][last])
		}
	}
}

// charge adds a channel's weights, times a factor, to the load of each link.
func (s *solver) charge(load []int64, c Channel, times int64) {
	for route := range s.routes(c) {
		for _, use := range route.Uses {
			load[use.Link] += times * use.Weight
		}
	}
}

func (s *solver) penalty(c Channel) (sum int) {
	for route := range s.routes(c) {
		sum += route.Penalty
	}
	return sum
}

func (s *solver) cost(c Channel, prices []float64) (sum float64) {
	for route := range s.routes(c) {
		sum += route.cost(prices, 0)
	}
	return sum
}

func (r Route) cost(prices []float64, perPenalty float64) float64 {
	sum := float64(perPenalty * float64(r.Penalty))
	for _, use := range r.Uses {
		sum += float64(prices[use.Link] * float64(use.Weight))
	}
	return sum
}

// limit is an upper bound that follows from any prices on the links: the total
// rate is at most what all links are worth over what the cheapest channel costs.
type limit struct {
	prices   []float64
	cheapest float64
	total    float64
}

// tolerance absorbs the rounding of rates to whole units.
const tolerance = 2e-6

func (s *solver) limitBy(prices []float64) limit {
	l := limit{prices: prices, cheapest: s.cost(s.cheapest(prices, 0), prices), total: math.MaxInt64 / (4 * Full * 1024)}
	worth := 0.0
	for _, link := range s.used {
		worth += float64(prices[link] * float64(s.Capacity[link]*Full))
	}
	if l.cheapest > 0 {
		l.total = min(l.total, worth/l.cheapest)
	}
	return l
}

func (l limit) reached(channels []Channel) bool {
	return float64(totalRate(channels)) >= l.total*(1-tolerance)
}
