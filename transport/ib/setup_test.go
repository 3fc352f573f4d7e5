//go:build linux && !nodlopen

package ib

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

func TestECE(t *testing.T) {
	const vendor, other = 1 << 8, 2 << 8
	for name, c := range map[string]struct {
		library    string
		a, b, want int
		off        string
	}{
		"the options that both have": {library: "NEW", a: vendor | 0b011, b: vendor | 0b110, want: 0b010},
		"none in common":             {library: "NEW", a: vendor | 1, b: vendor | 2},
		"two vendors":                {library: "NEW", a: vendor | 1, b: other | 1},
		"only the first has them":    {library: "NEW", a: vendor | 1},
		"only the second has them":   {library: "NEW", b: vendor | 1},
		"off at one end":             {library: "NEW", a: vendor | 1, b: vendor | 1, off: "0"},
		"a library without":          {library: "OLD", a: vendor | 1, b: vendor | 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, c.library, 0)
			opts := Options{QueuePairs: 2}
			must(t, opts.ReadSettings(func(name string) string { return map[string]string{"NCCL_IB_ECE_ENABLE": c.off}[name] }))
			a, b := setup{
				a: f.host(Options{}, fakePort{name: "a0", portSpec: portSpec{ece: c.a}}),
				b: f.host(opts, fakePort{name: "b0", portSpec: portSpec{ece: c.b}}),
			}.connect(t)
			must(t, exchange(a, b, 8, 1<<20))
			if x, y := f.lastConnected("a0").ece, f.lastConnected("b0").ece; x != c.want || y != c.want {
				t.Errorf("the options are %#b and %#b, want %#b", x, y, c.want)
			}
		})
	}
}

func TestAddressResolution(t *testing.T) {
	defer func(pause time.Duration) { resolvePause = pause }(resolvePause)
	resolvePause = 100 * time.Microsecond
	failing := func(t *testing.T, errno syscall.Errno, tries int) (*fabric, setup) {
		f := newFabric(t, "NEW", 0)
		f.system(&system{routeError: int(errno), routeFailures: 2 * tries}) // at both ends
		return f, f.rails(Options{}, 1)
	}
	next := faultconn.New(faultconn.Options{Name: "next"})

	t.Run("the last try succeeds", func(t *testing.T) {
		_, s := failing(t, syscall.ETIMEDOUT, 34)
		a, b := s.connect(t)
		untilCarried(t, a, b, "a0")
	})
	t.Run("every try fails", func(t *testing.T) {
		f, s := failing(t, syscall.ETIMEDOUT, 100)
		mentions(t, join(t, s.open(t, s.a), s.open(t, s.b)), "a0", "b0", "does not resolve")
		if routes := f.counts().routes; routes != 2*35 {
			t.Errorf("the two ends made %d tries", routes)
		}
	})
	t.Run("traffic takes the fallback meanwhile", func(t *testing.T) {
		f, s := failing(t, syscall.ETIMEDOUT, 1<<20)
		s.fallback = next
		a, b := s.connect(t)
		mentions(t, a.log, "WARN", "fallback", "does not resolve")
		exchangeUntil(t, a, b, "35 tries", func() bool { return f.counts().routes >= 2*35 })
		f.system(&system{})
		untilCarried(t, a, b, "a0")
	})
	t.Run("an error that cannot clear is not retried", func(t *testing.T) {
		f, s := failing(t, syscall.ENETUNREACH, 100)
		s.fallback = next
		if a, _ := s.connect(t); a.choice.Transport != "next" || f.counts().routes != 2 {
			t.Errorf("chose %q after %d tries", a.choice.Transport, f.counts().routes)
		}
	})
}

func TestPortThatIsDownAtFirstIsUsedOnceUp(t *testing.T) {
	for _, rails := range []int{1, 2} {
		t.Run(fmt.Sprint(rails, " rails"), func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			s := f.rails(Options{}, rails)
			s.fallback = faultconn.New(faultconn.Options{Name: "next"})
			f.set("a0", linkDown)
			a, b := s.connect(t)
			src, dst := make([]byte, 4<<20), make([]byte, 4<<20)
			a.register(t, src)
			b.register(t, dst)
			must(t, exchange(a, b, 8, 1<<20))
			// Beside one that works, it may well be a port with no cable.
			if warned := strings.Contains(a.log.String(), "WARN"); warned != (rails == 1) {
				t.Errorf("the log has: %s", a.log)
			}
			f.set("a0", linkUp)
			untilCarried(t, a, b, "a0")
			must(t, oneWay(a, b, src, dst))
			if e := a.registry.Endpoint("ib").(*endpoint); len(e.adaptersInUse()) != rails || f.counts().longest < 1<<20 {
				t.Errorf("registered memory does not reach every adapter: %+v", f.counts())
			}
		})
	}
}

