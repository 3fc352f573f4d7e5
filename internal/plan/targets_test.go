package plan

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/sched"
)

// These tests count the bytes in the schedules that the planner chooses, and hold the
// busiest link of each kind to a multiple of the least that any algorithm could put on it.

var fiveCollectives = []sched.Collective{sched.AllReduce, sched.AllGather, sched.ReduceScatter, sched.Broadcast, sched.Reduce}

// call is a collective whose longer buffer has about the given bytes.
type call struct {
	*Planner
	sched.Collective
	root, bytes int
}

func (c call) segment() int {
	dst, src := c.Segments(len(c.ranks))
	return c.bytes / max(dst, src) &^ 3
}

func (c call) plan() sched.Plan { return c.Choose(c.Collective, SizeClass(c.segment())) }

// flows lists what every rank sends.
func (c call) flows() (flows []sched.Flow) {
	chosen := c.plan()
	for rank := range c.ranks {
		flows = append(flows, c.Layout.Flows(chosen, rank, c.root, c.segment())...)
	}
	return flows
}

// busiest returns the most bytes that go one way over a link of the given name, or over any if
// that is empty. link names the one by which a flow leaves or enters rank's side.
func (c call) busiest(name string, link func(rank, peer, channel int) string) float64 {
	sent, received := map[string]int64{}, map[string]int64{}
	for _, f := range c.flows() {
		if from, to := link(f.From, f.To, f.Channel), link(f.To, f.From, f.Channel); from != to {
			sent[from] += f.Bytes
			received[to] += f.Bytes
		}
	}
	if name != "" {
		return float64(max(sent[name], received[name]))
	}
	return float64(slices.Max(slices.AppendSeq(slices.Collect(maps.Values(sent)), maps.Values(received))))
}

// least returns the fewest bytes that the busiest link can carry, where the links lead
// to sets of the given numbers of ranks.
func (c call) least(sets []int) float64 {
	segment, n := float64(c.segment()), float64(len(sets))
	switch c.Collective {
	case sched.AllReduce:
		return 2 * (n - 1) / n * segment
	case sched.Gather, sched.Scatter:
		return float64(len(c.ranks)-len(c.Layout.Topology.Hosts[c.Layout.HostOf(c.root)].Ranks)) * segment
	case sched.AllGather, sched.ReduceScatter:
		return float64(len(c.ranks)-slices.Min(sets)) * segment
	default:
		return segment
	}
}

func (c call) hostLink(rank, _, _ int) string { return fmt.Sprint(c.ranks[rank].Host) }

// sets counts the ranks behind each link.
func (c call) sets(link func(rank, peer, channel int) string) (sets []int) {
	index := map[string]int{}
	for rank := range c.ranks {
		name := link(rank, rank, 0)
		if _, known := index[name]; !known {
			index[name] = len(sets)
			sets = append(sets, 0)
		}
		sets[index[name]]++
	}
	return sets
}

// holds checks a ratio for the given collectives and sizes, in each job as it is numbered and
// shuffled, and logs the worst.
func holds(t *testing.T, target float64, collectives []sched.Collective, sizes []int, jobs [][]RankInfo, o Options, ratio func(call) float64) {
	t.Helper()
	rng := rand.New(rand.NewPCG(7, 7))
	worst := make([]float64, len(collectives))
	for i, ranks := range jobs {
		for range 2 {
			p := New(slices.Clone(ranks), o)
			for k, collective := range collectives {
				for _, bytes := range sizes {
					c := call{p, collective, 0, bytes}
					if collective.Rooted() {
						c.root = rng.IntN(len(ranks))
					}
					got := ratio(c)
					worst[k] = max(worst[k], got)
					if got > target || got < 0.6 {
						t.Errorf("job %d, hosts of %v: %v of %d bytes by %s has %.2f, want at most %g",
							i, c.sets(c.hostLink), collective, bytes, c.plan().Algo, got, target)
					}
				}
			}
			if o.Reproducible {
				break
			}
			rng.Shuffle(len(ranks), func(i, j int) { ranks[i], ranks[j] = ranks[j], ranks[i] })
		}
	}
	t.Logf("target %g, worst of %v: %.3f", target, collectives, worst)
}

