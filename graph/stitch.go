package graph

import (
	"cmp"
	"slices"
)

// maxStitched bounds the channels of a job. Where hosts differ, their segments
// cut each other into more channels than either has.
const maxStitched = 2 * maxChannels

// stitcher joins one segment of each host into a channel, again and again,
// until some host has no bandwidth left.
type stitcher struct {
	sites []*site
	left  [][]int64 // of each segment of each host
}

func stitch(sites []*site) []Channel {
	st := stitcher{sites: sites, left: make([][]int64, len(sites))}
	for host, s := range sites {
		st.left[host] = make([]int64, len(s.segments))
		for i, seg := range s.segments {
			st.left[host][i] = seg.rate
		}
	}
	var channels []Channel
	for _, onRails := range []bool{true, false} {
		for first := range sites[0].segments {
			for st.left[0][first] > 0 && len(channels) < maxStitched {
				picks, rate := st.follow(first, onRails)
				if picks == nil {
					break
				}
				channels = append(channels, st.take(picks, rate))
			}
		}
	}
	slices.SortStableFunc(channels, func(a, b Channel) int { return cmp.Compare(b.GBs, a.GBs) })
	return channels
}

// follow picks a segment of each host, starting from one of the first, and
// returns what they all can carry.
func (st *stitcher) follow(first int, onRails bool) (picks []int, rate int64) {
	picks, rate = append(make([]int, 0, len(st.sites)), first), st.left[0][first]
	before := &st.sites[0].segments[first]
	for host := 1; host < len(st.sites); host++ {
		pick := st.next(host, before, rate)
		if pick < 0 || onRails && st.sites[host].segments[pick].in != before.out {
			return nil, 0
		}
		picks, rate, before = append(picks, pick), min(rate, st.left[host][pick]), &st.sites[host].segments[pick]
	}
	return picks, rate
}

// next picks the segment that goes on from the host before. It should be on the
// same rail, lead back to the rail that the channel came from, and fit closely.
func (st *stitcher) next(host int, before *segment, rate int64) int {
	best := -1
	var lowest [4]int64
	for i, left := range st.left[host] {
		if left == 0 {
			continue
		}
		seg := &st.sites[host].segments[i]
		flaws := [4]int64{2: max(0, rate-left), 3: left}
		if seg.in != before.out {
			flaws[0] = 1
		}
		if seg.out != before.in {
			flaws[1] = 1
		}
		if best < 0 || slices.Compare(flaws[:], lowest[:]) < 0 {
			best, lowest = i, flaws
		}
	}
	return best
}

func (st *stitcher) take(picks []int, rate int64) Channel {
	c := Channel{GBs: toGBs(rate), Legs: make([]*Leg, len(picks))}
	for host, pick := range picks {
		st.left[host][pick] -= rate
		following := (host + 1) % len(picks)
		seg := &st.sites[host].segments[pick]
		if c.Legs[host] = seg.leg; seg.out != st.sites[following].segments[picks[following]].in {
			c.RailChanges++
		}
	}
	return c
}
