package measure

import (
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
)

const (
	batchRounds = 6

	// evidence is how many probes in a row must show a host to be slow.
	evidence = 12
)

// search finds the groups and the slow hosts that one kind of probe shows. It guesses
// from the samples so far, and believes a guess that new rounds bear out. It does no
// I/O and reads no clock, so ranks that get the same scores ask for the same rounds.
type search struct {
	hosts   int
	parts   [][]int             // only hosts of one part are paired
	percent int64               // of a score, that a clearly better one exceeds
	against int                 // see cluster
	probe   func([]round) error // fills in the scores

	rounds []round
	random *rand.Rand
}

// division is what a search found.
type division struct {
	groups  groups        // a slow host is with those that it reaches best
	typical int64         // score inside a group
	slow    map[int]int64 // the best score of each slow host
}

func (s *search) clearlyBelow(low, high int64) bool { return low*s.percent < high*100 }

func (s *search) take(rounds []round) error {
	s.rounds = append(s.rounds, rounds...)
	return s.probe(rounds)
}

func (s *search) run() (division, error) {
	s.random = rand.New(rand.NewPCG(1, 1))
	if err := s.take(s.firstRounds()); err != nil {
		return division{}, err
	}
	batches := max(4, bits.Len(uint(s.hosts-1)))
	limit := len(s.rounds) + (batches+1)*batchRounds
	g, err := s.findGroups(batches)
	if err != nil {
		return division{}, err
	}
	d := division{groups: s.placeLoneHosts(g)}
	for {
		var lacking int
		d.typical, d.slow, lacking = s.slowHosts(g)
		more := make([]round, min(lacking, limit-len(s.rounds)))
		if len(more) == 0 {
			return d, nil
		}
		for i := range more {
			more[i] = s.pairUp(d.groups.members(), nil)
		}
		if err := s.take(more); err != nil {
			return division{}, err
		}
	}
}

// findGroups returns the groups that the last batches bear out, or else the parts.
func (s *search) findGroups(batches int) (groups, error) {
	proof := 2 // batches
	if s.hosts < 8 {
		proof = 3 // a round has few samples
	}
	var before groups
	unchanged := 0 // batches
	for batch := 0; ; batch++ {
		g, last := s.guess(), batch == batches
		unchanged++
		if g == nil || !slices.Equal(g, before) {
			unchanged = 0
		}
		// Many groups cannot all meet, so it is enough that they stop merging.
		if unchanged > 0 && batch >= proof && s.repeats(g, proof) && (last || unchanged >= 3 || s.allHaveMet(g)) {
			return g, nil
		}
		if g == nil || last {
			break
		}
		if err := s.take(s.checkingRounds(g)); err != nil {
			return nil, err
		}
		before = g
	}
	g := make(groups, s.hosts)
	for number, part := range s.parts {
		for _, host := range part {
			g[host] = number
		}
	}
	return g, nil
}

// guess returns the groups that the samples suggest, or nil. Where the widest gap in the
// scores sets apart only some stalls or slow hosts, it looks above that gap too.
func (s *search) guess() (fallback groups) {
	samples := slices.Concat(s.rounds...)
	scores := make([]int64, len(samples))
	for i, p := range samples {
		scores[i] = p.score
	}
	slices.Sort(scores)
	for try := range 2 {
		low, high := split(scores)
		if len(low) == 0 || !s.clearlyBelow(median(low), median(high)) {
			break
		}
		scores = high
		g := cluster(s.hosts, samples, high[0], s.against)
		inside, across := g.scores(samples)
		if len(across) == 0 || !s.clearlyBelow(median(across), median(inside)) {
			continue
		}
		if several, lone := g.census(); several > len(s.parts) {
			return g
		} else if lone > 1 && try == 0 { // they may have yet to meet their neighbours
			fallback = g
		}
	}
	return fallback
}

