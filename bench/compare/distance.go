package main

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

// A hypervisor may move a guest's two cores between sharing a cache and not, within
// seconds, which changes some times threefold. So on two cores each run is marked.
type distance string

const (
	near    distance = "near"
	far     distance = "far"
	unknown distance = "" // it changed during the run, or there are more cores
)

// farFrom is the time for a cache line between cores that share no cache.
const farFrom = 130 * time.Nanosecond

// measureDistance has two threads pass a cache line back and forth.
func measureDistance() distance {
	const batches, trips = 50, 20
	if runtime.NumCPU() != 2 {
		return unknown
	}
	var ball atomic.Uint64
	bounce := func(value uint64) {
		spin(&ball, value)
		ball.Store(value + 1)
	}
	go func() {
		for trip := range uint64(batches * trips) {
			bounce(2*trip + 1)
		}
	}()
	fastest := time.Hour // other batches may have been preempted
	for batch := range uint64(batches) {
		began := time.Now()
		for trip := range uint64(trips) {
			bounce(2 * (batch*trips + trip))
		}
		fastest = min(fastest, time.Since(began))
	}
	if fastest < 2*trips*farFrom {
		return near
	}
	return far
}

// during runs a program, and returns the distance that held before it and after.
func during(run func()) distance {
	before := measureDistance()
	run()
	if measureDistance() != before {
		return unknown
	}
	return before
}

// keepAt forgets the times that were taken at another distance.
func (t *table) keepAt(d distance) {
	forget := func(name string, times []float64) {
		for round := range times {
			if at := t.Distances[name]; round >= len(at) || at[round] != d {
				times[round] = 0
			}
		}
	}
	t.at = d
	t.Rounds = len(slices.DeleteFunc(slices.Clone(t.Distances["weft"]), func(at distance) bool { return at != d }))
	for _, c := range t.Cells {
		forget("weft", c.Weft)
		forget("limit", c.Limit)
		for name, times := range c.Rivals {
			forget(name, times)
		}
	}
}

// mark records the distance of a contender's run in this round.
func (t *table) mark(name string, round int, d distance) {
	if d == unknown {
		return
	}
	if t.Distances == nil {
		t.Distances = map[string][]distance{}
	}
	missed := make([]distance, round-len(t.Distances[name]))
	t.Distances[name] = append(append(t.Distances[name], missed...), d)
}

// atNewDistance reports whether weft ran this round at another distance than all the earlier ones.
func (t *table) atNewDistance() bool {
	at := t.Distances["weft"]
	return t.Rounds > 0 && len(at) > t.Rounds && slices.Index(at, at[t.Rounds]) == t.Rounds
}
