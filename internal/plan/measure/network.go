package measure

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/plan"
)

const (
	// A round trip counts as this much longer, so that a busy processor is no distance.
	jitter = 500 * time.Microsecond

	// What a clear difference exceeds, in percent.
	farther, faster = 300, 160

	// Past this round trip, a probe is too short to show a rate.
	maxRoundTrip = 2 * time.Millisecond
)

// prober runs rounds of probes, and gives every rank the same results as their scores.
type prober interface {
	// roundTrips measures in microseconds.
	roundTrips(rounds []round) error

	// rates measures in kB/s each way. With inStep, each round waits for the one before.
	rates(rounds []round, inStep bool) error
}

// Network is what a measurement found. The zero value is a flat network. Figures are
// rounded to powers of two, so that most reruns get the same ones.
type Network struct {
	// Locations is by host, as in [plan.FabricHost], or nil if there are no groups.
	Locations []string
	Uplinks   map[string]plan.Rate

	// Slow has the MB/s of each slow host, and TypicalMBs that of the others if there is any.
	Slow       map[int]uint32
	TypicalMBs uint32
}

// Flat reports whether nothing was found.
func (n Network) Flat() bool { return n.Locations == nil && len(n.Slow) == 0 }

// Host is what a host says of itself.
type Host struct {
	ID          uint64
	All, Probed []plan.Port
}

func claimedMBs(ports []plan.Port) (sum int64) {
	for _, port := range ports {
		sum += int64(port.MBs)
	}
	return max(sum, 1)
}

// Fabric returns the network as the planner takes it. Where the ports' own speeds account
// for the slow hosts it leaves them, since they are exact and the same in every run.
func (n Network) Fabric(hosts []Host) plan.Fabric {
	var claims []int64
	for host, h := range hosts {
		if n.Slow[host] == 0 {
			claims = append(claims, claimedMBs(h.Probed))
		}
	}
	usual, known := median(claims), true
	for host, mbs := range n.Slow {
		known = known && claimedMBs(hosts[host].Probed)*int64(n.TypicalMBs/mbs) < 2*usual
	}
	f := plan.Fabric{Hosts: map[uint64]plan.FabricHost{}, Uplinks: n.Uplinks}
	for host, h := range hosts {
		var place plan.FabricHost
		if n.Locations != nil {
			place.Location = n.Locations[host]
		}
		if !known { // the ports that were not probed are taken to be alike
			mbs := int64(cmp.Or(n.Slow[host], n.TypicalMBs))
			place.MBs = uint32(min(mbs*min(claimedMBs(h.All)*100/claimedMBs(h.Probed), 100*plan.MaxPorts)/100, math.MaxInt32))
		}
		f.Hosts[h.ID] = place
	}
	return f
}

// nearness turns a round trip in microseconds into a score, and roundTrip turns it back.
func nearness(micros int64) int64 { return 1e9 / (micros + jitter.Microseconds()) }
func roundTrip(score int64) time.Duration {
	return time.Duration(1e9/max(score, 1))*time.Microsecond - jitter
}

// infer finds the sites by round trips, and then the racks and slow hosts of each by rates.
func infer(hosts int, p prober) (Network, error) {
	distance := search{hosts: hosts, parts: [][]int{eachAlone(hosts)}, percent: farther, probe: func(rounds []round) error {
		err := p.roundTrips(rounds)
		for _, r := range rounds {
			for i := range r {
				r[i].score = nearness(r[i].score)
			}
		}
		return err
	}}
	near, err := distance.run()
	if err != nil {
		return Network{}, err
	}
	sites := near.groups
	for host := range near.slow {
		sites[host] = hosts + host
	}
	parts := sites.renumber().members()
	var n Network
	if len(parts) > 1 {
		n.addLevel("site", sites, latencies(distance.rounds, sites))
	}
	if inside, _ := sites.scores(slices.Concat(distance.rounds...)); len(inside) == 0 || roundTrip(slices.Max(inside)) > maxRoundTrip {
		return n, nil
	}

	// Between sites, to wait for each round would take longer than the rounds do.
	speed := search{hosts: hosts, parts: parts, percent: faster, against: 1, probe: func(rounds []round) error {
		return p.rates(rounds, len(parts) == 1)
	}}
	fast, err := speed.run()
	if err != nil {
		return Network{}, err
	}
	if len(fast.groups.members()) > len(parts) {
		n.addLevel("rack", fast.groups, uplinkRates(speed.rounds, fast.groups))
	}
	if len(fast.slow) > 0 {
		n.TypicalMBs = max(2, roundMBs(fast.typical))
		n.Slow = map[int]uint32{}
		for host, score := range fast.slow {
			n.Slow[host] = min(roundMBs(score), n.TypicalMBs/2)
		}
	}
	return n, nil
}

// addLevel adds a part to each host's location.
func (n *Network) addLevel(word string, g groups, uplinks []plan.Rate) {
	if n.Locations == nil {
		n.Locations = make([]string, len(g))
		n.Uplinks = map[string]plan.Rate{}
	} else {
		word = "." + word
	}
	for host, group := range g {
		n.Locations[host] += fmt.Sprint(word, group)
		n.Uplinks[n.Locations[host]] = uplinks[group]
	}
}

// latencies gives each site half of its usual round trip to the others.
func latencies(rounds []round, sites groups) []plan.Rate {
	scores := make([][]int64, slices.Max(sites)+1)
	for _, p := range slices.Concat(rounds...) {
		if a, b := sites[p.a], sites[p.b]; a != b {
			scores[a], scores[b] = append(scores[a], p.score), append(scores[b], p.score)
		}
	}
	uplinks := make([]plan.Rate, len(scores))
	for site := range uplinks {
		uplinks[site].Latency = time.Duration(nearestPowerOfTwo(roundTrip(median(scores[site])).Microseconds()/2)) * time.Microsecond
	}
	return uplinks
}

// uplinkRates gives each rack what its probes to others carried together, in a usual round.
func uplinkRates(rounds []round, racks groups) []plan.Rate {
	totals := make([][]int64, slices.Max(racks)+1)
	for _, r := range rounds {
		sums := map[int]int64{}
		for _, p := range r {
			if a, b := racks[p.a], racks[p.b]; a != b {
				sums[a] += p.score
				sums[b] += p.score
			}
		}
		for rack, sum := range sums {
			totals[rack] = append(totals[rack], sum)
		}
	}
	uplinks := make([]plan.Rate, len(totals))
	for rack, sums := range totals {
		if len(sums) > 0 { // or else it is a whole site
			uplinks[rack].MBs = roundMBs(median(sums))
		}
	}
	return uplinks
}

func roundMBs(kBs int64) uint32 { return uint32(min(nearestPowerOfTwo(kBs/1000), math.MaxInt32)) }

func nearestPowerOfTwo(x int64) int64 { return 1 << (bits.Len64(uint64(max(x, 1)*181/128)) - 1) }
