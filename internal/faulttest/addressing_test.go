package faulttest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
)

// onHosts starts one rank on each host.
func onHosts(t *testing.T, hosts []*netns.Host, master string, env ...string) *Job {
	return Start(t, Options{Size: len(hosts), Hosts: hosts, Master: master, Env: env, Role: Role{Workload: Workload{MaxBytes: 256 << 10}}})
}

// wantRunning checks that the job's data flows over an interface of a host.
func wantRunning(j *Job, h *netns.Host, ifname string) {
	j.Advance(j.Ranks, 5)
	j.AwaitTraffic(h, ifname)
	j.Finish(j.Ranks)
}

// wantAddressingFault checks that every rank fails with the cause, and takes nobody for dead.
func wantAddressingFault(t *testing.T, j *Job, part string) {
	t.Helper()
	j.Await(j.Ranks, "a failure", func(r *Rank) bool { return len(r.Status().Failures) > 0 })
	for _, r := range j.Ranks {
		if text := r.Status().Failures[0].Text; !strings.Contains(text, "both run") || !strings.Contains(text, part) {
			t.Fatalf("rank %d: want an error that says both run, with %q\n%v", r.Number, part, j)
		}
	}
}

func nft(t *testing.T, h *netns.Host, script string) {
	testenv.Program(t, "nft")
	h.Run("nft", script)
}

func TestAddressesThatOnlyRoutesDeliverTo(t *testing.T) {
	slow(t)
	for name, tc := range map[string]struct {
		decoy bool // a LAN that does not reach the peer
		env   []string
	}{"alone": {}, "beside a dead LAN": {decoy: true}, "under ^lo": {env: []string{"NCCL_SOCKET_IFNAME=^lo,docker"}}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			net := netns.New(t, 2)
			net.BareRail("up0")
			for i, h := range net.Hosts {
				h.AddAddr("up0", fmt.Sprintf("fe80::%d/64", i+1))
				h.AddAddr("lo", fmt.Sprintf("192.0.2.%d/32", i+1))
				h.IP(fmt.Sprintf("route add 192.0.2.0/24 src 192.0.2.%d via inet6 fe80::%d dev up0", i+1, 2-i))
				nft(t, h, "add table ip6 f; add chain ip6 f in { type filter hook input priority 0; }; add rule ip6 f in meta l4proto tcp drop")
			}
			if tc.decoy {
				net.Rail("eth0").Cut()
			}
			wantRunning(onHosts(t, net.Hosts, "192.0.2.1", tc.env...), net.Hosts[0], "up0")
		})
	}
}

func TestATunnelCarriesDataOnlyWhereNothingElseReaches(t *testing.T) {
	slow(t)
	for name, tc := range map[string]struct {
		master, want string
		env          []string
		lanBlocked   bool
	}{
		"rendezvous on the LAN":    {master: "10.0.0.1", want: "eth0"},
		"rendezvous in the tunnel": {master: "100.64.0.1", want: "eth0"},
		"the only way":             {master: "100.64.0.1", want: "mesh", lanBlocked: true},
		"named":                    {master: "100.64.0.1", want: "mesh", env: []string{"WEFT_SOCKET_IFNAME=mesh"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			net := netns.New(t, 2)
			net.Rail("eth0")
			for i, h := range net.Hosts {
				if err := h.Exec(strings.Fields(fmt.Sprintf("ip link add mesh type vxlan id 1 dstport 4789 dev eth0 remote 10.0.0.%d", 2-i))...).Run(); err != nil {
					testenv.Missing(t, "needs VXLAN: %v", err)
				}
				h.IP("link set mesh up")
				h.AddAddr("mesh", fmt.Sprintf("100.64.0.%d/24", i+1))
				if tc.lanBlocked {
					nft(t, h, "add table ip f; add chain ip f in { type filter hook input priority 0; }; add rule ip f in iifname eth0 meta l4proto tcp drop")
				}
			}
			wantRunning(onHosts(t, net.Hosts, tc.master, tc.env...), net.Hosts[0], tc.want)
			all, _ := net.Hosts[0].Bytes("eth0")
			if tunnelled, _ := net.Hosts[0].Bytes("mesh"); tc.want != "mesh" && tunnelled > all/10 {
				t.Errorf("%d of %d bytes went through the tunnel", tunnelled, all)
			}
		})
	}
}

