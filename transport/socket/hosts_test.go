package socket

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
)

const (
	railDown = `level=WARN msg="socket: a rail is down`
	railBack = `msg="socket: a rail is back"`
)

func newNet(t *testing.T, hosts int) *netns.Net {
	t.Helper()
	if testing.Short() {
		t.Skip("starts processes in network namespaces")
	}
	t.Parallel()
	return netns.New(t, hosts)
}

// shareOf returns the part of a host's bytes that leaves by eth0 and not eth1,
// over the next rounds.
func shareOf(p *process, h *netns.Host, rounds int) float64 {
	before0, _ := h.Bytes("eth0")
	before1, _ := h.Bytes("eth1")
	p.rounds(rounds)
	after0, _ := h.Bytes("eth0")
	after1, _ := h.Bytes("eth1")
	return float64(after0-before0) / float64(after0-before0+after1-before1)
}

// awaitShare waits until eth0's share is between low and high.
func awaitShare(p *process, h *netns.Host, low, high float64) {
	p.t.Helper()
	for start := time.Now(); ; {
		share := shareOf(p, h, 40)
		if low <= share && share <= high {
			return
		}
		if time.Since(start) > hung/2 {
			p.t.Fatalf("eth0 carries %.2f of %s's bytes, want %.2f to %.2f", share, h.Name, low, high)
		}
	}
}

// addBridge gives a host an interface that leads nowhere.
func addBridge(n *netns.Net, h *netns.Host, name, prefix string) {
	n.BareRail(name, h)
	h.AddAddr(name, prefix)
}

func TestReachesThePeerWithNoSettings(t *testing.T) {
	for name, build := range map[string]func(n *netns.Net, a, b *netns.Host){
		"beside container interfaces": func(n *netns.Net, a, b *netns.Host) {
			for _, h := range n.Hosts[:2] {
				addBridge(n, h, "docker0", "172.17.0.1/16")
				addBridge(n, h, "br-5e1f", "172.18.0.1/16")
				addBridge(n, h, "veth9a", "fe80::9/64")
			}
			n.Rail("eth0", a, b)
		},
		"beside a subnet that is not shared": func(n *netns.Net, a, b *netns.Host) {
			addBridge(n, a, "aaa", "192.168.1.1/24")
			addBridge(n, b, "aaa", "192.168.1.2/24")
			n.Rail("eth0", a, b)
		},
		"beside an interface with no carrier": func(n *netns.Net, a, b *netns.Host) {
			n.Rail("aaa", a, b).Unplug(b)
			n.Rail("eth0", a, b)
		},
		"over IPv6, the only family in common": func(n *netns.Net, a, b *netns.Host) {
			n.BareRail("eth0", a, b)
			a.AddAddr("eth0", "10.0.0.1/24")
			a.AddAddr("eth0", "fd00::1/64")
			b.AddAddr("eth0", "fd00::2/64")
		},
		"over IPv6, where IPv4 leads nowhere": func(n *netns.Net, a, b *netns.Host) {
			n.Rail("eth0", a, b)
			a.AddAddr("eth0", "fd00::1/64")
			b.AddAddr("eth0", "fd00::2/64")
			a.IP("neighbour replace " + b.Addr("eth0") + " lladdr 02:00:00:00:00:99 dev eth0")
		},
		"over link-local addresses": func(n *netns.Net, a, b *netns.Host) {
			n.BareRail("eth0", a, b)
			a.AddAddr("eth0", "fe80::1/64")
			b.AddAddr("eth0", "fe80::2/64")
		},
		"through a router": func(n *netns.Net, a, b *netns.Host) {
			router := n.Hosts[2]
			router.Run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
			for i, h := range []*netns.Host{a, b} {
				rail := fmt.Sprint("eth", i)
				n.BareRail(rail, h, router)
				router.AddAddr(rail, fmt.Sprintf("10.88.0.%d/26", 1+64*i))
				h.AddAddr(rail, fmt.Sprintf("10.88.0.%d/26", 18+50*i))
				h.IP("route add default via " + router.Addr(rail))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(t, 3)
			build(n, n.Hosts[0], n.Hosts[1])
			a, b := startEnds(t, n.Hosts, endConfig{})
			a.rounds(5)
			stopEnds(a, b)
			if sent, _ := n.Hosts[0].Bytes("eth0"); sent < 5*256<<10 || a.count("WARN")+b.count("WARN") > 0 {
				t.Errorf("eth0 sent %d bytes; want all the messages, and no warning", sent)
			}
		})
	}
}

