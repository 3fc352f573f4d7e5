package measure

import (
	"math/bits"
	"slices"
)

// sample is one probe between two hosts, which a leads.
type sample struct {
	a, b  int
	score int64 // more is better, and noise only lowers it
}

// round is probes that run at the same time, each host in one at most. They share the
// links between racks as a collective would, so an oversubscribed link shows too.
type round []sample

const (
	// randomRounds end the first batch, for racks that no power of two lines up with.
	randomRounds = 3

	// choices bounds the partners that a host picks from, to keep pairing linear.
	choices = 32
)

// firstRounds pairs each host with its neighbours, and with those a power of two away.
// That joins up racks of any size whose hosts are numbered in blocks.
func (s *search) firstRounds() (rounds []round) {
	largest := len(slices.MaxFunc(s.parts, func(a, b []int) int { return len(a) - len(b) }))
	add := func(partner func(i, n int) int) {
		var r round
		for _, part := range s.parts {
			var left []int
			for i, host := range part {
				if j := partner(i, len(part)); j >= len(part) || j == i || partner(j, len(part)) != i {
					left = append(left, host)
				} else if i < j {
					r = append(r, sample{a: host, b: part[j]})
				}
			}
			r = append(r, s.pairUp([][]int{left}, nil)...)
		}
		rounds = append(rounds, r)
	}
	for bit := range bits.Len(uint(largest - 1)) {
		add(func(i, _ int) int { return i ^ 1<<bit })
	}
	add(func(i, n int) int { return ((i + 1) ^ 1 + n - 1) % n })
	met := count(rounds, eachAlone(s.hosts))
	for range randomRounds {
		rounds = append(rounds, s.pairUp(s.parts, met))
	}
	return rounds
}

// checkingRounds puts a guess to the test. Rounds inside the groups come between those
// across them, so that a load which comes and goes cannot pass for a slow link.
func (s *search) checkingRounds(g groups) (rounds []round) {
	met := count(s.rounds, g)
	for i := range batchRounds {
		if i%3 == 1 {
			rounds = append(rounds, s.mostlyInside(met))
		} else {
			rounds = append(rounds, s.pairUp(s.parts, met))
		}
	}
	return rounds
}

// mostlyInside pairs hosts inside their groups. Half of a large group keep its uplink
// busy meanwhile, or a host that is in the wrong one would find it idle and fast.
func (s *search) mostlyInside(t *tally) round {
	const large = 8
	lists := t.members()
	staying := make([]bool, s.hosts)
	for i, list := range lists {
		if len(list) >= large {
			s.shuffle(list)
			lists[i] = list[:len(list)/4*2]
		}
		for _, host := range lists[i] {
			staying[host] = true
		}
	}
	r := s.pairUp(lists, nil)
	for _, part := range s.parts {
		others := slices.DeleteFunc(slices.Clone(part), func(host int) bool { return staying[host] })
		r = append(r, s.pairUp([][]int{others}, t)...)
	}
	return r
}

func (s *search) shuffle(list []int) {
	s.random.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
}

// tally counts the probes between each two groups.
type tally struct {
	groups
	sizes []int
	met   map[[2]int]int
}

func count(rounds []round, g groups) *tally {
	t := &tally{g, make([]int, len(g)), map[[2]int]int{}}
	for _, group := range g {
		t.sizes[group]++
	}
	for _, r := range rounds {
		for _, p := range r {
			t.met[g.between(p.a, p.b)]++
		}
	}
	return t
}

// pairUp pairs the hosts of each list in a random order, the same on every rank. With
// a tally, it prefers those of the groups that have met least.
func (s *search) pairUp(lists [][]int, t *tally) (r round) {
	for _, list := range lists {
		list = slices.Clone(list)
		s.shuffle(list)
		if t != nil { // the smallest groups have most to learn, so they pick first
			const small = 4
			slices.SortStableFunc(list, func(a, b int) int { return min(t.sizes[t.groups[a]], small) - min(t.sizes[t.groups[b]], small) })
		}
		for ; len(list) > 1; list = list[2:] {
			if t != nil {
				at := 1 + t.pick(list[0], list[1:min(len(list), 1+choices)])
				list[1], list[at] = list[at], list[1]
			}
			r = append(r, sample{a: list[0], b: list[1]})
		}
	}
	return r
}

// pick returns the index of a host's partner: one of another group, if there is any.
func (t *tally) pick(host int, others []int) int {
	best, fewest := 0, -1
	for i, other := range others {
		if met := t.met[t.between(host, other)]; t.groups[host] != t.groups[other] && (fewest < 0 || met < fewest) {
			best, fewest = i, met
		}
		if fewest == 0 {
			break
		}
	}
	t.met[t.between(host, others[best])]++
	return best
}
