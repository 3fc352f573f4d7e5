//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/ports"
	"github.com/weftccl/weft/transport/transporttest"
)

func TestConformance(t *testing.T) {
	if testing.Short() {
		t.Skip("slow, and under the race detector purego's sync.Pool allocates")
	}
	t.Run("OneRail", func(t *testing.T) {
		s := newFabric(t, "OLD", 0).rails(Options{NoInline: true}, 1)
		transporttest.Run(t, s.a, transporttest.Options{Peer: s.b})
	})
	t.Run("GPUOnOneRail", func(t *testing.T) {
		s := newFabric(t, "NEW", 0).rails(Options{}, 1)
		transporttest.RunGPU(t, s.a, transporttest.Options{Peer: s.b, Large: 3 << 20, GPU: fakecuda.AdapterGPU{}})
	})
	t.Run("LaggingRails", func(t *testing.T) {
		s := newFabric(t, "NEW", 1).rails(Options{QueuePairs: 2}, 2)
		transporttest.Run(t, s.a, transporttest.Options{Peer: s.b, Large: 3 << 20, Messages: 300, GPU: fakecuda.AdapterGPU{}})
	})
}

func TestPortSpeed(t *testing.T) {
	const xdr = "800 Gb/sec (4X XDR)"
	for _, c := range []struct {
		library string
		port    fakePort
		gbs     float64
		source  string
	}{
		{"OLD", fakePort{}, 50, "active_speed"},
		{"NEW", fakePort{}, 50, "active_speed"},
		{"NEW", fakePort{rate: "bad", portSpec: portSpec{speedEx: 256}}, 100, "active_speed_ex"},
		{"NEW", fakePort{rate: xdr}, 100, "sysfs rate"},
		{"OLD", fakePort{rate: xdr, portSpec: portSpec{speedEx: 256, portSpeed: 8000}}, 100, "sysfs rate"},
		{"NEW", fakePort{rate: xdr, portSpec: portSpec{speedEx: 256, portSpeed: 4000}}, 50, "ibv_query_port_speed"},
		{"NEW", fakePort{portSpec: portSpec{speed: 64, width: 16}}, 12.5, "active_speed"},
		{"NEW", fakePort{rate: "1600 Gb/sec", portSpec: portSpec{speedEx: 512}}, 200, "sysfs rate"},
		{"NEW", fakePort{rate: "bad", portSpec: portSpec{speed: 3}}, 1.25, "default"},
	} {
		t.Run(c.library+" "+c.source, func(t *testing.T) {
			c.port.name = "mlx5_0"
			r := setup{}.open(t, newFabric(t, c.library, 0).host(Options{}, c.port))
			d := r.registry.Endpoint("ib").Devices()[0]
			if d.GBs != c.gbs || d.Details["speed_source"] != c.source || d.Assumed != (c.source == "default") {
				t.Errorf("got %+v, want %v GB/s", d, c.gbs)
			}
			if d.Assumed {
				mentions(t, r.log, "WARN", "no known speed")
			}
		})
	}
}

func TestAddressing(t *testing.T) {
	roce := portSpec{ethernet: 1}
	for name, c := range map[string]struct {
		a, b fakePort
		opts Options
		want connected // at a
	}{
		"InfiniBand by LID alone": {
			b:    fakePort{portSpec: portSpec{lid: 77}},
			want: connected{mtu: 5, dlid: 77},
		},
		"one port requires a GRH": {
			b:    fakePort{portSpec: portSpec{lid: 77, flags: 1}},
			want: connected{mtu: 5, dlid: 77, global: 1},
		},
		"across InfiniBand subnets": {
			a:    fakePort{gids: map[int]string{0: "fe80:0:0:1::1", 1: "fec0:0:500:1::1"}},
			b:    fakePort{gids: map[int]string{0: "fe80:0:0:2::2", 1: "fec0:0:600:2::2"}},
			want: connected{mtu: 5, dlid: 0x600, global: 1, gidIndex: 1},
		},
		"the smaller MTU": {
			b:    fakePort{portSpec: portSpec{lid: 77, mtu: 3}},
			want: connected{mtu: 3, dlid: 77},
		},
		"RoCE with a LID, each end on its own index": {
			a:    fakePort{portSpec: portSpec{ethernet: 1, lid: 5}, gids: map[int]string{7: "10.0.0.1 v2", 11: "10.0.0.2"}},
			b:    fakePort{portSpec: portSpec{ethernet: 1, lid: 6}, gids: map[int]string{7: "10.0.0.1", 11: "10.0.0.2 v2"}},
			want: connected{mtu: 5, global: 1, gidIndex: 7},
		},
		"the family that both have": {
			a:    fakePort{portSpec: roce, gids: map[int]string{3: "10.0.0.1 v2", 5: "fd00::1 v2"}},
			b:    fakePort{portSpec: roce, gids: map[int]string{3: "fd00::2 v2"}},
			want: connected{mtu: 5, global: 1, gidIndex: 5},
		},
		"settings": {
			a:    fakePort{portSpec: roce, gids: map[int]string{3: "10.0.0.1 v2"}},
			b:    fakePort{portSpec: roce, gids: map[int]string{3: "10.0.0.2 v2"}},
			opts: Options{PKeyIndex: 2, TrafficClass: 106, ServiceLevel: 3, Timeout: 20, Retries: new(7)},
			want: connected{mtu: 5, global: 1, gidIndex: 3, pkey: 2, tc: 106, sl: 3, timeout: 20},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			a, b := f.pair(c.opts, c.a, c.b).connect(t)
			must(t, exchange(a, b, 8, 100_000))
			c.want.timeout = max(c.want.timeout, defaultTimeout)
			c.want.retries = maxRetries
			if got := f.lastConnected("a0"); got != c.want {
				t.Errorf("got %+v, want %+v", got, c.want)
			}
		})
	}
}

