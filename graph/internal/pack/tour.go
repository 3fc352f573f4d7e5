package pack

import (
	"math"
	"math/bits"
	"slices"
)

// Up to exactStops, the cheapest tour is found exactly. Up to improveStops, a
// greedy one is improved by local moves.
const (
	exactStops   = 8
	improveStops = 100
)

// tourFinder finds a cheap order of n stops.
type tourFinder struct {
	n       int
	hop     []float64 // [from*n+to]
	closing []float64 // the same, for the way from the last stop to the first
	table   []float64 // [visited*n+last], for the exact search
	start   int       // moves on with each call, so that greedy tours vary
	steps   int
}

func newTourFinder(n int) tourFinder {
	t := tourFinder{n: n, hop: make([]float64, n*n), closing: make([]float64, n*n)}
	if n <= exactStops {
		t.table = make([]float64, n<<n)
	}
	return t
}

// cheapest returns the channel that costs least at the given prices.
func (s *solver) cheapest(prices []float64, perPenalty float64) Channel {
	t, n := &s.tours, len(s.Hop)
	for i, routes := range s.Hop {
		for j, route := range routes {
			t.hop[i*n+j] = route.cost(prices, perPenalty)
		}
	}
	t.steps = 4*n*n + len(s.used)
	defer func() { s.steps -= t.steps }()
	if len(s.In) == 0 {
		copy(t.closing, t.hop)
		return Channel{Order: t.find(1), In: -1, Out: -1}
	}

	gates := len(s.In)
	in, out := make([]float64, n*gates), make([]float64, n*gates)
	for gate := range gates {
		for i := range n {
			in[i*gates+gate] = s.In[gate][i].cost(prices, perPenalty)
			out[i*gates+gate] = s.Out[gate][i].cost(prices, perPenalty)
		}
	}
	t.steps += gates * n * (8 + n)
	choose := func(last, first int) (enter, leave int, cost float64) {
		return chooseGates(in[first*gates:][:gates], out[last*gates:][:gates], s.AnyGate)
	}
	for last := range n {
		for first := range n {
			_, _, t.closing[last*n+first] = choose(last, first)
		}
	}
	c := Channel{Order: t.find(n)}
	c.In, c.Out, _ = choose(c.Order[n-1], c.Order[0])
	return c
}

func chooseGates(in, out []float64, anyGate bool) (enter, leave int, cost float64) {
	for gate := range in {
		switch {
		case anyGate:
			if in[gate] < in[enter] {
				enter = gate
			}
			if out[gate] < out[leave] {
				leave = gate
			}
		case in[gate]+out[gate] < in[enter]+out[leave]:
			enter, leave = gate, gate
		}
	}
	return enter, leave, in[enter] + out[leave]
}

// find returns a cheap order. The cost depends on the first stop unless firsts is 1.
func (t *tourFinder) find(firsts int) []int {
	var best []int
	lowest := math.Inf(1)
	try := func(order []int) {
		if cost := t.length(order); best == nil || cost < lowest*(1-1e-12) {
			best, lowest = order, cost
		}
	}
	if t.n <= exactStops {
		for first := range firsts {
			try(t.exact(first))
		}
		return best
	}
	for range max(1, 96/t.n) {
		order := t.greedy(t.start)
		t.start = (t.start + 1) % t.n
		t.rotate(order)
		for t.n <= improveStops && t.improve(order) {
			t.rotate(order)
		}
		try(order)
	}
	if firsts == 1 {
		zero := slices.Index(best, 0)
		best = slices.Concat(best[zero:], best[:zero])
	}
	return best
}

func (t *tourFinder) length(order []int) float64 {
	sum := t.closing[order[t.n-1]*t.n+order[0]]
	for i := 1; i < t.n; i++ {
		sum += t.hop[order[i-1]*t.n+order[i]]
	}
	return sum
}

// exact is the dynamic program of Held and Karp, run backwards: table holds the
// cost of finishing from a stop, so that ties go to the lowest next stop.
func (t *tourFinder) exact(first int) []int {
	n, all := t.n, 1<<t.n-1
	next := func(visited, at int) (to int, cost float64) {
		cost = math.Inf(1)
		for left := uint(all &^ visited); left != 0; left &= left - 1 {
			stop := bits.TrailingZeros(left)
			if c := t.hop[at*n+stop] + t.table[(visited|1<<stop)*n+stop]; c < cost*(1-1e-12) {
				to, cost = stop, c
			}
		}
		return to, cost
	}
	for at := range n {
		t.table[all*n+at] = t.closing[at*n+first]
	}
	for visited := all - 1; visited > 0; visited-- {
		if visited>>first&1 == 0 {
			continue
		}
		for ends := uint(visited &^ (1 << first)); ends != 0; ends &= ends - 1 {
			at := bits.TrailingZeros(ends)
			_, t.table[visited*n+at] = next(visited, at)
		}
	}
	t.steps += n * n << n / 6
	order := append(make([]int, 0, n), first)
	for visited := 1 << first; visited != all; {
		to, _ := next(visited, order[len(order)-1])
		order, visited = append(order, to), visited|1<<to
	}
	return order
}

// greedy always goes to the nearest stop that is left.
func (t *tourFinder) greedy(first int) []int {
	order := make([]int, t.n)
	for i := range order {
		order[i] = (first + i) % t.n
	}
	for i := 1; i < t.n; i++ {
		from, nearest := t.hop[order[i-1]*t.n:], i
		for j := i; j < t.n; j++ {
			if from[order[j]] < from[order[nearest]] {
				nearest = j
			}
		}
		order[i], order[nearest] = order[nearest], order[i]
	}
	t.steps += t.n * t.n
	return order
}

// rotate opens the cycle where closing it costs least.
func (t *tourFinder) rotate(order []int) {
	extra := func(i int) float64 {
		arc := order[(i+t.n-1)%t.n]*t.n + order[i]
		return t.closing[arc] - t.hop[arc]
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
// stretch of the tour, or swaps two stretches that follow one another.
func (t *tourFinder) improve(order []int) bool {
	n, least := t.n, t.length(order)*1e-9
	// arc prices the way from a stop to the one at position to, where n is the start.
	arc := func(from, to int) float64 {
		if to == n {
			return t.closing[order[from]*n+order[0]]
		}
		return t.hop[order[from]*n+order[to]]
	}
	for i := 1; i < n; i++ {
		t.steps += (n - i) * (n - i + 4)
		turning := 0.0 // what reversing the inside of order[i:j] adds
		for j := i + 1; j <= n; j++ {
			broken := arc(i-1, i) + arc(j-1, j)
			if broken-(arc(i-1, j-1)+arc(i, j)+turning) > least {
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
				turning += arc(j, j-1) - arc(j-1, j)
			}
		}
	}
	return false
}
