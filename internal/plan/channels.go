package plan

import (
	"cmp"
	"slices"
)

const (
	// MaxChannels bounds the channels of a job.
	MaxChannels = 16

	// busyRanks is how many ranks of a host share the work of its ports, if it has fewer ports.
	busyRanks = 8

	// maxShares bounds the sum of the shares, since a tile is cut into that many parts.
	maxShares = 32
)

// channel is one of the rings or trees that run side by side between hosts. On each
// host one rank, its owner, sends and receives for it.
type channel struct {
	rails rails
	share int64 // of the data, as a weight
}

// planChannels spreads the rails that some rank is near over channels, in proportion
// to their speeds. An owner drives all its connections from one thread, so there are
// no more channels than the largest host has ranks: a rank that gets several rails
// gets one channel, which the transport stripes.
func planChannels(largest []int, byRank, distinct []*access) []channel {
	bundles := bundleRails(distinct)
	var channels []channel
	var owners []int
	for i, owner := range chooseOwners(bundles, largest, byRank) {
		if !slices.Contains(owners, owner) {
			owners = append(owners, owner)
		}
		at := slices.Index(owners, owner) % MaxChannels
		if at == len(channels) {
			channels = append(channels, channel{})
		}
		channels[at].rails |= bundles[i].rails
		channels[at].share += bundles[i].share
	}
	channels = roundShares(channels)
	var sum int
	for _, c := range channels {
		sum += int(c.share)
	}
	return slices.Repeat(channels, max(1, min(min(len(largest), busyRanks)/len(channels), maxShares/sum)))
}

// portShares sums the shares of the channels, leaving out those that repeat another.
func portShares(channels []channel) (sum int) {
	for i, c := range channels {
		if !slices.Contains(channels[:i], c) {
			sum += int(c.share)
		}
	}
	return sum
}

// roundShares makes the shares small numbers. It deals them out one by one, each to the
// channel that would finish first, and stops once they waste less than 2% of the total
// speed. A channel that is too slow to get any is left out.
func roundShares(channels []channel) []channel {
	var total int64
	for _, c := range channels {
		total += c.share
	}
	shares := make([]int64, len(channels))
	var best []int64
	var bestMBs int64
	for dealt := int64(1); dealt <= maxShares && 100*bestMBs < 98*total; dealt++ {
		next := 0
		for i, c := range channels {
			if (shares[i]+1)*channels[next].share < (shares[next]+1)*c.share {
				next = i
			}
		}
		shares[next]++
		// The channel that got the last share finishes last, and so sets the speed.
		if mbs := dealt * channels[next].share / shares[next]; mbs > bestMBs {
			best, bestMBs = slices.Clone(shares), mbs
		}
	}
	var kept []channel
	for i, share := range best {
		if share > 0 {
			kept = append(kept, channel{channels[i].rails, share})
		}
	}
	return kept
}

// bundleRails makes a channel of each rail in use, at the speed of its slowest port.
// Rails whose speeds are in doubt stay together where no rank tells them apart, since
// a transport that stripes finds out their real speeds.
func bundleRails(distinct []*access) []channel {
	var used, doubtful rails
	var mbs [MaxPorts]int64
	for _, a := range distinct {
		used |= a.near
		for i, port := range a.ports {
			rail := a.railOf[i]
			mbs[rail] = min(cmp.Or(mbs[rail], int64(port.MBs)), int64(port.MBs))
			if !port.trusted() {
				doubtful |= 1 << rail
			}
		}
	}
	if used == 0 {
		return []channel{{share: 1}}
	}
	var channels []channel
	for first := range used.all() {
		c := channel{rails: 1 << first}
		if used&c.rails == 0 {
			continue
		}
		if doubtful&c.rails != 0 {
			c.rails = doubtful & used
			for _, a := range distinct {
				if a.nearest&(1<<first) != 0 {
					c.rails &= a.nearest
				} else {
					c.rails &^= a.nearest
				}
			}
		}
		used &^= c.rails
		for rail := range c.rails.all() {
			c.share += max(mbs[rail], 1)
		}
		channels = append(channels, c)
	}
	return channels
}

// chooseOwners gives each channel to a rank of a host: one that may use its rails, and
// of those the one with the least to do, and then one that is beside them.
func chooseOwners(channels []channel, onHost []int, byRank []*access) []int {
	owners := make([]int, len(channels))
	load := make([]int64, len(onHost))
	for i, c := range channels {
		misses := func(set rails) int {
			if set&c.rails == 0 {
				return 1
			}
			return 0
		}
		for local, rank := range onHost {
			a, best := byRank[rank], byRank[onHost[owners[i]]]
			if cmp.Or(
				misses(a.has)-misses(best.has), misses(a.near)-misses(best.near),
				cmp.Compare(load[local], load[owners[i]]), misses(a.nearest)-misses(best.nearest),
			) < 0 {
				owners[i] = local
			}
		}
		load[owners[i]] += c.share
	}
	return owners
}