func TestHostsWithNoCableConnectQuietlyByTheNextTransport(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	s := f.rails(Options{}, 1)
	f.set("a0", linkDown)
	f.set("b0", linkDown)
	err := join(t, s.open(t, s.a), s.open(t, s.b))
	mentions(t, err, "a0: the port is not active")
	if !errors.Is(err, transport.ErrNotApplicable) {
		t.Errorf("got %v", err)
	}

	s.fallback = faultconn.New(faultconn.Options{Name: "next"})
	a, b := s.connect(t)
	if a.choice.Transport != "next" || strings.Contains(a.log.String(), "WARN") || f.counts().registrations != 0 {
		t.Errorf("chose %q, with %+v", a.choice.Transport, f.counts())
	}
	f.set("a0", linkUp)
	f.set("b0", linkUp)
	exchangeUntil(t, a, b, "a new connection by RDMA", func() bool { return join(t, a, b) == nil && a.choice.Transport == "ib" })
	untilCarried(t, a, b, "a0")
}

func TestPortsThatAreMeantToComeUpAreAwaitedAtBothEnds(t *testing.T) {
	for name, opts := range map[string]Options{"named": {HCA: "a0,b0"}, "cabled": {}} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, "NEW", 0)
			s := f.rails(opts, 1)
			if name == "cabled" {
				s.a.(fakeHost).tree["sys/class/infiniband/a0/ports/1/phys_state"] = &fstest.MapFile{Data: []byte("5: LinkUp\n")}
			}
			s.fallback = faultconn.New(faultconn.Options{Name: "next"})
			f.set("a0", linkDown)
			f.set("b0", linkDown)
			a, b := s.connect(t)
			must(t, exchange(a, b, 8, 1<<20))
			mentions(t, a.log, "WARN", "fallback", "a0: the port is not active")
			f.set("a0", linkUp)
			f.set("b0", linkUp)
			untilCarried(t, a, b, "a0")
		})
	}
}

// Three links, each planned on a port of its own, must not pile up on a fourth.
func TestLatePortTakesItsShareOfAPlannedLink(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	s := f.rails(Options{}, 4)
	f.set("a3", linkDown)
	a, b := s.open(t, s.a), s.open(t, s.b)
	a.devices = []transport.Device{{Name: "a1", Port: 1}}
	b.devices = []transport.Device{{Name: "b1", Port: 1}}
	must(t, join(t, a, b))
	f.set("a3", linkUp)
	untilCarried(t, a, b, "a3")

	const size = 32 << 20
	before := b.traffic()
	must(t, oneWay(a, b, make([]byte, size), make([]byte, size)))
	share := func(port string) float64 { return float64(b.traffic()[port].Received-before[port].Received) / size }
	if late, planned := share("b3"), share("b1"); late < 0.2 || late > 0.3 || late+planned != 1 {
		t.Errorf("the late rail carried %.2f and the planned one %.2f, want 1/4 and 3/4: %v", late, planned, b.traffic())
	}
}

func TestEncryptAlwaysRefusesRDMA(t *testing.T) {
	candidates := []transport.Transport{New(Options{})}
	_, err := transport.Open(t.Context(), transport.Env{Encrypt: transport.EncryptAlways}, candidates, []string{"ib"})
	mentions(t, err, "WEFT_TRANSPORT", "ib: it does not encrypt, and WEFT_ENCRYPT is always")
}

func TestLinkTakesItsChosenPortAndOutlivesIt(t *testing.T) {
	f := newFabric(t, "NEW", 0)
	s := f.rails(Options{}, 3)
	s.place = firstIsNear
	a, b := s.open(t, s.a), s.open(t, s.b)
	src, dst := make([]byte, 1<<20), make([]byte, 1<<20)
	a.register(t, src)
	b.register(t, dst)
	a.devices = []transport.Device{{Name: "a2", Port: 1}}
	b.devices = []transport.Device{{Name: "b2", Port: 1}}
	must(t, join(t, a, b))
	must(t, oneWay(a, b, src, dst))
	if sent, longest := a.traffic()["a2"].Sent, f.counts().longest; sent != 1<<20 || longest != 1<<20 || b.traffic()["b2"].Received != sent {
		t.Errorf("the traffic is %v, in writes of up to %d bytes", a.traffic(), longest)
	}
	f.set("a2", linkDown)
	untilCarried(t, a, b, "a0")
	f.set("a2", linkUp)
	untilCarried(t, a, b, "a2")
}
