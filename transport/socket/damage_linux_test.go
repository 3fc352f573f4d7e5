package socket_test

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
)

var (
	flips    = flag.Int64("flips", 100, "how many bits TestFlippedBitsAreInvisible flips in each mode")
	flipSeed = flag.Uint64("flip-seed", 1, "the seed of their places")
)

// flipper is a faulty switch. Half of its flips are in a segment's first bytes,
// where headers are.
type flipper struct {
	random *rand.Rand
	gap    int // segments until the next flip
	limit  int64
	done   atomic.Int64
}

func (f *flipper) tap(_ int, payload []byte) {
	const longestGap, head = 150, 64
	f.gap--
	if f.gap > 0 || f.done.Load() == f.limit {
		return
	}
	f.gap = 1 + f.random.IntN(longestGap)
	if f.random.IntN(2) == 0 {
		payload = payload[:min(len(payload), head)]
	}
	payload[f.random.IntN(len(payload))] ^= 1 << f.random.IntN(8)
	f.done.Add(1)
}

// The flips begin before Join, and hit handshakes and control traffic too.
func TestFlippedBitsAreInvisible(t *testing.T) {
	for name, tc := range map[string]struct {
		mode    string
		workers int
	}{"encrypted": {"auto", 1}, "checksummed": {"off", 1}, "encrypted by workers": {"auto", 2}} {
		t.Run(name, func(t *testing.T) {
			n := newHosts(t, 2)
			f := &flipper{random: rand.New(rand.NewPCG(*flipSeed, 0)), limit: *flips}
			n.TappedRail("eth0", f.tap)
			j := startJob(t, n, "checked calls", "WEFT_ENCRYPT="+tc.mode, fmt.Sprint("WEFT_WORKERS=", tc.workers), "WEFT_LOG=debug")
			j.await("the flips", func() bool { return f.done.Load() == f.limit })
			if shared := strings.Contains(j.String(), "workers share"); shared != (tc.workers > 1) {
				t.Errorf("with %d workers, long messages were shared: %v", tc.workers, shared)
			}
			j.advance(4)
			// A flip in a handshake, or behind another flip, is in no record that is checked.
			damaged := int64(j.finish())
			t.Logf("%d flips in %d steps; %d damaged records", f.limit, j.ranks[0].steps.Load(), damaged)
			if damaged < f.limit/5 || damaged > f.limit {
				t.Errorf("Stats counts %d damaged records after %d flips", damaged, f.limit)
			}
			if said := j.String(); !strings.Contains(said, "a rail damaged a record") || !strings.Contains(said, "eth0 to eth0") {
				t.Error("no warning names the rail")
			}
		})
	}
}

func TestARailThatKeepsDamagingIsLeft(t *testing.T) {
	// Only the dialler chooses rails, and either end may be the one that sees the damage.
	for name, source := range map[string]int{"from the first host": 0, "from the second host, with workers": 1} {
		t.Run(name, func(t *testing.T) {
			n := newHosts(t, 2)
			n.Rail("eth0")
			var long atomic.Int64
			n.TappedRail("eth1", func(from int, payload []byte) {
				if len(payload) > 4000 && from == source {
					long.Add(1)
					payload[2000] ^= 1
				}
			})
			workers := 1 + source
			j := startJob(t, n, "checked calls", "WEFT_SOCKET_IFNAME=eth", // or the tap would stand by
				fmt.Sprint("WEFT_WORKERS=", workers), "WEFT_LOG=debug")
			j.await("the warning", func() bool { return strings.Contains(j.String(), "keeps damaging data") })
			j.await("the workers", func() bool { return workers == 1 || strings.Count(j.String(), "workers=2") == 2 })
			j.advance(20 + 100*int64(source)) // enough for a long message, which a lane that still had the rail would lose
			before := long.Load()
			j.advance(100)
			if after := long.Load(); after != before {
				t.Errorf("the rail carried %d more segments of data", after-before)
			}
			if j.finish() == 0 {
				t.Error("no damage was counted")
			}
		})
	}
}

func TestNothingCrossesInTheClear(t *testing.T) {
	for mode, inTheClear := range map[string]bool{"auto": false, "always": false, "off": true} {
		t.Run(mode, func(t *testing.T) {
			n := newHosts(t, 2)
			var crossed, data, control atomic.Int64
			n.TappedRail("eth0", func(_ int, payload []byte) {
				crossed.Add(int64(len(payload)))
				data.Add(int64(bytes.Count(payload, []byte(marker))))
				for _, word := range []string{"host0", "host1", "10.0.0.", "WEFT_", "the token"} {
					control.Add(int64(bytes.Count(payload, []byte(word))))
				}
			})
			j := startJob(t, n, "checked calls", "WEFT_ENCRYPT="+mode)
			j.advance(40)
			j.finish()
			if crossed.Load() < 1<<20 || control.Load() > 0 || data.Load() > 0 != inTheClear {
				t.Errorf("in %d bytes, the tap saw the data %d times and control messages %d times", crossed.Load(), data.Load(), control.Load())
			}
		})
	}
}
