package socket

import "time"

const (
	// A segment's pieces should end together. A spread under maxSpread says
	// nothing about the rails, and lets the shares drift back to the nominal ones.
	maxSpread = 100 * time.Microsecond
	drift     = 1.0 / 256

	// The gain starts high, to find the rails' speeds within a few segments, and
	// falls, so that one delayed packet changes little.
	firstGain = 0.6
	lastGain  = 0.06
	gainDecay = 0.88

	// minShare keeps enough on a slow rail to notice when it recovers.
	minShare = 1.0 / 256
)

// balancer runs at the receiver. It times each rail's part of a striped
// segment, and tells the sender to move load from the late rails to the early.
type balancer struct {
	rails   []railTiming
	gain    float64
	start   time.Time // of the segment being timed; zero if there is none
	changed bool
}

type railTiming struct {
	gbs            float64 // nominal
	nominal, share float64 // fractions of the whole
	bytes          uint32
	took           time.Duration
}

func newBalancer(rails []*rail) balancer {
	b := balancer{gain: firstGain}
	for _, r := range rails {
		b.rails = append(b.rails, railTiming{gbs: r.gbs, nominal: r.share, share: r.share})
	}
	return b
}

func (b *balancer) begin(span uint32) {
	if len(b.rails) > 1 && span >= stripeMin {
		b.start = time.Now()
	}
}

func (b *balancer) arrived(rail int, bytes uint32) {
	if !b.start.IsZero() {
		b.rails[rail].bytes += bytes
		b.rails[rail].took = time.Since(b.start)
	}
}

func (b *balancer) end() {
	if !b.start.IsZero() {
		b.start = time.Time{}
		b.adjust()
	}
}

func (b *balancer) adjust() {
	latest, earliest := &b.rails[0], &b.rails[0]
	var mean float64
	for i := range b.rails {
		r := &b.rails[i]
		mean += float64(r.took) / float64(len(b.rails))
		if r.took > latest.took {
			latest = r
		}
		if r.took < earliest.took {
			earliest = r
		}
	}
	longest := float64(latest.took)
	// Bytes a nanosecond are GB/s.
	slow := latest.took-earliest.took > maxSpread && float64(latest.bytes)/longest < latest.gbs
	var total float64
	for i := range b.rails {
		r := &b.rails[i]
		if slow {
			r.share *= 1 + b.gain*(mean-float64(r.took))/longest
		} else {
			r.share += drift * (r.nominal - r.share)
		}
		r.share = max(r.share, minShare)
		total += r.share
		r.bytes = 0
		r.took = 0
	}
	for i := range b.rails {
		b.rails[i].share /= total
	}
	if slow {
		b.gain = max(lastGain, b.gain*gainDecay)
	}
	b.changed = true
}

func (b *balancer) addShares(cs *controlStream) {
	if b.changed {
		b.changed = false
		for i, r := range b.rails {
			cs.add(controlShare, byte(i), uint64(r.share*shareScale))
		}
	}
}
