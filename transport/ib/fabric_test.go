//go:build linux && !nodlopen

package ib

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/internal/host/dl"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
)

// fabric is the fake library of testdata/fakeverbs.c, for one test.
type fabric struct {
	path string

	reset  func(seed uint32)
	add    func(name string, spec *portSpec, gids *[16][16]byte) int32
	link   func(port int32, state int32)
	count  func(*counts)
	system func(*system)
	last   func(port int32, out *connected)

	ports map[string]int32
}

// These mirror the C file.
type (
	portSpec  struct{ ethernet, lid, mtu, width, speed, speedEx, portSpeed, maxMessage, flags, network, ece int }
	counts    struct{ objects, misuses, sends, polls, otherCalls, writes, signaled, inlined, plain, relaxed, longest, routes, registrations, dmabufs, reads int }
	connected struct{ mtu, global, dlid, gidIndex, sl, tc, pkey, timeout, retries, ece int }
	system    struct{ needsForkInit, tooLate, hugePages, routeError, routeFailures, dmabufError int }
)

const (
	linkUp           = iota
	linkCut          // silently: writes fail, and the port stays active
	linkDown         // with an event, and no completion
	smallPacketsOnly // a switch with a lower MTU
)

var fabrics = map[string]*fabric{}

// newFabric compiles the library on first use. With a seed, writes lag. When the
// test ends, nothing may be left open or have been misused.
func newFabric(tb testing.TB, version string, seed uint32) *fabric {
	tb.Helper()
	f := fabrics[version]
	if f == nil {
		if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
			testenv.Missing(tb, "needs the libibverbs headers: %v", err)
		}
		f = &fabric{path: testenv.CC(tb, "", "-shared", "-fPIC", "-O1", "-Wall", "-Wl,-Bsymbolic", "-D"+version, "testdata/fakeverbs.c")}
		lib, err := dl.Open(f.path) // it stays loaded after the file has gone
		must(tb, err)
		must(tb, lib.Bind(map[string]any{"fake_reset": &f.reset, "fake_add": &f.add, "fake_link": &f.link, "fake_count": &f.count, "fake_system": &f.system, "fake_last": &f.last}))
		fabrics[version] = f
	}
	f.ports = map[string]int32{}
	f.reset(seed)
	tb.Cleanup(func() {
		if c := f.counts(); c.objects != 0 || c.misuses != 0 {
			tb.Errorf("%d verbs objects are left, and %d calls were misuse", c.objects, c.misuses)
		}
	})
	return f
}

func (f *fabric) counts() (c counts) {
	f.count(&c)
	return c
}

func (f *fabric) lastConnected(name string) (c connected) {
	f.last(f.ports[name], &c)
	return c
}

func (f *fabric) set(name string, state int32) { f.link(f.ports[name], state) }

// fakePort is a one-port adapter. By default it is 4X NDR InfiniBand.
type fakePort struct {
	name string
	portSpec
	rate string
	gids map[int]string // an address, then " v1" or " v2" for RoCE
}

// fakeHost is a transport that sees only its own ports.
type fakeHost struct {
	library string
	tree    fstest.MapFS
	opts    Options
}

func (fakeHost) Name() string { return "ib" }

func (h fakeHost) Open(_ context.Context, env transport.Env) (transport.Endpoint, error) {
	return open(snapshot{h.tree}, h.library, h.opts, env)
}

func (f *fabric) host(opts Options, ports ...fakePort) fakeHost {
	h := fakeHost{f.path, fstest.MapFS{}, opts}
	for _, p := range ports {
		serial := len(f.ports) + 1
		p.lid = cmp.Or(p.lid, serial)
		p.mtu = cmp.Or(p.mtu, 5)
		p.width, p.speed = cmp.Or(p.width, 2), cmp.Or(p.speed, 128)
		p.maxMessage = cmp.Or(p.maxMessage, 1<<30)
		if p.gids == nil {
			p.gids = map[int]string{0: fmt.Sprintf("fe80::%d", serial)}
		}
		var table [16][16]byte
		for index, entry := range p.gids {
			addr, _, _ := strings.Cut(entry, " ")
			table[index] = netip.MustParseAddr(addr).As16()
		}
		f.ports[p.name] = f.add(p.name, &p.portSpec, &table)
		layer := []string{"InfiniBand", "Ethernet"}[p.ethernet]
		maps.Copy(h.tree, portTree(p.name, layer, cmp.Or(p.rate, ndr), p.gids))
	}
	return h
}

// rails gives each of two hosts, a and b, that many InfiniBand ports.
func (f *fabric) rails(opts Options, n int) setup {
	var ports [2][]fakePort
	for i := range n {
		ports[0] = append(ports[0], fakePort{name: fmt.Sprint("a", i)})
		ports[1] = append(ports[1], fakePort{name: fmt.Sprint("b", i)})
	}
	return setup{a: f.host(opts, ports[0]...), b: f.host(opts, ports[1]...)}
}

// pair gives each of two hosts one port, by default named a0 and b0.
func (f *fabric) pair(opts Options, a, b fakePort) setup {
	a.name, b.name = cmp.Or(a.name, "a0"), cmp.Or(b.name, "b0")
	return setup{a: f.host(opts, a), b: f.host(opts, b)}
}
