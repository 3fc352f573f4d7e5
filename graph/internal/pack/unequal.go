package pack

import (
	"cmp"
	"math"
	"slices"
)

// maxRows bounds the linear program, whose basis takes the square of it.
const maxRows = 1200

// simplex maximises the sum of the rates, with a row for each link. There is a
// column for each order, and it generates the useful ones as it goes.
type simplex struct {
	*solver
	inverse [][]float64 // of the basis
	basis   []int       // the column in each row, or -1 for a link's slack
	value   []float64   // of that variable
	duals   []float64   // what a unit of weight costs on each link
	columns []Channel
}

// unequalChannels starts from some channels, and stops early at a known bound.
// It also returns the prices that prove the answer best, if it got that far.
func (s *solver) unequalChannels(start []Channel, bound float64) (channels []Channel, duals []float64) {
	if len(s.used) > maxRows {
		return nil, nil
	}
	s.steps = lpSteps
	lp := s.newSimplex(start)
	if lp.optimise(bound, true) {
		duals = lp.duals
	}
	channels = lp.solution()
	// Giving up the slowest a few at a time lets the others take over their share.
	for len(channels) > s.MaxChannels {
		s.steps = lpSteps
		lp = s.newSimplex(channels[:max(s.MaxChannels, len(channels)*7/8)])
		lp.optimise(bound, false)
		channels = lp.solution()
	}
	return s.fit(channels), duals
}

func (s *solver) newSimplex(columns []Channel) *simplex {
	rows := len(s.used)
	lp := &simplex{solver: s, columns: slices.Clone(columns), duals: make([]float64, len(s.Capacity))}
	for row, link := range s.used {
		lp.inverse = append(lp.inverse, make([]float64, rows))
		lp.inverse[row][row] = 1
		lp.basis = append(lp.basis, -1)
		// Perturbing the capacities avoids degenerate pivots, on which it could cycle.
		lp.value = append(lp.value, float64(s.Capacity[link]*Full)+float64(s.jitter()*1e-3))
	}
	return lp
}

// optimise reports whether it proved that no order can raise the total.
func (lp *simplex) optimise(bound float64, generate bool) bool {
	const epsilon = 1e-8
	load := make([]int64, len(lp.Capacity))
	for lp.steps > 0 && lp.total() < bound {
		clear(load)
		slack := slices.MinFunc(lp.used, func(a, b int) int { return cmp.Compare(lp.duals[a], lp.duals[b]) })
		if lp.duals[slack] < -epsilon {
			load[slack] = 1
			lp.pivot(-1, load, -lp.duals[slack])
			continue
		}
		for _, link := range lp.used {
			lp.duals[link] = max(lp.duals[link], 0)
		}
		column := -1
		gain := epsilon
		for i, c := range lp.columns {
			if g := 1 - lp.cost(c, lp.duals); g > gain {
				column = i
				gain = g
			}
		}
		lp.steps -= len(lp.columns) * len(lp.Hop) * 4
		if generate {
			c := lp.cheapest(lp.duals, 1e-9)
			if g := 1 - lp.cost(c, lp.duals); g > gain+epsilon {
				column = len(lp.columns)
				gain = g
				lp.columns = append(lp.columns, c)
			}
		}
		if column < 0 {
			return true
		}
		lp.charge(load, lp.columns[column], 1)
		lp.pivot(column, load, gain)
	}
	return false
}

// pivot brings in a column that has the given load and raises the total by gain a unit.
func (lp *simplex) pivot(column int, load []int64, gain float64) {
	rows := len(lp.used)
	direction := make([]float64, rows)
	for j, link := range lp.used {
		if load[link] != 0 {
			for row := range rows {
				direction[row] += float64(lp.inverse[row][j] * float64(load[link]))
			}
			lp.steps -= rows
		}
	}
	leaving := -1
	step := math.Inf(1)
	for row, d := range direction {
		if d > 1e-7 && lp.value[row]/d < step {
			leaving = row
			step = lp.value[row] / d
		}
	}
	if leaving < 0 { // rounding has spoilt the basis; what it holds is still checked by fit
		lp.steps = 0
		return
	}
	pivotRow := lp.inverse[leaving]
	for j, link := range lp.used {
		pivotRow[j] /= direction[leaving]
		lp.duals[link] += float64(gain * pivotRow[j])
	}
	for row, d := range direction {
		if row == leaving || math.Abs(d) < 1e-13 {
			continue
		}
		lp.value[row] = max(0, lp.value[row]-float64(d*step))
		target := lp.inverse[row][:len(pivotRow)]
		for j, p := range pivotRow {
			target[j] -= float64(d * p)
		}
		lp.steps -= rows / 3
	}
	lp.basis[leaving] = column
	lp.value[leaving] = step
}

func (lp *simplex) total() (sum float64) {
	for row, column := range lp.basis {
		if column >= 0 {
			sum += lp.value[row]
		}
	}
	return sum
}

// solution returns the channels in the basis, fastest first.
func (lp *simplex) solution() []Channel {
	var channels []Channel
	negligible := max(1, lp.total()*1e-5)
	for row, column := range lp.basis {
		if column >= 0 && lp.value[row] >= negligible {
			c := lp.columns[column]
			c.Rate = int64(lp.value[row] + 0.1)
			channels = append(channels, c)
		}
	}
	slices.SortStableFunc(channels, func(a, b Channel) int { return cmp.Compare(b.Rate, a.Rate) })
	return channels
}

// fit settles the rates in whole numbers: each channel gets its rate if the
// links have room for it, and then whatever room is left.
func (s *solver) fit(channels []Channel) []Channel {
	taken, load := make([]int64, len(s.Capacity)), make([]int64, len(s.Capacity))
	grant := func(c Channel, most int64) int64 {
		clear(load)
		s.charge(load, c, 1)
		for _, link := range s.used {
			if load[link] > 0 {
				most = min(most, (s.Capacity[link]*Full-taken[link])/load[link])
			}
		}
		s.charge(taken, c, most)
		return most
	}
	for i, c := range channels {
		channels[i].Rate = grant(c, c.Rate)
	}
	for i, c := range channels {
		channels[i].Rate += grant(c, math.MaxInt64)
	}
	return slices.DeleteFunc(channels, func(c Channel) bool { return c.Rate == 0 })
}
