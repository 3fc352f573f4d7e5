package netif

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/transport"
)

func up(name string, mbps int, addrs ...string) Interface {
	f := Interface{Name: name, Mbps: mbps, Loopback: name == "lo", up: true, carrier: true}
	for _, a := range addrs {
		f.Addrs = append(f.Addrs, netip.MustParsePrefix(a))
	}
	return f
}

func TestChoose(t *testing.T) {
	lo, eth0 := up("lo", 0, "127.0.0.1/8", "::1/128"), up("eth0", 1000, "fe80::1/64", "10.0.0.1/24")
	docker, veth := up("docker0", 10000, "172.17.0.1/16"), up("veth3f2a", 10000, "fe80::2/64")
	fast := up("eth1", 100000, "10.1.0.1/24")
	unplugged := fast
	unplugged.carrier = false
	toRoot, dockerToRoot := eth0, docker
	toRoot.Routes, dockerToRoot.Routes = true, true
	routed, vpn := up("lo", 0, "127.0.0.1/8", "192.0.2.1/32"), up("mesh0", 0, "100.64.0.1/32")
	vpn.tunnel = true
	routedToRoot, vpnToRoot := routed, vpn
	routedToRoot.Routes, vpnToRoot.Routes = true, true
	uplink := up("up0", 0, "fe80::4/64")
	veth.port = true
	bonds := []Interface{lo, up("bond0.7.1", 0, "fe80::3/64"), up("bond0.7", 0, "10.7.0.1/24"), up("bond0", 0, "10.6.0.1/24")}

	for _, tc := range []struct {
		name string
		have []Interface
		opts Options
		want string
	}{
		{"container interfaces", []Interface{lo, docker, veth, eth0}, Options{}, "eth0 (docker0)"},
		{"only a container bridge", []Interface{lo, docker, veth}, Options{}, "docker0"},
		{"a bridge that routes to the root", []Interface{lo, dockerToRoot, eth0}, Options{}, "docker0 eth0"},
		{"a bridge by name", []Interface{lo, docker, eth0}, Options{Ifname: "docker"}, "docker0"},
		{"exclusion leaves loopback eligible", []Interface{lo, docker, eth0}, Options{Ifname: "^docker0"}, "eth0"},
		{"marks on each name", []Interface{lo, eth0, fast}, Options{Ifname: "^lo, ^eth0"}, "eth1"},
		{"fastest first", []Interface{eth0, fast}, Options{}, "eth1 eth0"},
		{"the route to the root first", []Interface{fast, toRoot}, Options{}, "eth0 eth1"},
		{"no carrier", []Interface{lo, unplugged, eth0}, Options{}, "eth0"},
		{"prefix", bonds, Options{Ifname: "bond0"}, "bond0 bond0.7 (bond0.7.1)"},
		{"whole name", bonds, Options{Ifname: "=bond0"}, "bond0"},
		{"whole name excluded", bonds, Options{Ifname: "^=bond0"}, "bond0.7 (bond0.7.1)"},
		{"link-local by name", bonds, Options{Ifname: "bond0.7.1"}, "bond0.7.1"},
		{"nothing but loopback", []Interface{lo, unplugged}, Options{}, "lo"},
		{"an address on lo", []Interface{routed, uplink, docker}, Options{}, "lo (docker0) (up0)"},
		{"an address on lo beside a LAN", []Interface{routedToRoot, eth0}, Options{}, "eth0 (lo)"},
		{"the rendezvous on an excluded lo", []Interface{routedToRoot, uplink}, Options{Ifname: "^lo"}, "lo (up0)"},
		{"another address on an excluded lo", []Interface{routed, eth0}, Options{Ifname: "^lo"}, "eth0"},
		{"a tunnel", []Interface{lo, vpn, eth0}, Options{}, "eth0 (mesh0)"},
		{"the rendezvous in a tunnel", []Interface{routed, vpnToRoot, eth0}, Options{}, "eth0 (mesh0) (lo)"},
		{"a tunnel by name", []Interface{vpn, eth0}, Options{Ifname: "mesh,eth"}, "mesh0 eth0"},
		{"only a tunnel", []Interface{lo, vpn, docker}, Options{}, "mesh0 (docker0)"},
		{"loopback job on a routed host", []Interface{routed, eth0}, Options{Loopback: true}, "lo"},
		{"loopback job", []Interface{eth0, lo}, Options{Loopback: true}, "lo"},
		{"loopback job under a cluster's setting", []Interface{eth0, lo}, Options{Loopback: true, Ifname: "eth0"}, "lo"},
		{"loopback job that excludes loopback", []Interface{lo}, Options{Loopback: true, Ifname: "^lo"}, "lo"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			all, err := choose(slices.Clone(tc.have), tc.opts)
			if err != nil {
				t.Fatal(err)
			}
			var used []string
			for _, f := range all {
				if f.Used {
					used = append(used, f.Name)
				}
				if f.Standby {
					used = append(used, "("+f.Name+")")
				}
				if f.Loopback && f.Used && !f.Addr(0).IsLoopback() {
					t.Errorf("loopback has the address %v", f.Addr(0))
				}
				if f.Reason == "" {
					t.Errorf("%s has no reason", f.Name)
				}
			}
			if got := strings.Join(used, " "); got != tc.want || len(all) != len(tc.have) {
				t.Errorf("used %q of %d, want %q of %d", got, len(all), tc.want, len(tc.have))
			}
		})
	}
}

