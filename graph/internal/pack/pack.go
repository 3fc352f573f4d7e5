// Package pack fits channels, each an order of the same nodes, onto links of
// limited capacity, for the highest total rate.
//
// It first looks for channels of equal rate that reach the upper bound. Failing
// that, it solves the linear program over all orders, which gives unequal rates.
// Effort is counted in steps and never in time, and every product is rounded
// before it is added, so the answer is the same on every machine.
package pack

import (
	"cmp"
	"iter"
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

// Route is a way between two nodes, or between a node and a port.
type Route struct {
	Uses    []Use
	Penalty int // of two answers with the same total, the lower penalty wins
}

// Problem describes the channels that are wanted. Each must use some link.
type Problem struct {
	Capacity []int64   // of each link, in any unit; rates come in the same
	Hop      [][]Route // from node to node

	// A channel enters its first node from a port and leaves its last for one.
	// Both are indexed by port, then node. With no ports, it closes by a Hop.
	In, Out [][]Route
	AnyPort bool // it may leave by another port than it entered

	Cut []int // links that every channel must use one of

	MaxChannels int
	Equal       bool // all get the same rate
	Exactly     bool // there must be MaxChannels, all equal
}

// Channel is one order and its rate.
type Channel struct {
	Order   []int
	In, Out int // ports, or -1
	Rate    int64
}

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
	uses  int     // of links, by all the routes
	seed  uint64

	// For the search for an order of n nodes.
	n       int
	hop     []float64 // [from*n+to]: the cost at the current prices
	closing []float64 // the same, for the way from the last node to the first
	table   []float64 // [visited*n+last], for the exact search
	start   int       // moves on with each call, so that greedy orders vary
}

// Solve returns the channels, fastest first.
func Solve(p Problem) []Channel {
	s := newSolver(p)
	mayDiffer := !p.Equal && !p.Exactly
	prices := make([]float64, len(p.Capacity))
	for _, link := range p.Cut {
		prices[link] = 1
	}
	limit := s.limitBy(prices)
	best := s.equalChannels(limit, nil, briefSteps)
	if float64(totalRate(best)) < limit.total*(1-tolerance) {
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
		best = mergeDuplicates(best)
	}
	slices.SortStableFunc(best, func(a, b Channel) int {
		return cmp.Or(cmp.Compare(b.Rate, a.Rate), cmp.Compare(s.penalty(a), s.penalty(b)), cmp.Compare(a.In, b.In))
	})
	return best
}

// mergeDuplicates makes one channel of those that take the same order.
func mergeDuplicates(channels []Channel) []Channel {
	var merged []Channel
	for _, c := range channels {
		same := slices.IndexFunc(merged, func(o Channel) bool { return o.In == c.In && o.Out == c.Out && slices.Equal(o.Order, c.Order) })
		if same < 0 {
			merged = append(merged, c)
		} else {
			merged[same].Rate += c.Rate
		}
	}
	return merged
}

// Bound returns the highest total that any number of channels can reach, and
// the links that hold it there, the one that matters most first. It returns no
// links if the problem is too large to prove it.
func Bound(p Problem) (total int64, links []int) {
	s := newSolver(p)
	if len(p.Hop) > exactNodes || len(s.used) > maxRows {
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
	n := len(p.Hop)
	s := &solver{
		Problem: p, grain: make([]int64, len(p.Capacity)), seed: 1,
		n: n, hop: make([]float64, n*n), closing: make([]float64, n*n), table: make([]float64, exactNodes<<exactNodes),
	}
	for _, routes := range slices.Concat(p.Hop, p.In, p.Out) {
		for _, route := range routes {
			s.uses += len(route.Uses)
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
	return s
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// routes visits the routes of a channel.
func (s *solver) routes(c Channel) iter.Seq[Route] {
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

// limit is the bound that weak duality gives for any prices on the links:
// total <= sum(price * capacity) / cost of the cheapest channel.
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