func someJobs() [][]RankInfo {
	return [][]RankInfo{
		uniform(2, 4), uniform(3, 2), uniform(4, 1), uniform(4, 4), uniform(6, 1), uniform(7, 3), uniform(8, 2), uniform(24, 2),
		cluster(5, 1, 3), cluster(8, 1, 1, 1), cluster(1, 7), cluster(2, 3, 4, 1, 2, 6),
		with(uniform(5, 4), network(125)), with(uniform(4, 2), network(0), cores(2)), with(uniform(3, 3), noShm),
	}
}

var largeSizes = []int{8 << 20, 100_000_000}

func overHostLinks(c call) float64 { return c.busiest("", c.hostLink) / c.least(c.sets(c.hostLink)) }

func TestBytesOnAHostsLink(t *testing.T) {
	holds(t, 1.1, fiveCollectives, largeSizes, someJobs(), Options{}, overHostLinks)
	holds(t, 1.3, fiveCollectives, []int{256 << 10, 1 << 20}, someJobs(), Options{}, overHostLinks)
}

func TestBytesOnEachNIC(t *testing.T) {
	const nics = 4
	h := withNICs(t, 1000, 1000, 1000, 1000)
	jobs := [][]RankInfo{
		on(h, uniform(2, 4), 0, 1, 2, 3), on(h, uniform(2, 4)), on(h, uniform(3, 8), 0, 1, 2, 3), on(h, uniform(5, 4)), on(h, cluster(4, 6, 5)),
		on(h, cluster(4, 1, 2)),
	}
	holds(t, 1.2, append(fiveCollectives, sched.Gather, sched.Scatter), []int{256 << 10, 16 << 20}, jobs, Options{}, func(c call) float64 {
		port := func(rank, peer, channel int) string {
			ports := c.Ports(rank, peer, channel)
			if len(ports) > 1 {
				t.Fatalf("rank %d has %v for channel %d", rank, ports, channel)
			}
			return fmt.Sprint(c.ranks[rank].Host, ports)
		}
		return c.busiest("", port) / (c.least(c.sets(c.hostLink)) / nics)
	})
}

func TestVeryLargeJobsUseEveryNIC(t *testing.T) {
	if testing.Short() {
		t.Skip("it plans for 16,384 ranks")
	}
	const nics = 8
	p := New(on(withNICs(t, slices.Repeat([]uint32{25_000}, nics)...), uniform(2048, nics)), Options{})
	for _, collective := range []sched.Collective{sched.AllGather, sched.ReduceScatter} {
		c := call{p, collective, 0, 16 << 20}
		for _, port := range p.Traffic(0, collective, 0, c.segment()) {
			if got := float64(max(port.Sent, port.Received)) / (c.least(c.sets(c.hostLink)) / nics); got > 1.2 || got < 0.8 {
				t.Errorf("%v by %s puts %.2f of its share on %s", collective, c.plan().Algo, got, port.Port)
			}
		}
	}
}

// racks deals hosts out to the given locations.
func racks(locations ...string) Options {
	f := Fabric{Hosts: map[uint64]FabricHost{}}
	for host := range 64 {
		f.Hosts[uint64(host)] = FabricHost{Location: locations[host%len(locations)]}
	}
	return Options{Fabric: f}
}

