package graph

import (
	"cmp"
	"slices"
)

// maxJobChannels bounds the channels of a job. Where hosts differ, their legs
// cut each other into more channels than either has.
const maxJobChannels = 2 * maxChannels

// joinHosts makes channels of one leg from each host, until some host has no
// bandwidth left. Those that keep to one rail are made first.
func joinHosts(classes []*hostClass) (channels []Channel) {
	left := make([][]ratedLeg, len(classes)) // copies, whose rates run down
	for host, h := range classes {
		left[host] = slices.Clone(h.legs)
	}
	for _, sameRail := range []bool{true, false} {
		for i := range left[0] {
			for left[0][i].rate > 0 && len(channels) < maxJobChannels {
				picked, rate := follow(&left[0][i], left[1:], sameRail)
				if picked == nil {
					break
				}
				c := Channel{GBs: toGBs(rate), Legs: make([]*Leg, len(picked))}
				for host, leg := range picked {
					leg.rate -= rate
					c.Legs[host] = leg.Leg
					c.RailChanges += railChange(leg, picked[(host+1)%len(picked)])
				}
				channels = append(channels, c)
			}
		}
	}
	slices.SortStableFunc(channels, func(a, b Channel) int { return cmp.Compare(b.GBs, a.GBs) })
	return channels
}

// follow continues from a leg through the other hosts, and returns the rate that
// all the legs can carry.
func follow(first *ratedLeg, hosts [][]ratedLeg, sameRail bool) (picked []*ratedLeg, rate int64) {
	picked = append(make([]*ratedLeg, 0, 1+len(hosts)), first)
	rate = first.rate
	for _, legs := range hosts {
		before := picked[len(picked)-1]
		var best *ratedLeg
		for i := range legs {
			if leg := &legs[i]; leg.rate > 0 && (best == nil || cmp.Or(
				railChange(before, leg)-railChange(before, best),       // stay on the rail,
				railChange(leg, before)-railChange(best, before),       // lead back to the one before,
				cmp.Compare(min(rate, best.rate), min(rate, leg.rate)), // keep the rate,
				cmp.Compare(leg.rate, best.rate)) < 0) {                // and leave the least unused
				best = leg
			}
		}
		if best == nil || sameRail && railChange(before, best) > 0 {
			return nil, 0
		}
		picked = append(picked, best)
		rate = min(rate, best.rate)
	}
	return picked, rate
}

// railChange is 1 if the hop from a to b joins different rails, and otherwise 0.
func railChange(a, b *ratedLeg) int {
	if a.outRail != b.inRail {
		return 1
	}
	return 0
}
