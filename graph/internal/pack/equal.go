package pack

import (
	"cmp"
	"math"
	"slices"
	"sort"
)

// target is a number of equal channels and the rate that each might reach.
type target struct {
	count int
	rate  int64
}

func (t target) total() int64 { return int64(t.count) * t.rate }

// equalChannels returns the best equal channels that it finds, or best if it
// finds none better. Targets are tried from the most promising, briefly at
// first, since some look possible and are not.
func (s *solver) equalChannels(l limit, best []Channel, steps int) []Channel {
	s.steps = steps
	targets := s.targets(l)
	for _, sweeps := range []int{6, 60, 600} {
		share := s.steps / 2
		for _, t := range targets {
			if t.total() <= totalRate(best) || best != nil && s.steps <= share {
				break
			}
			if found := s.negotiate(t, sweeps); totalRate(found) > totalRate(best) || best == nil {
				best = found
			}
		}
	}
	s.polish(best)
	return best
}

// targets gives each count the highest rate at which that many whole channels
// are within the limit.
func (s *solver) targets(l limit) []target {
	var targets []target
	for count := 1; count <= s.MaxChannels; count++ {
		if s.Exactly && count != s.MaxChannels {
			continue
		}
		rate := sort.Search(int(l.total*(1+1e-9))/count, func(below int) bool {
			worth := 0.0
			for _, link := range s.used {
				if l.prices[link] > 0 {
					worth += float64(l.prices[link] * float64(s.room(link, int64(below)+1)))
				}
			}
			return worth < float64(count)*l.cheapest*(1-1e-9)
		})
		targets = append(targets, target{count, max(1, int64(rate))})
	}
	slices.SortStableFunc(targets, func(a, b target) int { return cmp.Compare(b.total(), a.total()) })
	return targets
}

// room is the weight that a link takes from channels of one rate.
func (s *solver) room(link int, rate int64) int64 {
	return s.Capacity[link] * Full / rate / s.grain[link] * s.grain[link]
}

// negotiate routes by negotiated congestion (PathFinder): each channel in turn
// takes its cheapest order, and a link's price rises while it is over capacity.
// The channels come back with the rate at which they do fit.
func (s *solver) negotiate(t target, sweeps int) []Channel {
	const perPenalty = 0.002
	const noise = 0.01 / Full // overfilling a link costs about 1/Full
	const fading = 0.97       // of a link's history, in each sweep
	// With many channels each causes less of an overload, so history grows more slowly.
	rise := 12.0 / Full / float64(t.count)
	links := len(s.Capacity)
	room, load := make([]int64, links), make([]int64, links)
	history, prices := make([]float64, links), make([]float64, links)
	for _, link := range s.used {
		room[link] = s.room(link, t.rate)
	}
	channels := make([]Channel, t.count)
	var best []Channel
	for sweep := 0; sweep < sweeps && (sweep == 0 || s.steps > 0); sweep++ {
		for i := range channels {
			if sweep > 0 {
				s.charge(load, channels[i], -1)
			}
			for _, link := range s.used {
				prices[link] = history[link]
				if sweep > 0 {
					prices[link] += float64(s.jitter() * noise)
				}
				if wanted := load[link] + max(Full, s.grain[link]); wanted > room[link] {
					// The further over, the more it would slow every channel.
					prices[link] += min(float64(wanted)*float64(t.rate)/float64(s.Capacity[link]*Full), 1000) / Full
				}
			}
			channels[i] = s.cheapest(prices, perPenalty)
			s.charge(load, channels[i], 1)
		}
		rate := s.fittingRate(load)
		if best == nil || rate > best[0].Rate {
			best = slices.Clone(channels)
			for i := range best {
				best[i].Rate = rate
			}
		}
		if rate >= t.rate {
			break
		}
		for _, link := range s.used {
			history[link] = float64(history[link] * fading)
			if load[link] > room[link] {
				history[link] += float64((0.1 + s.jitter()) * rise)
			}
		}
	}
	return best
}

// jitter returns a repeatable random number from 0 to 1, to break ties and cycles.
func (s *solver) jitter() float64 {
	s.seed = s.seed*6364136223846793005 + 1442695040888963407
	return float64(float64(s.seed>>40) / (1 << 24))
}

// fittingRate is the highest rate at which no link is over capacity.
func (s *solver) fittingRate(load []int64) int64 {
	rate := int64(math.MaxInt64)
	for _, link := range s.used {
		if load[link] > 0 {
			rate = min(rate, s.Capacity[link]*Full/load[link])
		}
	}
	return rate
}

// polish moves each channel to the order of lowest penalty that still fits.
func (s *solver) polish(channels []Channel) {
	load := make([]int64, len(s.Capacity))
	prices := make([]float64, len(s.Capacity))
	for _, c := range channels {
		s.charge(load, c, 1)
	}
	for i, old := range channels {
		s.charge(load, old, -1)
		for _, link := range s.used {
			prices[link] = 0
			if load[link]+max(Full, s.grain[link]) > s.room(link, max(old.Rate, 1)) {
				prices[link] = 1e6
			}
		}
		moved := s.cheapest(prices, 1)
		moved.Rate = old.Rate
		s.charge(load, moved, 1)
		if s.fittingRate(load) >= old.Rate && s.penalty(moved) < s.penalty(old) {
			channels[i] = moved
		} else {
			s.charge(load, moved, -1)
			s.charge(load, old, 1)
		}
	}
}
