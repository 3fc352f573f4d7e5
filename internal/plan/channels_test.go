package plan

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/sched"
)

// withNICs has a NUMA node for each speed, in MB/s, and beside node i the port ethI.
func withNICs(tb testing.TB, mbs ...uint32) *Hardware {
	h := &Hardware{Transport: "socket"}
	var xml string
	for i := range mbs {
		xml += fmt.Sprintf(`<cpu numaid="%d"><nic><net name="eth%[1]d"/></nic></cpu>`, i)
		h.Ports = append(h.Ports, Port{Name: fmt.Sprint("eth", i), MBs: mbs[i], Placed: true})
	}
	var err error
	if h.Graph, err = graph.ReadXML("test", strings.NewReader("<system>"+xml+"</system>")); err != nil {
		tb.Fatal(err)
	}
	return h
}

// on gives ranks their hardware and, if nodes are given, pins them to those in turn.
func on(h *Hardware, ranks []RankInfo, nodes ...int) []RankInfo {
	for i := range ranks {
		ranks[i].Hardware = h
		if len(nodes) > 0 {
			h.Pin(&ranks[i], []int{h.Graph.Of(graph.CPU)[nodes[i%len(nodes)]]})
		}
	}
	return ranks
}

// channelsOn writes each channel of a host as share*owner[ports].
func channelsOn(p *Planner, host int) string {
	var words []string
	for channel, share := range p.Layout.Topology.Shares {
		rank, ports := p.Owner(host, channel)
		words = append(words, fmt.Sprintf("%d*%d%v", share, rank, ports))
	}
	return strings.Join(words, " ")
}

