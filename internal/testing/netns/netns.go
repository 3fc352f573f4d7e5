// Package netns builds hosts out of Linux namespaces, for tests and benchmarks.
// It needs root, iproute2 and util-linux; nothing it makes can reach outside.
//
//	net := netns.New(t, 2)
//	net.Rail("eth0")
//	net.Rail("eth1").Shape(300)
//	cmd := net.Hosts[1].Exec("ping", net.Hosts[0].Addr("eth0"))
package netns

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// Net is a set of hosts and the switch between them. It ends with the test.
type Net struct {
	Hosts []*Host

	tb     testing.TB
	fabric *Host // holds the bridges
	rails  int
}

// New makes hosts named host0, host1 and so on, which have only loopback so far.
func New(tb testing.TB, hosts int) *Net {
	tb.Helper()
	if runtime.GOOS != "linux" {
		tb.Skip("needs Linux's network namespaces")
	}
	testenv.Root(tb)
	testenv.Program(tb, "ip")
	testenv.Program(tb, "nsenter")
	n := &Net{tb: tb}
	n.fabric = n.newHost("switch")
	for i := range hosts {
		n.Hosts = append(n.Hosts, n.newHost(fmt.Sprint("host", i)))
	}
	return n
}

func (n *Net) newHost(name string) *Host {
	n.tb.Helper()
	h := &Host{Name: name, tb: n.tb, addrs: map[string]string{}}
	h.boot()
	h.IP("link set lo up")
	return h
}

// Rail is one switched network. Each of its hosts has an interface of its name.
type Rail struct {
	Name string

	net   *Net
	hosts []*Host
	ports map[*Host]string // the switch's end of each cable
}

// Rail joins the hosts, or all of them if none is given. On the k-th rail made,
// from 0, Hosts[i] gets the address 10.k.0.(i+1)/24.
func (n *Net) Rail(name string, hosts ...*Host) *Rail {
	n.tb.Helper()
	subnet := n.rails
	r := n.BareRail(name, hosts...)
	for i, h := range n.Hosts {
		if _, ok := r.ports[h]; ok {
			h.AddAddr(name, fmt.Sprintf("10.%d.0.%d/24", subnet, i+1))
		}
	}
	return r
}

// BareRail is Rail without addresses.
func (n *Net) BareRail(name string, hosts ...*Host) *Rail {
	n.tb.Helper()
	if len(hosts) == 0 {
		hosts = n.Hosts
	}
	r := &Rail{Name: name, net: n, hosts: hosts, ports: map[*Host]string{}}
	bridge := fmt.Sprint("br", n.rails)
	n.rails++
	script := []string{"link add " + bridge + " type bridge mcast_snooping 0", "link set " + bridge + " up"}
	for i, h := range hosts {
		port := fmt.Sprintf("%sp%d", bridge, i)
		r.ports[h] = port
		script = append(script,
			fmt.Sprintf("link add %s type veth peer name %s netns %s", port, name, h.pid),
			fmt.Sprintf("link set %s master %s up", port, bridge))
	}
	n.fabric.IP(script...)
	for _, h := range hosts {
		h.IP("link set "+name+" addrgenmode none", "link set "+name+" up")
	}
	r.awaitForwarding()
	return r
}

// awaitForwarding waits out the moment that a bridge takes to notice a carrier.
func (r *Rail) awaitForwarding() {
	r.net.tb.Helper()
	for _, port := range r.ports {
		deadline := time.Now().Add(30 * time.Second)
		for !strings.Contains(r.net.fabric.IP("link show "+port), "state UP") {
			if time.Now().After(deadline) {
				r.net.tb.Fatalf("%s did not come up", r.Name)
			}
			time.Sleep(5 * time.Millisecond)
		}
	}
}

// Shape limits what each host sends on the rail, and what it receives, to mbit
// Mbit/s.
func (r *Rail) Shape(mbit int) *Rail {
	r.net.tb.Helper()
	testenv.Program(r.net.tb, "tc")
	// The bucket holds one offloaded packet, or a millisecond's worth.
	limit := fmt.Sprintf("tbf rate %dmbit burst %d latency 50ms", mbit, max(72<<10, mbit*125))
	for _, h := range r.hosts {
		h.Run(strings.Fields("tc qdisc replace dev " + r.Name + " root " + limit)...)
		r.net.fabric.Run(strings.Fields("tc qdisc replace dev " + r.ports[h] + " root " + limit)...)
	}
	return r
}

// Cut silently drops the packets of the hosts given, or of all, as a failed
// switch does: every interface keeps its carrier.
func (r *Rail) Cut(hosts ...*Host) { r.eachPort(hosts, func(string) string { return "nomaster" }) }

// Mend undoes Cut.
func (r *Rail) Mend(hosts ...*Host) {
	r.eachPort(hosts, func(port string) string {
		bridge, _, _ := strings.Cut(port, "p")
		return "master " + bridge
	})
}

// Unplug takes the carrier from the interfaces of the hosts given, or of all.
func (r *Rail) Unplug(hosts ...*Host) { r.eachPort(hosts, func(string) string { return "down" }) }

// Plug undoes Unplug.
func (r *Rail) Plug(hosts ...*Host) { r.eachPort(hosts, func(string) string { return "up" }) }

func (r *Rail) eachPort(hosts []*Host, change func(port string) string) {
	if len(hosts) == 0 {
		hosts = r.hosts
	}
	var script []string
	for _, h := range hosts {
		script = append(script, "link set "+r.ports[h]+" "+change(r.ports[h]))
	}
	r.net.fabric.IP(script...)
}
