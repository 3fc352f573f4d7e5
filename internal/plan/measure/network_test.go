package measure

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"math/bits"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/plan"
)

// model is a network in which the probes of a round share each rack's uplink equally.
type model struct {
	hosts      int
	rack, site func(host int) int
	uplinkMBs  float64
	slow       map[int]float64 // MB/s, where the others have 1024

	busy   map[int]bool // its processor slows every probe, by 2 to 6 times
	noise  float64      // the spread of the logarithm of what slows a probe, and a whole round
	random *rand.Rand

	rateRounds, pingRounds int
	failAt                 int // in rounds
}

func (m *model) slowdown() float64 {
	factor := math.Exp(m.noise * math.Abs(m.random.NormFloat64()))
	if m.random.Float64() < m.noise/10 {
		factor *= 20 // a stall
	}
	return factor
}

func (m *model) check(rounds []round) error {
	for _, r := range rounds {
		busy := make([]bool, m.hosts)
		for _, p := range r {
			if busy[p.a] || busy[p.b] || p.a == p.b {
				return fmt.Errorf("a host probes twice in %v", r)
			}
			busy[p.a], busy[p.b] = true, true
		}
	}
	if m.failAt > 0 && m.rateRounds+m.pingRounds >= m.failAt {
		return ErrGaveUp
	}
	return nil
}

func (m *model) roundTrips(rounds []round) error {
	m.pingRounds += len(rounds)
	for _, r := range rounds {
		for i, p := range r {
			r[i].score = int64(100 * m.slowdown())
			if m.site != nil && m.site(p.a) != m.site(p.b) {
				r[i].score += 16000
			}
		}
	}
	return m.check(rounds)
}

func (m *model) rates(rounds []round, _ bool) error {
	m.rateRounds += len(rounds)
	for _, r := range rounds {
		crossing := map[int]float64{}
		crosses := func(p sample) bool { return m.rack != nil && m.rack(p.a) != m.rack(p.b) }
		for _, p := range r {
			if m.site != nil && m.site(p.a) != m.site(p.b) {
				return errors.New("a rate is probed between sites")
			} else if crosses(p) {
				crossing[m.rack(p.a)]++
				crossing[m.rack(p.b)]++
			}
		}
		load := math.Sqrt(m.slowdown())
		for i, p := range r {
			mbs := 1024 / load
			if crosses(p) {
				mbs = min(mbs, m.uplinkMBs/max(crossing[m.rack(p.a)], crossing[m.rack(p.b)]))
			}
			for _, host := range []int{p.a, p.b} {
				if own, slow := m.slow[host]; slow {
					mbs = min(mbs, own)
				} else if m.busy[host] {
					mbs /= 2 + 4*m.random.Float64()
				}
			}
			r[i].score = int64(1000 * mbs / m.slowdown())
		}
	}
	return m.check(rounds)
}

func (m model) infer(t testing.TB, seed int) Network {
	t.Helper()
	m.random = rand.New(rand.NewPCG(uint64(seed), 7))
	n, err := infer(m.hosts, &m)
	if err != nil {
		t.Fatal(err)
	}
	if limit := 7*max(4, bits.Len(uint(m.hosts-1))) + 10; max(m.rateRounds, m.pingRounds) > limit {
		t.Errorf("%d hosts took %d and %d rounds, over %d", m.hosts, m.pingRounds, m.rateRounds, limit)
	}
	return n
}

// locations are what a measurement of m should give.
func (m model) locations() []string {
	var n Network
	for _, level := range []struct {
		word string
		of   func(int) int
	}{{"site", m.site}, {"rack", m.rack}} {
		if level.of != nil {
			g := eachAlone(m.hosts)
			for host := range g {
				g[host] = level.of(host)
			}
			n.addLevel(level.word, g.renumber(), make([]plan.Rate, m.hosts))
		}
	}
	return n.Locations
}

func blocks(size int) func(int) int  { return func(host int) int { return host / size } }
func inTurn(racks int) func(int) int { return func(host int) int { return host % racks } }
func shuffled(hosts, racks int) func(int) int {
	order := rand.New(rand.NewPCG(3, 3)).Perm(hosts)
	return func(host int) int { return order[host] % racks }
}