func TestChannels(t *testing.T) {
	two, four := withNICs(t, 1000, 1000), withNICs(t, 1000, 1000, 1000, 1000)
	virtual := &Hardware{Ports: []Port{{Name: "a", MBs: 1000}, {Name: "b", MBs: 1000}}}
	only := func(name string) *Hardware { return &Hardware{Ports: []Port{{Name: name, MBs: 1000}}} }
	eachItsOwn := uniform(2, 2)
	for i, h := range slices.Repeat([]*Hardware{only("a"), only("b")}, 2) {
		eachItsOwn[i].Hardware = h
	}
	for name, c := range map[string]struct {
		ranks []RankInfo
		want  string // on the second host
	}{
		"pinned":                {on(four, uniform(2, 4), 0, 1, 2, 3), "1*4[eth0] 1*5[eth1] 1*6[eth2] 1*7[eth3]"},
		"pinned backwards":      {on(two, uniform(2, 2), 0, 1, 1, 0), "1*3[eth0] 1*2[eth1]"},
		"not pinned":            {on(two, uniform(2, 4)), "1*4[eth0] 1*6[eth1] 1*5[eth0] 1*7[eth1]"},
		"a far port stands by":  {on(two, uniform(2, 2), 1), "1*2[eth1] 1*3[eth1]"},
		"more ports than ranks": {on(four, uniform(2, 2)), "1*2[eth0 eth2] 1*3[eth1 eth3]"},
		"a lone rank":           {on(two, cluster(2, 1), 0, 1), "1*2[eth0] 1*2[eth1]"},
		"unequal speeds":        {on(withNICs(t, 2500, 1000), uniform(2, 2)), "5*2[eth0] 2*3[eth1]"},
		"one is far too slow":   {on(withNICs(t, 12500, 125), uniform(2, 2)), "1*2[eth0] 1*3[eth0]"},
		"speeds in doubt":       {on(virtual, uniform(2, 2)), "1*2[a b] 1*3[a b]"},
		"each rank sees one":    {eachItsOwn, "1*2[a] 1*3[b]"},
		"a host lacks a port":   {append(on(two, cluster(2)), on(only("eth1"), cluster(0, 2))...), "1*2[eth1] 1*3[eth1]"},
	} {
		if got := channelsOn(New(c.ranks, Options{}), 1); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestUnpinnedRanksFollowTheirGPUs(t *testing.T) {
	h := &Hardware{GPUs: []int{1, 0}}
	var xml string
	for i := range 2 {
		xml += fmt.Sprintf(`<pci busid="s%d"><pci busid="g%[1]d"><gpu dev="%[1]d"/></pci><pci busid="n%[1]d"><nic><net name="eth%[1]d"/></nic></pci></pci>`, i)
		h.Ports = append(h.Ports, Port{Name: fmt.Sprint("eth", i), MBs: 1000, Placed: true})
	}
	var err error
	if h.Graph, err = graph.ReadXML("test", strings.NewReader(`<system><cpu numaid="0">`+xml+"</cpu></system>")); err != nil {
		t.Fatal(err)
	}
	ranks := on(h, uniform(2, 2))
	parent := New(ranks, Options{})
	if got, want := channelsOn(parent, 0), "1*1[eth0] 1*0[eth1]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	child := New([]RankInfo{ranks[1], ranks[0], ranks[2], ranks[3]}, Options{Parent: parent})
	if got, want := channelsOn(child, 0), "1*0[eth0] 1*1[eth1]"; got != want {
		t.Errorf("after a split that swaps the ranks: got %s, want %s", got, want)
	}
}

// The buffers are in host memory, so the ring crosses between NUMA nodes only once, even
// where the ring of NVLinks does so at every hop.
func TestRanksOfANUMANodeAreNeighbours(t *testing.T) {
	var xml [2]string
	for i := range 4 {
		xml[i%2] += fmt.Sprintf(`<pci busid="g%d"><gpu dev="%[1]d" sm="80"><nvlink target="g%d" count="4"/></gpu></pci>`, i, (i+1)%4)
	}
	g, err := graph.ReadXML("test", strings.NewReader(`<system><cpu numaid="0">`+xml[0]+`</cpu><cpu numaid="1">`+xml[1]+"</cpu></system>"))
	if err != nil {
		t.Fatal(err)
	}
	ranks := on(&Hardware{Graph: g}, cluster(4))
	for _, node := range g.Of(graph.GPU) {
		r := &ranks[g.Nodes[node].Index]
		r.Hardware.Pin(r, []int{node})
	}
	if ring, _ := New(ranks, Options{}).ShmGroup(0); ring[0]%2 != ring[1]%2 {
		t.Errorf("the ring is %v", ring)
	}
}

func TestBothEndsKeepToOneRail(t *testing.T) {
	p := New(on(withNICs(t, 1000, 1000, 1000), cluster(3, 2, 1), 0, 1, 2, 2, 0, 1), Options{})
	for a := range 6 {
		for b := range 6 {
			for channel := sched.NoChannel; channel < p.Channels() && !p.SameHost(a, b); channel++ {
				here, there := p.Ports(a, b, channel), p.Ports(b, a, channel)
				route := p.Route(a, b, channel)
				if len(here) == 0 || !slices.Equal(here, there) || route != p.Route(b, a, channel) || !slices.Equal(here, p.Ports(a, b, route)) {
					t.Errorf("ranks %d and %d on channel %d use %v and %v, by way of %d", a, b, channel, here, there, route)
				}
			}
		}
	}
}

// On a rail-only network a rank that sees only its own port reaches no other rail.
func TestDataChangesRailsInsideAHost(t *testing.T) {
	kinds := []*Hardware{{Ports: []Port{{Name: "a", MBs: 1000}}}, {Ports: []Port{{Name: "b", MBs: 1000}}}}
	ranks := uniform(3, 2)
	for i, kind := range []int{0, 1, 1, 0, 0, 1} {
		ranks[i].Hardware = kinds[kind]
	}
	p := New(ranks, Options{})
	for c := range sched.Collective(sched.Collectives) {
		for class := 0; class < SizeClasses; class += 3 {
			for rank := range ranks {
				for _, s := range p.Build(p.Choose(c, class), rank, 1, false).Steps {
					if peer := int(s.Peer); s.Action == sched.Send && !slices.Equal(p.Ports(rank, peer, int(s.Channel)), p.Ports(peer, rank, int(s.Channel))) {
						t.Fatalf("%v of class %d by %s: rank %d sends to another rail's rank %d", c, class, p.Choose(c, class).Algo, rank, peer)
					}
				}
			}
		}
	}
}

func TestPricesFollowTheNetwork(t *testing.T) {
	estimate := func(bytes int, rdma bool, mbs uint32, uplink Rate) time.Duration {
		h := &Hardware{RDMA: rdma, Ports: []Port{{Name: "a", MBs: mbs}}}
		f := Fabric{Hosts: map[uint64]FabricHost{0: {Location: "far"}, 1: {Location: "far"}}, Uplinks: map[string]Rate{"far": uplink}}
		return New(on(h, uniform(4, 2)), Options{Fabric: f}).Estimates(sched.AllReduce, bytes)[0].Time
	}
	const small, large = 8, 1 << 28
	for name, times := range map[string][2]time.Duration{
		"TCP for RDMA":  {estimate(small, true, 1000, Rate{}), estimate(small, false, 1000, Rate{})},
		"slower ports":  {estimate(large, false, 1000, Rate{}), estimate(large, false, 250, Rate{})},
		"a slow uplink": {estimate(large, false, 1000, Rate{}), estimate(large, false, 1000, Rate{MBs: 100})},
		"a long uplink": {estimate(small, false, 1000, Rate{}), estimate(small, false, 1000, Rate{Latency: time.Millisecond})},
	} {
		if times[1] < 2*times[0] {
			t.Errorf("%s: the estimate goes from %v only to %v", name, times[0], times[1])
		}
	}
}

func TestLevels(t *testing.T) {
	for _, c := range []struct{ locations, want string }{
		{"a b a b", "[[0] [1] [0] [1]]"},
		{"hall.a hall.a hall.b", "[[0] [0] [1]]"},
		{"x.a y.a x.a x.b", "[[0 0] [1 1] [0 0] [0 2]]"},
		{"a.h1 a.h2 b.h3", "[[0] [0] [1]]"},
		{"a a a", "[[] [] []]"},
	} {
		f := Fabric{Hosts: map[uint64]FabricHost{}}
		var hosts []host
		for i, location := range strings.Fields(c.locations) {
			f.Hosts[uint64(i)] = FabricHost{Location: location}
			hosts = append(hosts, host{id: uint64(i)})
		}
		f.levels(hosts)
		var got [][]int
		for _, h := range hosts {
			got = append(got, h.Location)
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s: got %v, want %s", c.locations, got, c.want)
		}
	}
	if got, err := CleanLocation(" Hall .. Rack3. "); got != "hall.rack3" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestFabricReachesThePlan(t *testing.T) {
	h := withNICs(t, 3000, 1000)
	plain := New(on(h, uniform(3, 2)), Options{})
	p := New(on(h, uniform(3, 2)), Options{Fabric: Fabric{
		Hosts:   map[uint64]FabricHost{0: {Location: "a"}, 1: {Location: "b"}, 2: {"a", Rate{400, 7}}},
		Uplinks: map[string]Rate{"a": {500, 90}, "b": {800, 0}},
	}})
	top := p.Layout.Topology
	if !slices.Equal(top.Levels, []sched.Link{{MBs: 500, HopNs: 90}}) || top.Network.HopNs != 7 ||
		!slices.Equal(top.Hosts[p.Layout.HostOf(4)].PortMBs, []int64{300, 100}) || p.Layout.HostOf(2) != 2 {
		t.Errorf("got %+v", top)
	}
	if slices.Equal(p.Sum(), plain.Sum()) || !slices.Equal(plain.Sum(), New(on(h, uniform(3, 2)), Options{}).Sum()) {
		t.Error("sums must be equal just for equal plans")
	}
}

func TestEncoding(t *testing.T) {
	want := Intro{HardwareID: 9, Location: "hall.rack3", RankInfo: RankInfo{
		Host: 1 << 60, Machine: 2, Process: 3, Near: 4, Node: 5, FirstCPU: 6, LastCPU: 7, CPUs: 8, LocalRank: 9, AtGPU: true, Network: true,
	}}
	b := want.Encode()
	if got, err := Decode(b); got != want || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, bad := range [][]byte{nil, b[:introBytes-1], append(b, make([]byte, maxLocation)...)} {
		if _, err := Decode(bad); err == nil {
			t.Errorf("%d bytes decode", len(bad))
		}
	}
	h := withNICs(t, 1, 2)
	if got, err := DecodeHardware(h.Encode(true)); err != nil || got.ID() != h.ID() || got.ID() == withNICs(t, 1, 3).ID() {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err := DecodeHardware(h.Encode(false)); err != nil || got.Graph != nil || !reflect.DeepEqual(got.Ports, h.Ports) {
		t.Errorf("without the graph: got %+v, %v", got, err)
	}
}

// Whatever peers say of themselves, there is a plan.
func FuzzIntro(f *testing.F) {
	f.Add(slices.Concat(Intro{}.Encode(), Intro{RankInfo: RankInfo{Host: 1, FirstCPU: 9, Node: 900, Pinned: true, Near: 1 << 63}}.Encode()),
		withNICs(f, 1, 1<<32-1).Encode(true))
	f.Add(Intro{RankInfo: RankInfo{Host: 1}}.Encode(), []byte(`{"GPUs":[-1],"Ports":[{"MBs":1},{"MBs":1}]}`+"\n<system><cpu/></system>"))
	f.Fuzz(func(t *testing.T, intros, hardware []byte) {
		ranks := cluster(1)
		h, _ := DecodeHardware(hardware)
		for b := range slices.Chunk(intros, introBytes) {
			if in, err := Decode(b); err == nil {
				in.Hardware = h
				ranks = append(ranks, in.RankInfo)
			}
		}
		p := New(ranks, Options{})
		p.PreferredCPU(0, []int{0, 1})
		p.Traffic(p.Hosts()-1, sched.AllGather, 0, 1<<20)
		if s := p.Build(p.Choose(sched.AllReduce, 20), 0, 0, false); len(s.Steps) == 0 {
			t.Errorf("no steps for %+v", ranks)
		}
	})
}

// BenchmarkPlanRacks is what each rank does at Join and at its first call of each of five
// collectives, in a job of 16,384 hosts of 8 GPUs, numbered across 512 racks.
func BenchmarkPlanRacks(b *testing.B) {
	g, err := graph.ReadFile("../../graph/testdata/eight-gpus.xml")
	if err != nil {
		b.Fatal(err)
	}
	const hosts, racks = 16384, 512
	fabric := Fabric{Hosts: map[uint64]FabricHost{}}
	for host := range uint64(hosts) {
		fabric.Hosts[host] = FabricHost{Location: fmt.Sprintf("hall%d.rack%d", host%4, host%racks)}
	}
	for b.Loop() {
		h := &Hardware{Graph: g, GPUs: []int{0, 1, 2, 3, 4, 5, 6, 7}, RDMA: true}
		for _, node := range g.Of(graph.Net) {
			h.Ports = append(h.Ports, Port{Name: g.Nodes[node].Name, Number: g.Nodes[node].Port, MBs: 24_000, Placed: true})
		}
		p := New(on(h, uniform(hosts, 8)), Options{Fabric: fabric})
		p.Sum()
		for _, c := range []sched.Collective{sched.AllReduce, sched.AllGather, sched.ReduceScatter, sched.Broadcast, sched.Reduce} {
			p.Build(p.Choose(c, 24), 9, 0, false)
		}
	}
}