// repeats reports whether, in every round of the last batches, the probes across groups
// were clearly slower than those inside were in three rounds out of four.
func (s *search) repeats(g groups, batches int) bool {
	var insides, acrosses []int64
	rounds := s.rounds[len(s.rounds)-batches*batchRounds:]
	// Groups that are only partly right can still have the right medians.
	if inside, across := g.scores(slices.Concat(rounds...)); !s.clearlyBelow(quartile(across, 3), quartile(inside, 1)) {
		return false
	}
	for _, r := range rounds {
		inside, across := g.scores(r)
		if len(inside) > 0 {
			insides = append(insides, median(inside))
		}
		if len(across) > 0 {
			acrosses = append(acrosses, median(across))
		}
	}
	return len(acrosses) >= batchRounds && s.clearlyBelow(slices.Max(acrosses), quartile(insides, 1))
}

// allHaveMet reports whether every two groups of a part have had a few probes between them.
func (s *search) allHaveMet(g groups) bool {
	unmet := 0
	for _, part := range s.parts {
		seen := map[int]bool{}
		for _, host := range part {
			seen[g[host]] = true
		}
		unmet += len(seen) * (len(seen) - 1) / 2
	}
	for two, probes := range count(s.rounds, g).met {
		if two[0] != two[1] && probes >= 3 {
			unmet--
		}
	}
	return unmet == 0
}

// placeLoneHosts puts a host that is slow to all others in the first group that it
// reaches about as well as any. Its own link hides which one it is really in.
func (s *search) placeLoneHosts(g groups) groups {
	members := g.members()
	reach := map[int]map[int]int64{} // by lone host and group
	for _, p := range slices.Concat(s.rounds...) {
		for _, ends := range [][2]int{{p.a, p.b}, {p.b, p.a}} {
			host, group := ends[0], g[ends[1]]
			if len(members[g[host]]) > 1 || len(members[group]) == 1 {
				continue
			}
			if reach[host] == nil {
				reach[host] = map[int]int64{}
			}
			reach[host][group] = max(reach[host][group], p.score)
		}
	}
	placed := slices.Clone(g)
	for host, scores := range reach {
		best := slices.Max(slices.Collect(maps.Values(scores)))
		maps.DeleteFunc(scores, func(_ int, score int64) bool { return s.clearlyBelow(score, best) })
		placed[host] = slices.Min(slices.Collect(maps.Keys(scores)))
	}
	return placed.renumber()
}

// slowHosts returns the typical score inside a group, and the hosts whose very best is
// clearly below it and outside the noise. Others may be so after lacking more rounds.
func (s *search) slowHosts(g groups) (typical int64, slow map[int]int64, lacking int) {
	samples, members := slices.Concat(s.rounds...), g.members()
	lone := func(host int) bool { return len(members[g[host]]) == 1 }
	best, probes := make([]int64, s.hosts), make([][]int64, s.hosts)
	for _, p := range samples {
		for _, host := range []int{p.a, p.b} {
			best[host] = max(best[host], p.score)
			if g[p.a] == g[p.b] || lone(host) {
				probes[host] = append(probes[host], p.score)
			}
		}
	}
	var bests, sound []int64
	for host, score := range best {
		if !lone(host) {
			bests = append(bests, score)
		}
	}
	usual := median(bests)
	for _, p := range samples {
		if g[p.a] == g[p.b] && !s.clearlyBelow(min(best[p.a], best[p.b]), usual) {
			sound = append(sound, p.score)
		}
	}
	typical, noise := median(sound), quartile(sound, 1)
	_, across := g.scores(samples)
	finished, uplink := s.allHaveMet(g), median(across)
	slow = map[int]int64{}
	for host, score := range best {
		own := probes[host]
		switch {
		case len(own) == 0 || !s.clearlyBelow(score, typical):
		case lone(host) && !finished && !s.clearlyBelow(score, uplink): // it may not have met its own rack
		case len(own) < evidence:
			lacking = max(lacking, evidence-len(own))
		case !s.clearlyBelow(unsteady(score, own), noise):
			lacking = max(lacking, batchRounds)
		default:
			slow[host] = score
		}
	}
	return typical, slow, lacking
}

// unsteady raises a host's best score by as much as that is above its usual one. A slow link
// gives steady scores, and a busy processor does not.
func unsteady(best int64, scores []int64) int64 {
	return min(best*best/max(median(scores), 1), maxScore)
}
