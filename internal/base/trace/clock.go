package trace

import (
	"slices"
	"time"
)

// clockSamples bounds the collectives that are kept for each host.
const clockSamples = 2000

type span struct{ start, end time.Time }

// clocks holds when each host saw some collectives, by its own clock.
type clocks map[string]map[callID]span

func (c clocks) add(host string, id callID, s span) {
	if c[host] == nil {
		c[host] = map[callID]span{}
	}
	if len(c[host]) < clockSamples {
		c[host][id] = s
	}
}

// shifts lines the other hosts up with the reference. It moves only a host whose
// clock is provably off: by it, one rank left a collective before another arrived.
func (c clocks) shifts(reference string) map[string]time.Duration {
	shifts := map[string]time.Duration{}
	for host, seen := range c {
		var gaps []time.Duration
		impossible := false
		for id, theirs := range seen {
			if ours, ok := c[reference][id]; ok {
				gaps = append(gaps, ours.end.Sub(theirs.end))
				impossible = impossible || ours.end.Before(theirs.start) || theirs.end.Before(ours.start)
			}
		}
		if impossible {
			slices.Sort(gaps)
			shifts[host] = gaps[len(gaps)/2]
		}
	}
	return shifts
}