func TestUnmetIfnameNamesTheSetting(t *testing.T) {
	down := up("eth1", 0, "10.1.0.1/24")
	down.up = false
	for ifname, cause := range map[string]string{
		"ib0": "eth0 (not selected", "eth1": "eth1 (down)", "=eth": "eth0 (not selected", "^": "names no interface", ",": "names no interface",
	} {
		for _, loopback := range []bool{false, true} {
			have := []Interface{up("lo", 0, "127.0.0.1/8"), up("eth0", 0, "10.0.0.1/24"), down}
			_, err := choose(have, Options{Ifname: ifname, Loopback: loopback})
			setting, ok := errors.AsType[*transport.SettingError](err)
			if !ok || setting.Name != "WEFT_SOCKET_IFNAME" || setting.Value != ifname || !strings.Contains(err.Error(), cause) {
				t.Errorf("%q: got %v, want a setting error with %q", ifname, err, cause)
			}
		}
	}
}

func TestUnknownSpeedsAreAssumed(t *testing.T) {
	for mbps, want := range map[int]int{-1: defaultMbps, 0: defaultMbps, 65535: defaultMbps, 25000: 25000} {
		all, err := choose([]Interface{up("eth0", mbps, "10.0.0.1/24")}, Options{})
		if err != nil || all[0].Mbps != want || all[0].Assumed != (mbps != want) {
			t.Errorf("speed %d: got %+v, %v", mbps, all, err)
		}
	}
}

func TestBothListingsFindLoopback(t *testing.T) {
	home := netip.MustParseAddr("127.0.0.1")
	for _, lister := range []func(netip.Addr) ([]Interface, error){list, listPortably} {
		all, err := lister(home)
		if err == nil {
			all, err = choose(all, Options{Loopback: true})
		}
		if err != nil {
			t.Fatal(err)
		}
		if f := all[0]; !f.Loopback || !f.Routes || f.Addr(0) != home || f.Addrs[0].Bits() != 8 {
			t.Errorf("got %+v, want loopback", f)
		}
	}
}

func TestParsePortRange(t *testing.T) {
	for text, want := range map[string]PortRange{
		"": {}, "40000-40099": {40000, 40099}, "1 - 65535": {1, 65535}, "7000": {7000, 7000}, "80:90": {80, 90},
	} {
		if got, err := ParsePortRange(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"0-5", "9-8", "1-65536", "-5", "5-", "a-b", "1-2-3"} {
		_, err := ParsePortRange(text)
		if setting, ok := errors.AsType[*transport.SettingError](err); !ok || setting.Value != text {
			t.Errorf("%q: got %v, want a setting error", text, err)
		}
	}
}

func TestFullPortRangeNamesTheSetting(t *testing.T) {
	home := netip.MustParseAddr("127.0.0.1")
	l, err := Listen(t.Context(), home, PortRange{})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	port := netip.MustParseAddrPort(l.Addr().String()).Port()
	_, err = Listen(t.Context(), home, PortRange{port, port})
	if setting, ok := errors.AsType[*transport.SettingError](err); !ok || setting.Name != "WEFT_PORT_RANGE" {
		t.Errorf("got %v, want a setting error", err)
	}
}

func FuzzSettings(f *testing.F) {
	for _, seed := range []string{"^=eth0,ib", "40000-40099", "=,:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if ports, err := ParsePortRange(text); err == nil {
			if again, err := ParsePortRange(ports.String()); again != ports || err != nil {
				t.Errorf("%q became %v, then %v, %v", text, ports, again, err)
			}
		}
		if all, err := choose([]Interface{up("eth0", 0, "10.0.0.1/24")}, Options{Ifname: text}); err == nil && !all[0].Used {
			t.Errorf("%q gave neither an interface nor an error", text)
		}
	})
}

func TestListenSkipsReservedPorts(t *testing.T) {
	home := netip.MustParseAddr("127.0.0.1")
	for port := range uint16(1<<16 - 1) {
		if port%3 != 0 {
			defer Reserve(port)()
		}
	}
	for _, ports := range slices.Repeat([]PortRange{{}, {20000, 30000}}, 10) {
		l, err := Listen(t.Context(), home, ports)
		if err != nil || netip.MustParseAddrPort(l.Addr().String()).Port()%3 != 0 {
			t.Fatalf("in %q: got %v, %v", ports, l, err)
		}
		_ = l.Close()
	}
}