// bridged puts a container behind the NAT of each host that has ports to forward,
// all with one address. It returns where the ranks run.
func bridged(t *testing.T, forwarded ...string) (ranks []*netns.Host) {
	n := len(forwarded)
	net := netns.New(t, 2*n)
	net.Rail("eth0", net.Hosts[:n]...)
	for i, ports := range forwarded {
		host, container := net.Hosts[i], net.Hosts[n+i]
		if ports == "" {
			ranks = append(ranks, host)
			continue
		}
		net.BareRail("docker0", host, container)
		host.AddAddr("docker0", "172.17.0.1/16")
		container.IP("link set docker0 down", "link set docker0 name eth0 up")
		container.AddAddr("eth0", "172.17.0.2/16")
		container.IP("route add default via 172.17.0.1")
		host.Run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
		nft(t, host, fmt.Sprintf(`add table ip nat
add chain ip nat pre { type nat hook prerouting priority -100; }; add chain ip nat post { type nat hook postrouting priority 100; }
add rule ip nat pre ip daddr %s tcp dport { %s } dnat to 172.17.0.2
add rule ip nat post ip saddr 172.17.0.0/16 masquerade`, host.Addr("eth0"), ports))
		ranks = append(ranks, container)
	}
	return ranks
}

func TestContainersBehindNAT(t *testing.T) {
	slow(t)
	const all, rendezvous, noContainer = "29500, 40000-40099", "29500", ""
	for name, tc := range map[string]struct {
		forwarded []string
		runs      bool
	}{
		"all ports forwarded":        {[]string{all, all, all}, true},
		"one rank behind NAT":        {[]string{noContainer, rendezvous}, true},
		"rank 0 behind NAT":          {[]string{rendezvous, noContainer}, true},
		"only the rendezvous":        {[]string{rendezvous, rendezvous}, false},
		"two that reach only rank 0": {[]string{noContainer, rendezvous, rendezvous, rendezvous}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hosts := bridged(t, tc.forwarded...)
			j := onHosts(t, hosts, "10.0.0.1", "WEFT_PORT_RANGE=40000-40099")
			if tc.runs {
				wantRunning(j, hosts[0], "eth0")
			} else {
				wantAddressingFault(t, j, "behind NAT")
			}
		})
	}
}

func TestAFirewallThatAdmitsOnlyTheRendezvous(t *testing.T) {
	slow(t)
	for _, verdict := range []string{"drop", "reject with tcp reset"} {
		t.Run(verdict, func(t *testing.T) {
			t.Parallel()
			net := netns.New(t, 3)
			net.Rail("eth0")
			for _, h := range net.Hosts {
				nft(t, h, "add table ip f; add chain ip f in { type filter hook input priority 0; }; "+
					"add rule ip f in iifname eth0 tcp dport != 29500 tcp flags & (syn|ack) == syn "+verdict)
			}
			wantAddressingFault(t, onHosts(t, net.Hosts, ""), "WEFT_PORT_RANGE")
		})
	}
}

func TestHostsThatReachOnlyRank0(t *testing.T) {
	slow(t)
	t.Parallel()
	net := netns.New(t, 4)
	for i, h := range net.Hosts[1:] {
		net.Rail(fmt.Sprint("eth", i), net.Hosts[0], h)
		h.IP(fmt.Sprintf("route add 10.0.0.1 dev eth%d", i))
	}
	wantAddressingFault(t, onHosts(t, net.Hosts, ""), "check routes")
}

func TestAPathThatDropsLargePackets(t *testing.T) {
	slow(t)
	for name, tc := range map[string]struct {
		mtu, passes int // of the hosts, and of a filter; the switch has 1500
		later       bool
	}{"jumbo hosts": {9000, 9000, false}, "a tunnel on the way": {1500, 1280, false}, "during the job": {1500, 1420, true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			net := netns.New(t, 2)
			net.Rail("eth0")
			for _, h := range net.Hosts {
				h.IP(fmt.Sprint("link set eth0 gso_max_segs 1 mtu ", tc.mtu))
			}
			narrow := func() { // one direction is enough
				nft(t, net.Hosts[1], fmt.Sprintf("add table ip f; add chain ip f in { type filter hook input priority 0; }; "+
					"add rule ip f in iifname eth0 meta length > %d drop", tc.passes))
			}
			if !tc.later {
				narrow()
			}
			j := onHosts(t, net.Hosts, "")
			if tc.later {
				j.Advance(j.Ranks, 5)
				narrow()
			}
			wantRunning(j, net.Hosts[0], "eth0")
			if log := j.Ranks[0].Log() + j.Ranks[1].Log(); !strings.Contains(log, "same MTU") {
				t.Errorf("no warning names the MTU\n%v", j)
			}
		})
	}
}