func TestFindsWhatIsThere(t *testing.T) {
	for name, m := range map[string]model{
		"2 racks of 2":               {hosts: 4, rack: shuffled(4, 2), uplinkMBs: 256},
		"2 racks in blocks":          {hosts: 8, rack: blocks(4), uplinkMBs: 256},
		"2 racks in turn":            {hosts: 8, rack: inTurn(2), uplinkMBs: 256},
		"3 racks in turn":            {hosts: 9, rack: inTurn(3), uplinkMBs: 256},
		"racks of 5 and 2":           {hosts: 7, rack: blocks(5), uplinkMBs: 256},
		"4 racks shuffled":           {hosts: 16, rack: shuffled(16, 4), uplinkMBs: 256},
		"an uplink like one host's":  {hosts: 16, rack: inTurn(2), uplinkMBs: 1024},
		"6 racks shuffled":           {hosts: 96, rack: shuffled(96, 6), uplinkMBs: 1024},
		"15 racks in blocks":         {hosts: 300, rack: blocks(20), uplinkMBs: 256},
		"a slow host of 4":           {hosts: 4, slow: map[int]float64{2: 256}},
		"a slow host of 5":           {hosts: 5, slow: map[int]float64{0: 256}},
		"2 slow hosts of 4":          {hosts: 4, slow: map[int]float64{0: 128, 3: 128}},
		"3 slow hosts of 100":        {hosts: 100, slow: map[int]float64{1: 256, 50: 64, 99: 16}},
		"racks and a slow host":      {hosts: 12, rack: inTurn(2), uplinkMBs: 64, slow: map[int]float64{5: 256}},
		"racks and a very slow host": {hosts: 12, rack: inTurn(2), uplinkMBs: 512, slow: map[int]float64{4: 16}},
		"a far host":                 {hosts: 4, site: blocks(3)},
		"3 sites":                    {hosts: 16, site: shuffled(16, 3)},
		"2 sites of 2 racks":         {hosts: 16, site: inTurn(2), rack: inTurn(4), uplinkMBs: 256},
		"a slow host at a far site":  {hosts: 10, site: blocks(5), slow: map[int]float64{7: 128}},
	} {
		t.Run(name, func(t *testing.T) {
			runs := 1 + 500/m.hosts
			right := 0
			m.noise = 0.25
			for seed := range runs {
				n := m.infer(t, seed)
				if slices.Equal(n.Locations, m.locations()) && slices.Equal(slices.Sorted(maps.Keys(n.Slow)), slices.Sorted(maps.Keys(m.slow))) {
					right++
				} else {
					t.Logf("seed %d: slow hosts %v, and the right locations: %v", seed, n.Slow, slices.Equal(n.Locations, m.locations()))
				}
			}
			if right*100 < runs*98 {
				t.Errorf("right in %d of %d runs", right, runs)
			}
		})
	}
}

func TestFigures(t *testing.T) {
	got := model{hosts: 8, site: blocks(6), rack: blocks(3), uplinkMBs: 64, slow: map[int]float64{1: 500}}.infer(t, 0)
	far := plan.Rate{Latency: 8192 * time.Microsecond}
	want := plan.Fabric{Hosts: map[uint64]plan.FabricHost{}, Uplinks: map[string]plan.Rate{
		"site0": far, "site1": far, "site0.rack0": {MBs: 64}, "site0.rack1": {MBs: 64}, "site1.rack2": {},
	}}
	for host := range 8 {
		want.Hosts[uint64(100+host)] = plan.FabricHost{Location: fmt.Sprintf("site%d.rack%d", host/6, host/3), Rate: plan.Rate{MBs: 4096}}
	}
	want.Hosts[101] = plan.FabricHost{Location: "site0.rack0", Rate: plan.Rate{MBs: 2048}}
	hosts, ports := make([]Host, 8), slices.Repeat([]plan.Port{{MBs: 1250}}, 4)
	for host := range hosts {
		hosts[host] = Host{uint64(100 + host), ports, ports[:1]}
	}
	if f := got.Fabric(hosts); !reflect.DeepEqual(f, want) {
		t.Errorf("got %v\nwant %v", f, want)
	}

	hosts[1].Probed = []plan.Port{{MBs: 625}}
	if f := got.Fabric(hosts); f.Hosts[100].MBs != 0 || f.Hosts[101] != (plan.FabricHost{Location: "site0.rack0"}) {
		t.Errorf("a port that says it is slow was overruled: %v", f)
	}
}

