package faulttest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
)

var light = Role{Workload: Workload{MaxBytes: 4 << 10}, Pause: time.Millisecond}

// onRank is a RankEnv that gives one rank settings of its own.
func onRank(odd int, env ...string) func(int) []string {
	return func(rank int) []string {
		if rank != odd {
			return nil
		}
		return env
	}
}

func TestDifferencesFailJoinOnEveryRank(t *testing.T) {
	slow(t)
	for setting, want := range map[string]string{
		"WORLD_SIZE=4":        "world size",
		"RANK=1":              "two processes claim to be rank 1",
		"RANK=0":              "two processes claim to be rank 0",
		"WEFT_ALGO=tree":      `WEFT_ALGO="tree"`,
		"WEFT_REPRODUCIBLE=1": "WEFT_REPRODUCIBLE",
	} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			// With a fourth rank, which never comes, none can join before the odd one has.
			size := 3
			if strings.HasPrefix(setting, "RANK") {
				size = 4
			}
			j := Start(t, Options{Size: 3, Env: []string{fmt.Sprint("WORLD_SIZE=", size)}, RankEnv: onRank(2, setting)})
			wantFailure(t, j, j.Ranks, -1, want)
		})
	}
}

func TestMissingRankIsListed(t *testing.T) {
	slow(t)
	t.Parallel()
	j := Start(t, Options{Size: 3, Env: []string{"WORLD_SIZE=4", "WEFT_TIMEOUT=3s"}})
	wantFailure(t, j, j.Ranks, -1, "missing rank 3")
}

func TestLowDescriptorLimitGetsTheRemedy(t *testing.T) {
	slow(t)
	j := Start(t, Options{Size: 2, Wrap: func(rank int) []string {
		return []string{"sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, []int{256, 20}[rank]), "sh"}
	}})
	wantFailure(t, j, j.Ranks[:1], 1, "limit on open files is 20", "ulimit -n")
}

// listeners returns where a host listens.
func listeners(t *testing.T, h *netns.Host) (addrs []netip.AddrPort) {
	testenv.Program(t, "ss")
	for line := range strings.Lines(h.Run("ss", "--tcp", "--listening", "--numeric", "--no-header")) {
		local := strings.Fields(line)[3]
		addr, err := netip.ParseAddrPort(local)
		if err != nil || addr.Addr().IsUnspecified() {
			t.Fatalf("%s listens at %s", h.Name, local)
		}
		addrs = append(addrs, addr)
	}
	if len(addrs) == 0 {
		t.Fatalf("%s does not listen", h.Name)
	}
	return addrs
}

func TestStrangersHarmNobody(t *testing.T) {
	slow(t)
	const token = "a token that must stay secret"
	gate := filepath.Join(t.TempDir(), "gate")
	j := Start(t, Options{
		Size: 3, Role: light, Env: []string{"WEFT_TOKEN=" + token, "WEFT_LOG=debug", "WEFT_TRANSPORT=socket"},
		Wrap: func(rank int) []string {
			if rank != 2 {
				return nil
			}
			return []string{"sh", "-c", `until [ -e "$0" ]; do sleep 0.05; done; exec "$@"`, gate}
		},
	})
	sendJunk := func(addr string) {
		junk := []string{"GET / HTTP/1.1\r\n\r\n", "weft" + strings.Repeat("\xff", 400), strings.Repeat("\x00", 400)}
		for i := range 8 {
			junk = append(junk, "weft123"[:i])
		}
		for i := range 300 {
			conn, err := net.Dial("tcp", addr)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = conn.Close() })
			_, _ = conn.Write([]byte(junk[i%len(junk)]))
			if i%3 == 0 {
				_ = conn.Close()
			}
		}
	}
	rendezvous := fmt.Sprint("127.0.0.1:", j.Port)
	j.Await(j.Ranks[:1], "listening", func(r *Rank) bool { return slices.Contains(listenersOf(t, r), rendezvous) })
	sendJunk(rendezvous)
	impostor := Start(t, Options{Size: 1, Env: []string{"RANK=2", "WORLD_SIZE=3", "WEFT_TOKEN=a guess", fmt.Sprint("MASTER_PORT=", j.Port)}})
	wantFailure(t, impostor, impostor.Ranks, -1, "WEFT_TOKEN")

	if err := os.WriteFile(gate, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	j.Advance(j.Ranks, 10)
	for _, r := range j.Ranks {
		addrs := listenersOf(t, r)
		if len(addrs) == 0 {
			t.Errorf("rank %d does not listen", r.Number)
		}
		for _, addr := range addrs {
			if !strings.HasPrefix(addr, "127.0.0.1:") && !strings.HasPrefix(addr, "[::1]:") {
				t.Fatalf("a job on loopback listens at %s", addr)
			}
			sendJunk(addr)
		}
	}
	j.Advance(j.Ranks, 50)
	j.Finish(j.Ranks)
	for _, r := range j.Ranks {
		if strings.Contains(r.Log(), token) {
			t.Errorf("rank %d logged the token", r.Number)
		}
	}
}

// listenersOf returns where a rank's own process listens.
func listenersOf(t *testing.T, r *Rank) (addrs []string) {
	out, err := exec.Command(testenv.Program(t, "ss"), "--tcp", "--listening", "--numeric", "--no-header", "--processes").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(out)) {
		if strings.Contains(line, fmt.Sprintf(",pid=%d,", r.cmd.Process.Pid)) {
			addrs = append(addrs, strings.Fields(line)[3])
		}
	}
	return addrs
}