func TestAnUnreachablePeerListsWhatWasTried(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0").Cut()
	n.Rail("eth1").Cut()
	a, b := startEnds(t, n.Hosts, endConfig{Options: Options{PeerTimeout: time.Millisecond}})
	for _, p := range []*process{a, b} {
		p.fails("eth0 to eth0", "10.0.0.2", "eth1 to eth1", "10.1.0.2", "WEFT_SOCKET_IFNAME")
	}
}

func TestLoopbackIsNeverOfferedToAnotherHost(t *testing.T) {
	n := newNet(t, 2)
	for _, h := range n.Hosts {
		addBridge(n, h, "docker0", "172.17.0.1/16")
	}
	a, b := startEnds(t, n.Hosts, endConfig{Options: Options{Ifname: "^docker0"}})
	a.fails("only loopback")
	b.fails("only loopback")
	if sent, _ := n.Hosts[0].Bytes("lo"); sent > 0 {
		t.Errorf("%d bytes were sent over loopback", sent)
	}
}

func TestListensOnlyWhereItIsTold(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0")
	n.Rail("eth1")
	a, b := startEnds(t, n.Hosts, endConfig{Options: Options{Ifname: "eth1", PortRange: "40000-40009"}})
	a.rounds(1)
	for _, h := range n.Hosts {
		listeners := strings.Fields(h.Run("ss", "--no-header", "--listening", "--tcp", "--numeric"))
		if want := h.Addr("eth1") + ":4000"; len(listeners) != 5 || !strings.HasPrefix(listeners[3], want) {
			t.Errorf("%s listens on %q, want only %sx", h.Name, listeners, want)
		}
	}
	stopEnds(a, b)
}

func TestStripesByNominalSpeed(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0")
	n.Rail("eth1")
	a, b := startEnds(t, n.Hosts, endConfig{Near: map[string]float64{"eth0": 0.001, "eth1": 0.004}})
	for _, h := range n.Hosts {
		awaitShare(a, h, 0.17, 0.23)
	}
	stopEnds(a, b)
}

func TestUsesEveryNICOnOneSubnet(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0")
	n.BareRail("eth1")
	for i, h := range n.Hosts {
		h.AddAddr("eth1", fmt.Sprintf("10.0.0.%d/24", 101+i))
	}
	a, b := startEnds(t, n.Hosts, endConfig{})
	for _, h := range n.Hosts {
		awaitShare(a, h, 0.3, 0.7)
	}
	stopEnds(a, b)
}

func TestShiftsLoadOffASlowRail(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0").Shape(100)
	n.Rail("eth1").Shape(400)
	a, b := startEnds(t, n.Hosts, endConfig{Size: 1 << 20})
	for _, h := range n.Hosts {
		awaitShare(a, h, 0.1, 0.3)
	}
	stopEnds(a, b)
}