func TestNoiseIsFlat(t *testing.T) {
	for _, hosts := range []int{4, 5, 6, 8, 16, 50} {
		for _, noise := range []float64{0.2, 0.5, 1, 2} {
			for seed := range 1000 / hosts {
				if n := (model{hosts: hosts, noise: noise}).infer(t, seed); !reflect.DeepEqual(n, Network{}) {
					t.Errorf("%d hosts, noise %v, seed %d: %v", hosts, noise, seed, n)
				}
			}
		}
	}
}

func TestABusyProcessorIsNoSlowLink(t *testing.T) {
	blamed := 0
	for seed := range 100 {
		blamed += len(model{hosts: 4, busy: map[int]bool{0: true}, noise: 0.5}.infer(t, seed).Slow)
	}
	if blamed > 2 {
		t.Errorf("its link was blamed in %d runs of 100", blamed)
	}
}

func TestASmallDifferenceIsFlat(t *testing.T) {
	for _, m := range []model{{hosts: 8, slow: map[int]float64{3: 800}}, {hosts: 8, rack: inTurn(2), uplinkMBs: 3000}} {
		if n := m.infer(t, 0); !n.Flat() {
			t.Errorf("found %v", n)
		}
	}
}

func TestManyHosts(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
	for _, m := range []model{
		{hosts: 4096, noise: 0.25},
		{hosts: 4096, rack: blocks(32), uplinkMBs: 256},
		{hosts: 2048, rack: inTurn(64), uplinkMBs: 256},
	} {
		if n := m.infer(t, 0); !slices.Equal(n.Locations, m.locations()) || len(n.Slow) > 0 {
			t.Errorf("%d hosts: found %d racks and %d slow hosts", m.hosts, len(n.Uplinks), len(n.Slow))
		}
	}
	// Too few rounds for each host to meet one of its own rack.
	if n := (model{hosts: 512, rack: shuffled(512, 64), uplinkMBs: 256}).infer(t, 0); !n.Flat() {
		t.Errorf("an unfinished search gave %d racks and %d slow hosts", len(n.Uplinks), len(n.Slow))
	}
}

func TestAFailureAtAnyPointFindsNothing(t *testing.T) {
	for failAt := 1; ; failAt++ {
		m := model{hosts: 8, site: blocks(6), slow: map[int]float64{1: 100}, random: rand.New(rand.NewPCG(0, 0)), failAt: failAt}
		n, err := infer(m.hosts, &m)
		if err == nil && failAt > 2*batchRounds && !n.Flat() {
			return
		} else if !errors.Is(err, ErrGaveUp) || !n.Flat() {
			t.Fatalf("a failure in round %d gave %v, %v", failAt, n, err)
		}
	}
}

// scores is a prober whose results are a peer's bytes.
type scores struct {
	data []byte
	at   int
}

func (s *scores) roundTrips(rounds []round) error {
	for _, r := range rounds {
		for i := range r {
			r[i].score = (maxScore - 1) >> (s.data[s.at%len(s.data)] % 32)
			s.at++
		}
	}
	return nil
}

func (s *scores) rates(rounds []round, _ bool) error { return s.roundTrips(rounds) }

func FuzzInfer(f *testing.F) {
	f.Add(uint8(0), []byte{31})
	f.Add(uint8(3), []byte{31, 0, 25, 25, 31})
	f.Fuzz(func(t *testing.T, more uint8, data []byte) {
		hosts := MinHosts + int(more%16)
		n, err := infer(hosts, &scores{data: append(data, 25)})
		again, _ := infer(hosts, &scores{data: append(data, 25)})
		if err != nil || !reflect.DeepEqual(n, again) || n.Locations != nil && len(n.Locations) != hosts {
			t.Errorf("got %v, %v, and then %v", n, err, again)
		}
	})
}

// BenchmarkInfer times what every rank computes.
func BenchmarkInfer(b *testing.B) {
	for name, m := range map[string]model{"flat": {}, "racks": {rack: blocks(32), uplinkMBs: 256}} {
		m.hosts, m.noise = 16384, 0.1
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if n := m.infer(b, 0); !slices.Equal(n.Locations, m.locations()) {
					b.Fatalf("found %d racks", len(n.Uplinks))
				}
			}
		})
	}
}