func addDocker(hosts []*netns.Host) {
	for _, h := range hosts {
		h.IP("link add docker0 type veth peer name veth0", "link set veth0 up", "link set docker0 up", "addr add 172.17.0.1/16 dev docker0")
	}
}

// setEtcHosts gives each host an /etc/hosts of its own.
func setEtcHosts(t *testing.T, hosts []*netns.Host, tables ...string) {
	for i, table := range tables {
		hosts[i].Run("sh", "-c", `echo "$0" >"$1/hosts" && mount --bind "$1/hosts" /etc/hosts`, table, t.TempDir())
	}
}

func TestStartsOnAwkwardNetworks(t *testing.T) {
	slow(t)
	for name, prepare := range map[string]func(*testing.T, *netns.Net, *Options){
		"docker0 on every host": func(_ *testing.T, n *netns.Net, _ *Options) {
			addDocker(n.Hosts)
			n.Rail("eth0")
		},
		"a filter that leaves lo": func(_ *testing.T, n *netns.Net, o *Options) {
			addDocker(n.Hosts)
			n.Rail("eth0")
			o.Env = []string{"NCCL_SOCKET_IFNAME=^docker0"}
		},
		"rank 0's name is loopback at home": func(t *testing.T, n *netns.Net, o *Options) {
			n.Rail("eth0")
			o.Master = "host0"
			setEtcHosts(t, n.Hosts, "127.0.1.1 host0", "10.0.0.1 host0")
		},
		"rank 0's name is unknown at home": func(t *testing.T, n *netns.Net, o *Options) {
			n.Rail("eth0")
			o.Master = "host0"
			setEtcHosts(t, n.Hosts, "", "10.0.0.1 host0")
		},
		"only IPv6 in common": func(_ *testing.T, n *netns.Net, o *Options) {
			n.BareRail("eth0")
			n.Hosts[0].AddAddr("eth0", "10.0.0.1/24")
			n.Hosts[0].AddAddr("eth0", "fd00::1/64")
			n.Hosts[1].AddAddr("eth0", "fd00::2/64")
			o.Master = "fd00::1"
		},
		"only link-local addresses": func(_ *testing.T, n *netns.Net, o *Options) {
			n.BareRail("eth0")
			n.Hosts[0].AddAddr("eth0", "fe80::1/64")
			n.Hosts[1].AddAddr("eth0", "fe80::2/64")
			o.Master = "fe80::1%eth0"
		},
		"an interface with no carrier": func(_ *testing.T, n *netns.Net, _ *Options) {
			n.Rail("ens1").Unplug()
			n.Rail("eth0")
		},
		"data on another network than the rendezvous": func(_ *testing.T, n *netns.Net, o *Options) {
			n.Rail("eth0")
			n.Rail("ib0")
			o.Env = []string{"WEFT_SOCKET_IFNAME=ib"}
		},
		"a router between the hosts": func(_ *testing.T, n *netns.Net, _ *Options) {
			router := n.Hosts[2]
			router.Run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
			for i, name := range []string{"eth0", "eth1"} {
				n.Rail(name, n.Hosts[i], router)
				n.Hosts[i].IP("route add default via " + router.Addr(name))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := netns.New(t, 3)
			o := Options{Size: 4, Hosts: n.Hosts[:2], Role: light}
			prepare(t, n, &o)
			j := Start(t, o)
			j.Advance(j.Ranks, 30)
			j.Finish(j.Ranks)
		})
	}
}

func TestListenersKeepToTheirInterfaceAndPorts(t *testing.T) {
	slow(t)
	n := netns.New(t, 2)
	n.Rail("eth0")
	n.Rail("eth1")
	j := Start(t, Options{Size: 4, Hosts: n.Hosts, Role: light, Env: []string{"WEFT_PORT_RANGE=40000-40099", "WEFT_SOCKET_IFNAME==eth1"}})
	j.Advance(j.Ranks, 30)
	for _, h := range n.Hosts {
		for _, addr := range listeners(t, h) {
			if addr.Addr().String() != h.Addr("eth1") || addr.Port()/100 != 400 {
				t.Errorf("%s listens at %v", h.Name, addr)
			}
		}
	}
	j.Finish(j.Ranks)
}

func TestLoopbackIsNeverOfferedToAnotherHost(t *testing.T) {
	slow(t)
	n := netns.New(t, 2)
	n.Rail("eth0")
	j := Start(t, Options{Size: 2, Hosts: n.Hosts, RankEnv: onRank(1, "WEFT_SOCKET_IFNAME=lo")})
	wantFailure(t, j, j.Ranks, 1, "loopback", "WEFT_SOCKET_IFNAME")
}

func TestUnreachableInterfacesAreListed(t *testing.T) {
	slow(t)
	t.Parallel()
	n := netns.New(t, 2)
	n.Rail("eth0")
	n.Rail("eth1").Cut()
	j := Start(t, Options{Size: 2, Hosts: n.Hosts, Env: []string{"WEFT_SOCKET_IFNAME=eth1", "WEFT_TIMEOUT=4s"}})
	j.Await(j.Ranks, "listing what it tried", func(r *Rank) bool {
		failures := r.Status().Failures
		return len(failures) > 0 && strings.Contains(failures[0].Text, "tried "+n.Hosts[1-r.Number].Addr("eth1"))
	})
}