func TestOpenGivesItsReason(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	good := f.host(Options{}, fakePort{name: "a0"})
	const absent = "libibverbs-absent.so.1"
	for want, host := range map[string]fakeHost{
		"cannot load libibverbs": {absent, good.tree, Options{}},
		"has no function ibv_":   {"libc.so.6", good.tree, Options{}},
		"no driver for other0":   {f.path, portTree("other0", "InfiniBand", ndr, nil), Options{}},
		"WEFT_IB_PKEY":           {f.path, good.tree, Options{PKeyIndex: 0x8001}},
	} {
		log := new(testenv.Log)
		_, err := host.Open(t.Context(), transport.Env{Log: log.Logger()})
		mentions(t, err, want)
		mentions(t, log, "WARN", want)
		if none, ok := errors.AsType[*transport.NoDeviceError](err); !ok || len(none.Devices) != 1 || none.Devices[0].Used {
			t.Errorf("%s: got %#v", want, err)
		}
	}

	_, err := fakeHost{library: absent}.Open(t.Context(), transport.Env{}) // sysfs is asked first
	mentions(t, err, "no RDMA adapter")
}

func TestUnprovedPathIsADowngrade(t *testing.T) {
	for _, c := range []struct {
		want string
		b    fakePort
		link int32
	}{
		{"retry counter exceeded", fakePort{portSpec: portSpec{network: 1}}, linkUp},
		{"retry counter exceeded", fakePort{}, smallPacketsOnly},
		{"link layer", fakePort{portSpec: portSpec{ethernet: 1}, gids: map[int]string{3: "10.0.0.2 v2"}}, linkUp},
	} {
		t.Run(c.want, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			s := f.pair(Options{}, fakePort{}, c.b)
			s.fallback = faultconn.New(faultconn.Options{Name: "next"})
			f.set("b0", c.link)
			a, _ := s.connect(t)
			mentions(t, a.log, "WARN", c.want)
			if a.choice.Transport != "next" {
				t.Errorf("chose %q", a.choice.Transport)
			}
		})
	}
}

func TestCrossedRailsFindEachOther(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	other := portSpec{network: 1}
	a, b := setup{
		a: f.host(Options{}, fakePort{name: "a0"}, fakePort{name: "a1", portSpec: other}),
		b: f.host(Options{}, fakePort{name: "b0", portSpec: other}, fakePort{name: "b1"}),
	}.connect(t)
	must(t, exchange(a, b, 1<<20))
	mentions(t, a.log, "WARN", "a0 to b1, a1 to b0")
}