func TestLeavesALostRailAndTakesItBack(t *testing.T) {
	near := map[string]float64{"eth0": 1}
	for name, tc := range map[string]struct {
		cfg       endConfig
		unplug    bool
		low, high float64 // eth0's share while all is well
	}{
		"silent":          {endConfig{}, false, 0.3, 0.7},
		"no carrier":      {endConfig{Options: Options{Streams: 2}}, true, 0.3, 0.7},
		"workers":         {endConfig{Options: Options{Workers: 2}, Size: 2 * minChunk}, false, 0.3, 0.7},
		"short messages":  {endConfig{Size: 2000}, false, 0.9, 1},
		"with a stand-by": {endConfig{Near: near}, true, 0.99, 1},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(t, 2)
			rail := n.Rail("eth0")
			n.Rail("eth1")
			handleError, restore := rail.Cut, rail.Mend
			if tc.unplug {
				handleError, restore = rail.Unplug, rail.Plug
			}
			a, b := startEnds(t, n.Hosts, tc.cfg)
			awaitShare(a, n.Hosts[0], tc.low, tc.high)

			handleError(n.Hosts[1])
			lost := time.Now()
			a.await(railDown, 1)
			b.await(railDown, 1)
			a.rounds(2)
			t.Logf("traffic moved after %v", time.Since(lost))

			restore(n.Hosts[1])
			a.await(railBack, 1)
			awaitShare(a, n.Hosts[1], tc.low, tc.high)
			stopEnds(a, b)
			if got := a.count(railDown); got != 1 {
				t.Errorf("%d warnings, want 1", got)
			}
		})
	}
}

func TestOutlastsAnOutageOfTheOnlyRail(t *testing.T) {
	n := newNet(t, 2)
	rail := n.Rail("eth0")
	a, b := startEnds(t, n.Hosts, endConfig{})
	a.rounds(1)
	rail.Cut()
	a.await("cannot reach a peer", 1)
	rail.Mend()
	a.rounds(5)
	stopEnds(a, b)
}

func TestOutlastsResetsFromOutside(t *testing.T) {
	n := newNet(t, 2)
	n.Rail("eth0")
	n.Rail("eth1")
	a, b := startEnds(t, n.Hosts, endConfig{})
	for i := range 20 {
		a.rounds(2)
		if n.Hosts[i%2].ResetTCP() == 0 {
			t.Fatal("there was nothing to reset")
		}
	}
	a.rounds(2)
	stopEnds(a, b)
}

func TestTheFirstDialOutlastsAnOutage(t *testing.T) {
	n := newNet(t, 2)
	rail := n.Rail("eth0")
	rail.Cut()
	a, b := startEnds(t, n.Hosts, endConfig{})
	a.await("cannot reach a peer", 1)
	time.Sleep(5 * time.Second) // the rest of the outage, past several dials
	rail.Mend()
	a.rounds(2)
	stopEnds(a, b)
}

// Each case ends the sender before the receiver asks for anything.
func TestFinishedSendsOutliveTheirSender(t *testing.T) {
	for name, tc := range map[string]struct{ exits, outage, reset bool }{
		"Close in an outage":   {outage: true},
		"a reset after Close":  {reset: true},
		"an exit":              {exits: true},
		"an exit in an outage": {exits: true, outage: true},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(t, 2)
			rail := n.Rail("eth0")
			cfg := endConfig{Last: 4, Size: 60_000, Exits: tc.exits}
			if tc.outage {
				cfg.Size = 1000 // all fit the kernel's buffer
			}
			a, b := startEnds(t, n.Hosts, cfg)
			a.await(roundMark, 1)
			b.await(roundMark, 1)
			if tc.outage {
				rail.Cut()
			}
			a.stdin.Close()
			a.await(roundMark, 2)
			if tc.outage && !tc.exits {
				a.await("cannot reach a peer", 1)
			}
			if tc.exits {
				_ = a.wait()
			}
			rail.Mend()
			if err := a.wait(); err != nil {
				t.Fatal(err)
			}
			if tc.reset {
				n.Hosts[1].Run("ss", "--tcp", "--kill", "state", "connected")
			}
			stopEnds(b, a)
		})
	}
}

func TestAnEndWithNoDescriptorsSaysSo(t *testing.T) {
	for end, name := range []string{"dialler", "listener"} {
		t.Run(name, func(t *testing.T) {
			n := newNet(t, 2)
			n.Rail("eth0")
			// Two streams need two descriptors, and one more for a moment.
			for free := range 3 {
				cfg := endConfig{Options: Options{Streams: 1}}
				cfg.Free[end] = 1 + free
				a, b := startEnds(t, n.Hosts, cfg)
				[]*process{a, b}[end].fails("too many open files", "ulimit -n")
			}
		})
	}
}
