package measure

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
)

// groups gives each host its group. Groups are numbered as they are met.
type groups []int

func eachAlone(hosts int) groups {
	g := make(groups, hosts)
	for host := range g {
		g[host] = host
	}
	return g
}

// renumber numbers the groups as they are met, and returns g.
func (g groups) renumber() groups {
	numbers := map[int]int{}
	for host, group := range g {
		if _, known := numbers[group]; !known {
			numbers[group] = len(numbers)
		}
		g[host] = numbers[group]
	}
	return g
}

func (g groups) members() [][]int {
	lists := make([][]int, slices.Max(g)+1)
	for host, group := range g {
		lists[group] = append(lists[group], host)
	}
	return lists
}

// census counts the groups of several hosts, and those of one.
func (g groups) census() (several, lone int) {
	for _, list := range g.members() {
		if len(list) > 1 {
			several++
		} else {
			lone++
		}
	}
	return several, lone
}

// between names the two hosts' groups, whichever comes first.
func (g groups) between(a, b int) [2]int { return [2]int{min(g[a], g[b]), max(g[a], g[b])} }

// scores sorts samples into those inside a group and those across two.
func (g groups) scores(samples []sample) (inside, across []int64) {
	for _, p := range samples {
		if g[p.a] == g[p.b] {
			inside = append(inside, p.score)
		} else {
			across = append(across, p.score)
		}
	}
	return inside, across
}

// cluster groups the hosts by vote. A sample that reaches the threshold has two votes for
// its hosts' being together, and any other has some against. One short round trip is proof,
// so none need count against it. One high rate is not: a shared link is fast while idle.
func cluster(hosts int, samples []sample, threshold int64, against int) groups {
	votes := make([][]vote, hosts)
	for _, p := range samples {
		weight := -against
		if p.score >= threshold {
			weight = 2
		}
		votes[p.a] = append(votes[p.a], vote{p.b, weight})
		votes[p.b] = append(votes[p.b], vote{p.a, weight})
	}
	const maxPasses = 64
	g := eachAlone(hosts)
	for range maxPasses {
		if !g.moveHosts(votes) && !g.mergeGroups(votes) {
			break
		}
	}
	return g.renumber()
}

// vote is for or against a host's being in one group with another.
type vote struct{ host, weight int }

// moveHosts moves each host to the group that has most votes for it, or out of one
// that is against it, and reports whether any moved.
func (g groups) moveHosts(votes [][]vote) (moved bool) {
	g.renumber()
	sums := make([]int, 2*len(g))
	for host, own := range votes {
		for _, v := range own {
			sums[g[v.host]] += v.weight
		}
		best := g[host]
		if sums[best] < 0 {
			best = len(g) + host
		}
		for _, v := range own {
			if sums[g[v.host]] > sums[best] {
				best = g[v.host]
			}
		}
		for _, v := range own {
			sums[g[v.host]] = 0
		}
		moved = moved || best != g[host]
		g[host] = best
	}
	return moved
}

// mergeGroups merges groups two by two, those with most votes first, and reports whether any did.
func (g groups) mergeGroups(votes [][]vote) bool {
	sums := map[[2]int]int{}
	for host, own := range votes {
		for _, v := range own {
			if g[host] < g[v.host] {
				sums[g.between(host, v.host)] += v.weight
			}
		}
	}
	maps.DeleteFunc(sums, func(_ [2]int, sum int) bool { return sum <= 0 })
	into, taken := eachAlone(len(g)), make([]bool, len(g))
	for _, two := range slices.SortedFunc(maps.Keys(sums), func(x, y [2]int) int {
		return cmp.Or(sums[y]-sums[x], x[0]-y[0], x[1]-y[1])
	}) {
		if !taken[two[0]] && !taken[two[1]] {
			taken[two[0]], taken[two[1]] = true, true
			into[two[1]] = two[0]
		}
	}
	for host := range g {
		g[host] = into[g[host]]
	}
	return len(sums) > 0
}

// split cuts sorted scores where the two sides differ most, on a logarithmic scale (Otsu's
// method). It is all integers, so that ranks on different processors agree.
func split(sorted []int64) (low, high []int64) {
	if len(sorted) == 0 {
		return nil, nil
	}
	floor := sorted[len(sorted)-1]/32 + 1 // or a few stalls would outweigh the rest
	var total, sum, widest int64
	for _, score := range sorted {
		total += log(max(score, floor))
	}
	at := 0
	for i, score := range sorted[:len(sorted)-1] {
		sum += log(max(score, floor))
		below, above := int64(i+1), int64(len(sorted)-i-1)
		gap := (total-sum)/above - sum/below
		if spread := gap * gap * below * above; spread > widest {
			at, widest = i+1, spread
		}
	}
	return sorted[:at], sorted[at:]
}

// log is about 32 log₂ x, plus a constant.
func log(x int64) int64 {
	length := bits.Len64(uint64(x))
	return int64(32*length) + x<<5>>(length-1)
}

// quartile returns the score that has about q quarters of the others below it, or 0 for none.
func quartile(scores []int64, q int) int64 {
	if len(scores) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(scores))[len(scores)*q/4]
}

func median(scores []int64) int64 { return quartile(scores, 2) }
