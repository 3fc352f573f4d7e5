package pack

import (
	"math"
	"math/bits"
	"slices"
)

// Up to exactNodes, the cheapest order is found exactly. Up to improveNodes, a
// greedy one is improved by local moves.
const (
	exactNodes   = 8
	improveNodes = 100
)

// cheapest returns the channel that costs least at the given prices.
func (s *solver) cheapest(prices []float64, perPenalty float64) Channel {
	n := s.n
	for i, routes := range s.Hop {
		for j, route := range routes {
			s.hop[i*n+j] = route.cost(prices, perPenalty)
		}
	}
	const shortRoute = 24 // uses; the steps below cover that many
	s.steps -= 4*n*n + len(s.used) + max(0, s.uses-shortRoute*n*(n+2*len(s.In)))/2
	if len(s.In) == 0 {
		copy(s.closing, s.hop)
		return Channel{Order: s.cheapOrder(1), In: -1, Out: -1}
	}

	ports := len(s.In)
	in, out := make([]float64, n*ports), make([]float64, n*ports)
	for port := range ports {
		for i := range n {
			in[i*ports+port] = s.In[port][i].cost(prices, perPenalty)
			out[i*ports+port] = s.Out[port][i].cost(prices, perPenalty)
		}
	}
	s.steps -= ports * n * (8 + n)
	choose := func(last, first int) (enter, leave int, cost float64) {
		return choosePorts(in[first*ports:][:ports], out[last*ports:][:ports], s.AnyPort)
	}
	for last := range n {
		for first := range n {
			_, _, s.closing[last*n+first] = choose(last, first)
		}
	}
	c := Channel{Order: s.cheapOrder(n)}
	c.In, c.Out, _ = choose(c.Order[n-1], c.Order[0])
	return c
}

func choosePorts(in, out []float64, anyPort bool) (enter, leave int, cost float64) {
	if anyPort {
		enter = slices.Index(in, slices.Min(in))
		leave = slices.Index(out, slices.Min(out))
		return enter, leave, in[enter] + out[leave]
	}
	for port := range in {
		if in[port]+out[port] < in[enter]+out[enter] {
			enter = port
		}
	}
	return enter, enter, in[enter] + out[enter]
}

// cheapOrder returns a cheap order. The cost depends on the first node unless firsts is 1.
func (s *solver) cheapOrder(firsts int) []int {
	var best []int
	lowest := math.Inf(1)
	try := func(order []int) {
		if cost := s.orderCost(order); best == nil || cost < lowest*(1-1e-12) {
			best = order
			lowest = cost
		}
	}
	if s.n <= exactNodes {
		for first := range firsts {
			try(s.exactOrder(first))
		}
		return best
	}
	for range max(1, 96/s.n) {
		order := s.greedyOrder(s.start)
		s.start = (s.start + 1) % s.n
		s.rotate(order)
		for s.n <= improveNodes && s.improve(order) {
			s.rotate(order)
		}
		try(order)
	}
	if firsts == 1 {
		zero := slices.Index(best, 0)
		best = slices.Concat(best[zero:], best[:zero])
	}
	return best
}

func (s *solver) orderCost(order []int) float64 {
	sum := s.closing[order[s.n-1]*s.n+order[0]]
	for i := 1; i < s.n; i++ {
		sum += s.hop[order[i-1]*s.n+order[i]]
	}
	return sum
}

// exactOrder is the dynamic program of Held and Karp, run backwards: table holds the
// cost of finishing from a node, so that ties go to the lowest next node.
func (s *solver) exactOrder(first int) []int {
	n := s.n
	all := 1<<n - 1
	next := func(visited, at int) (to int, cost float64) {
		cost = math.Inf(1)
		for left := uint(all &^ visited); left != 0; left &= left - 1 {
			node := bits.TrailingZeros(left)
			if c := s.hop[at*n+node] + s.table[(visited|1<<node)*n+node]; c < cost*(1-1e-12) {
				to = node
				cost = c
			}
		}
		return to, cost
	}
	for at := range n {
		s.table[all*n+at] = s.closing[at*n+first]
	}
	for visited := all - 1; visited > 0; visited-- {
		if visited>>first&1 == 0 {
			continue
		}
		for ends := uint(visited &^ (1 << first)); ends != 0; ends &= ends - 1 {
			at := bits.TrailingZeros(ends)
			_, s.table[visited*n+at] = next(visited, at)
		}
	}
	s.steps -= n * n << n / 6
	order := append(make([]int, 0, n), first)
	for visited := 1 << first; visited != all; {
		to, _ := next(visited, order[len(order)-1])
		order = append(order, to)
		visited |= 1 << to
	}
	return order
}

// greedyOrder always goes to the nearest node that is left.
func (s *solver) greedyOrder(first int) []int {
	order := make([]int, s.n)
	for i := range order {
		order[i] = (first + i) % s.n
	}
	for i := 1; i < s.n; i++ {
		from := s.hop[order[i-1]*s.n:]
		nearest := i
		for j := i; j < s.n; j++ {
			if from[order[j]] < from[order[nearest]] {
				nearest = j
			}
		}
		order[i], order[nearest] = order[nearest], order[i]
	}
	s.steps -= s.n * s.n
	return order
}

// rotate opens the cycle where closing it costs least.
func (s *solver) rotate(order []int) {
	extra := func(i int) float64 {
		arc := order[(i+s.n-1)%s.n]*s.n + order[i]
		return s.closing[arc] - s.hop[arc]
	}
	best := 0
	for i := range order {
		if extra(i) < extra(best) {
			best = i
		}
	}
	copy(order, slices.Concat(order[best:], order[:best]))
}

// improve makes one move that lowers the cost, if there is one: it reverses a
// run of nodes (2-opt), or swaps two runs that follow one another (or-opt).
func (s *solver) improve(order []int) bool {
	n := s.n
	least := s.orderCost(order) * 1e-9
	// arc prices the way from a node to the one at position to, where n is the start.
	arc := func(from, to int) float64 {
		if to == n {
			return s.closing[order[from]*n+order[0]]
		}
		return s.hop[order[from]*n+order[to]]
	}
	for i := 1; i < n; i++ {
		s.steps -= (n - i) * (n - i + 4)
		reversal := 0.0 // what reversing the inside of order[i:j] adds
		for j := i + 1; j <= n; j++ {
			broken := arc(i-1, i) + arc(j-1, j)
			if broken-(arc(i-1, j-1)+arc(i, j)+reversal) > least {
				slices.Reverse(order[i:j])
				return true
			}
			for k := j + 1; k <= n; k++ {
				if broken+arc(k-1, k)-(arc(i-1, j)+arc(k-1, i)+arc(j-1, k)) > least {
					copy(order[i:], slices.Concat(order[j:k], order[i:j]))
					return true
				}
			}
			if j < n {
				reversal += arc(j, j-1) - arc(j-1, j)
			}
		}
	}
	return false
}