func TestBytesBetweenRacks(t *testing.T) {
	for _, o := range []Options{racks("a", "b"), racks("a", "b", "c"), racks("a", "b", "a"), racks("x.a", "y.a", "x.b", "y.b")} {
		jobs := [][]RankInfo{uniform(8, 1), uniform(8, 2), cluster(2, 3, 4, 1, 2, 3, 1, 1, 2)}
		holds(t, 1.15, fiveCollectives, []int{256 << 10, 16 << 20}, jobs, o, func(c call) (worst float64) {
			for parts := range len(c.Layout.Topology.Levels) {
				uplink := func(rank, _, _ int) string { return firstParts(c.Location(rank), parts+1) }
				worst = max(worst, c.busiest("", uplink)/c.least(c.sets(uplink)))
			}
			return worst
		})
		holds(t, 1.1, fiveCollectives, largeSizes[:1], jobs, o, overHostLinks)
	}
}

func TestBytesOnASlowHostsLink(t *testing.T) {
	for _, o := range []Options{racks(""), racks("a", "b")} {
		o.Fabric.Hosts[2] = FabricHost{o.Fabric.Hosts[2].Location, Rate{MBs: 1000}}
		jobs := [][]RankInfo{uniform(4, 1), uniform(4, 2), uniform(3, 4), uniform(9, 2), cluster(1, 2, 4, 3), cluster(4, 4, 1, 4)}
		holds(t, 1.15, fiveCollectives, []int{256 << 10, 16 << 20}, jobs, o, func(c call) float64 {
			slow := c.Layout.HostOf(slices.IndexFunc(c.ranks, func(r RankInfo) bool { return r.Host == 2 }))
			own := len(c.Layout.Topology.Hosts[slow].Ranks)
			return c.busiest("2", c.hostLink) / c.least([]int{own, len(c.ranks) - own})
		})
	}
}

func TestBytesOfReproducibleSums(t *testing.T) {
	sums := []sched.Collective{sched.AllReduce, sched.ReduceScatter, sched.Reduce}
	holds(t, 2.1, sums, []int{256 << 10, 16 << 20}, someJobs(), Options{Reproducible: true}, func(c call) float64 {
		return c.busiest("", c.hostLink) / float64(c.bytes)
	})
	if got := New(uniform(2, 4), Options{Reproducible: true}).ChooseFor(sched.AllReduce, 24, Traits{OnePass: true}).Algo; got != "direct" {
		t.Errorf("a sum that must be rounded once runs by %s", got)
	}
}

func TestSmallCallsTakeFewHops(t *testing.T) {
	for _, hosts := range []int{16, 100, 256} {
		for _, o := range []Options{{}, racks("a", "b", "c", "d")} {
			p := New(uniform(hosts, 4), o)
			for _, collective := range append(fiveCollectives, sched.Gather, sched.Scatter, sched.Barrier) {
				c := call{p, collective, 0, 16 << 10}
				if hops, log := p.Layout.Work(c.plan(), 4)[0].Hops, int64(SizeClass(4*hosts)); hops > 2*log+2 {
					t.Errorf("%d hosts: %v by %s takes %d hops", hosts, collective, c.plan().Algo, hops)
				}
				if s := p.Build(c.plan(), 0, 0, false); len(s.Peers) > 2*SizeClass(4*hosts)+8 {
					t.Errorf("%d hosts: %v by %s gives rank 0 %d peers", hosts, collective, c.plan().Algo, len(s.Peers))
				}
			}
		}
	}
}

func TestSmallAllToAllsAreMerged(t *testing.T) {
	for _, ranks := range [][]RankInfo{uniform(2, 4), uniform(4, 2), uniform(8, 8), cluster(5, 1, 3), with(uniform(4, 4), cores(2))} {
		for _, block := range []int{8, 1024} {
			c := call{New(ranks, Options{}), sched.AllToAll, 0, block * len(ranks)}
			var messages int64
			for _, f := range c.flows() {
				messages += f.Messages
			}
			if h := int64(c.Hosts()); messages != h*(h-1) {
				t.Errorf("hosts of %v send %d messages by %s for blocks of %d", c.sets(c.hostLink), messages, c.plan().Algo, block)
			}
		}
	}
}