func TestPairsFollowSubnetsAndUseEveryNearPort(t *testing.T) {
	port := func(near bool, subnet string) address {
		prefix := netip.MustParsePrefix(subnet)
		return address{Near: near, Ethernet: true, GIDs: []gid{{ports.GID{Addr: prefix.Addr()}, prefix}}}
	}
	const x, y = "10.1.0.0/24", "10.2.0.0/24"
	for want, ends := range map[string][2][]address{
		"[[0 1] [1 0]]": {{port(true, x), port(true, y)}, {port(true, y), port(true, x)}},
		"[[0 0] [0 1]]": {{port(true, x)}, {port(true, x), port(true, x)}},
		"[[1 0]]":       {{port(false, x), port(true, x)}, {port(true, x), port(false, x)}},
	} {
		var got [][2]int
		for _, p := range filter(planPairs(ends), isPreferred) {
			got = append(got, p.port)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}

func TestStripingFollowsThePlacedSpeeds(t *testing.T) {
	s := newFabric(t, "NEW", 0).rails(Options{}, 3)
	s.place = func(devices []transport.Device) {
		for i, gbs := range []float64{10, 30, 50} {
			devices[i].PathGBs, devices[i].Near = gbs, i < 2
		}
	}
	a, b := s.connect(t)
	must(t, exchange(a, b, 8<<20))
	got := a.traffic()
	if ratio := float64(got["a1"].Sent) / float64(got["a0"].Sent); math.Abs(ratio-3) > 0.3 || got["a2"].Sent != 0 {
		t.Errorf("traffic: %v", got)
	}
}

func TestBondGetsTwoQueuePairs(t *testing.T) {
	a, b := newFabric(t, "NEW", 0).pair(Options{}, fakePort{name: "mlx5_bond_0"}, fakePort{}).connect(t)
	must(t, exchange(a, b, 1<<20))
	queues := a.Conn.(*conn).path.(*railPath).queues
	if len(queues) != 2 || queues[0].posted < 4 || queues[1].posted < 4 {
		t.Errorf("%d queue pairs, or one is idle", len(queues))
	}
}

func TestLongestWrite(t *testing.T) {
	for name, c := range map[string]struct {
		maxMessage int
		registered bool
		want       int
	}{
		"staged":         {want: flow.ChunkSize},
		"without a copy": {registered: true, want: 1 << 20},
		"split":          {maxMessage: 100_000, registered: true, want: 100_000 &^ 127},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			a, b := f.pair(Options{}, fakePort{}, fakePort{portSpec: portSpec{maxMessage: c.maxMessage}}).connect(t)
			src, dst := bytes.Clone(content(0, 3<<20)), make([]byte, 3<<20)
			if c.registered {
				a.register(t, src)
				b.register(t, dst)
			}
			must(t, oneWay(a, b, src[1:], dst[1:]))
			if got := f.counts().longest; got != c.want {
				t.Errorf("the longest write had %d bytes, want %d", got, c.want)
			}
		})
	}
}

func TestVerbsAreUsedSparingly(t *testing.T) {
	for _, tuned := range []bool{true, false} {
		t.Run(fmt.Sprint(tuned), func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			a, b := f.rails(Options{NoInline: !tuned, NoRelaxedOrdering: !tuned, AdaptiveRouting: &tuned}, 1).connect(t)
			must(t, exchange(a, b, slices.Repeat([]int{64}, 500)...))
			c := f.counts()
			if c.writes > 1200 || c.signaled > c.writes/16 || c.sends > c.writes/2 || (c.inlined >= 1000) != tuned || (c.relaxed > 0) != tuned {
				t.Errorf("1000 short messages took %+v", c)
			}
			must(t, exchange(a, b, 1<<20))
			if reorderable := f.counts().plain > c.plain; reorderable != tuned {
				t.Errorf("adaptive routing: %v", reorderable)
			}
		})
	}
}

// More connections than chunks must share them, and stay within the budget.
func TestManyConnectionsShareLittleMemory(t *testing.T) {
	a, b := newFabric(t, "NEW", 0).rails(Options{}, 1).connect(t)
	var tasks []func() error
	for i := range 500 {
		if i > 0 {
			must(t, join(t, a, b))
		}
		if i%8 == 0 {
			x, y := &rank{Conn: a.Conn}, &rank{Conn: b.Conn}
			tasks = append(tasks, func() error { return exchange(x, y, 4096, 600_000, 5000) })
		}
	}
	must(t, together(tasks...))
	if locked := a.registry.Endpoint("ib").(*endpoint).locked.Load(); locked > 32<<20 {
		t.Errorf("%d bytes are registered", locked)
	}
}

func FuzzOffer(f *testing.F) {
	port := address{GBs: 1, MTU: 5, MaxWrite: maxWrite, Near: true, GIDs: []gid{{}}}
	offer, err := json.Marshal(message{Step: stepOffer, Version: protocolVersion, Layout: flow.Small, Ports: []address{port}})
	must(f, err)
	f.Add(offer)
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := readMessage(bytes.NewReader(wire.AppendFrame(nil, data)))
		if err != nil || m.Step != stepOffer {
			return
		}
		pairs := planPairs([2][]address{{port}, m.Ports})
		for _, p := range pairs {
			p.route(0, 1, new(Options))
		}
		if len(pairs) > 2*maxPairs {
			t.Errorf("%d pairs", len(pairs))
		}
	})
}
