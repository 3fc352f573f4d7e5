package graph_test

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

// fabric is a machine of A100s with the given number of NVLinks between each pair.
func fabric(tb testing.TB, gpus int, links func(i, j int) int) *graph.Graph {
	var xml strings.Builder
	for i := range gpus {
		fmt.Fprintf(&xml, `<pci busid="g%d"><gpu dev="%[1]d" sm="80">`, i)
		for j := range i {
			fmt.Fprintf(&xml, `<nvlink target="g%d" count="%d"/>`, j, links(i, j))
		}
		xml.WriteString("</gpu></pci>")
	}
	return oneCPU(tb, "%s", &xml)
}

// numaMachine has an AMD NUMA node for each string of elements.
func numaMachine(tb testing.TB, nodes ...string) *graph.Graph {
	xml := "<system>"
	for i, inside := range nodes {
		xml += fmt.Sprintf(`<cpu numaid="%d" vendor="AuthenticAMD">%s</cpu>`, i, inside)
	}
	return parse(tb, xml+"</system>")
}

func nic(name string, gbits int) string {
	return fmt.Sprintf(`<pci busid="%s" link_speed="32" link_width="16"><nic><net name="%[1]s" speed="%d000"/></nic></pci>`, name, gbits)
}

const gen4GPU = `<pci class="0x03" link_speed="16" link_width="16"/>`

func TestRingTotals(t *testing.T) {
	for name, c := range map[string]struct {
		g     *graph.Graph
		hosts int
		gbs   float64
		bound string // the far end of the first link that sets it
	}{
		"NVSwitch":       {parse(t, sample(t)), 1, 370.8, "nvswitch"},
		"a narrow NIC":   {parse(t, sample(t)), 4, 3*48 + 24, "nic:0000:13:00.0"},
		"mesh of 4":      {fabric(t, 4, func(int, int) int { return 4 }), 1, 240, "gpu:g0"},
		"mesh of 8":      {fabric(t, 8, func(int, int) int { return 1 }), 1, 140, "gpu:g0"},
		"mesh of 10":     {fabric(t, 10, func(int, int) int { return 1 }), 1, 180, "gpu:g0"},
		"opposite rings": {numaMachine(t, gen4GPU, gen4GPU, gen4GPU, gen4GPU), 1, 24, "gpu:"},
		"NUMA nodes":     {numaMachine(t, "", "", ""), 1, 32, "cpu:1"},
		"unequal rails":  {numaMachine(t, nic("a", 1)+nic("b", 97)), 3, 12.25, "net:a"},
		"ring pairs":     {numaMachine(t, nic("a", 400), nic("b", 400)), 2, 32, "cpu:1"},
		"through Intel":  {parse(t, `<system><cpu vendor="GenuineIntel">`+gen4GPU+gen4GPU+`</cpu></system>`), 1, 20, "gpu:"},
	} {
		t.Run(name, func(t *testing.T) {
			plan := planAndCheck(t, alike(c.g, c.hosts))
			if bound := c.g.Nodes[c.g.Links[plan.BoundLinks[0]].To].ID; plan.GBs() != c.gbs || plan.BoundGBs != c.gbs || bound != c.bound {
				t.Errorf("%g GB/s of %g, set by the link to %s; want all of %g, set by %s", plan.GBs(), plan.BoundGBs, bound, c.gbs, c.bound)
			}
		})
	}
}

func TestChannelsKeepToTheirRails(t *testing.T) {
	paired := numaMachine(t, nic("a", 400), nic("b", 400))
	for _, c := range []struct {
		g              *graph.Graph
		hosts, changes int
	}{{parse(t, sample(t)), 3, 0}, {paired, 6, 0}, {paired, 5, 1}} {
		for _, ring := range planAndCheck(t, alike(c.g, c.hosts)).Channels {
			changes := 0
			for host, leg := range ring.Legs {
				if leg.Out != ring.Legs[(host+1)%c.hosts].In {
					changes++
				}
			}
			if changes != c.changes || ring.RailChanges != changes {
				t.Errorf("%d hosts: a ring changes rails %d times and reports %d, want %d", c.hosts, changes, ring.RailChanges, c.changes)
			}
		}
	}
}

func TestHostsThatDiffer(t *testing.T) {
	whole := numaMachine(t, nic("a", 80)+nic("b", 80)+nic("c", 80))
	degraded := numaMachine(t, nic("a", 40)+nic("c", 80))
	hosts := []graph.Host{{whole, whole.Seats(2)}, {degraded, degraded.Seats(5)}, {whole, whole.Seats(1)}}
	plan := planAndCheck(t, hosts)
	var got []string
	for _, ring := range plan.Channels {
		got = append(got, fmt.Sprint(ring.GBs, ring.RailChanges, " ", whole.Nodes[ring.Legs[0].Out].Name, degraded.Nodes[ring.Legs[1].In].Name))
	}
	if want := []string{"10 0 cc", "5 0 aa"}; !slices.Equal(got, want) || plan.BoundHost != 1 {
		t.Errorf("rings %q bound by host %d, want %q and host 1", got, plan.BoundHost, want)
	}
}

func TestEqualChannels(t *testing.T) {
	hosts := alike(parse(t, sample(t)), 2)
	for _, o := range []graph.PlanOptions{{Equal: true}, {Channels: 14}} {
		plan := checkedPlan(t, hosts, true, o)
		if count := max(7, o.Channels); len(plan.Channels) != count || plan.Channels[0].GBs*float64(count) != 168 || plan.GBs() != 168 {
			t.Errorf("%+v: got %+v", o, plan)
		}
	}
}

func TestBadJobs(t *testing.T) {
	g, bare := parse(t, sample(t)), numaMachine(t, "")
	for want, hosts := range map[string][]graph.Host{
		"at least one host":   nil,
		"at least one rank":   {{Graph: g}},
		"no GPU or NUMA node": {{Graph: g, Seats: []int{1000}}},
		"no NIC":              alike(bare, 2),
		"all alike":           {{g, g.Seats(1)}, {g, g.Seats(2)}},
	} {
		if _, err := graph.PlanRings(hosts, graph.PlanOptions{Equal: true}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// randomMachine hangs GPUs and NICs of any speed in a random PCI tree.
func randomMachine(tb testing.TB, random *rand.Rand) *graph.Graph {
	gpus, nics := 0, 0
	var device func(depth int) string
	device = func(depth int) string {
		link := fmt.Sprintf(`link_speed="%d" link_width="%d"`, 8<<random.IntN(3), 4<<random.IntN(3))
		switch kind := random.IntN(3); {
		case nics == 0 || kind == 0:
			nics++
			return fmt.Sprintf(`<pci busid="n%d" %s><nic><net name="n%[1]d" speed="%[3]d" gdr="%d"/></nic></pci>`, nics, link, 1000*(1+random.IntN(400)), random.IntN(2))
		case depth < 2 && kind == 1:
			return fmt.Sprintf(`<pci %s>%s%s</pci>`, link, device(depth+1), device(depth+1))
		}
		gpus++
		return fmt.Sprintf(`<pci busid="g%d" %s><gpu sm="90"><nvlink target="g%d" count="%d" tclass="0x03"/></gpu></pci>`, gpus, link, random.IntN(gpus), random.IntN(4))
	}
	xml := "<system>"
	vendor := []string{"GenuineIntel", "AuthenticAMD"}[random.IntN(2)]
	for range 1 + random.IntN(3) {
		xml += fmt.Sprintf(`<cpu vendor="%s">%s%s</cpu>`, vendor, device(0), device(0))
	}
	return parse(tb, xml+"</system>")
}

// The digest is of plans made on amd64. CI also runs this test on arm64, where
// Go would fuse any product that was not rounded.
func TestRandomJobsFitAndAreTheSameEverywhere(t *testing.T) {
	if testing.Short() {
		t.Skip("takes seconds")
	}
	random, digest := rand.New(rand.NewPCG(3, 4)), fnv.New64a()
	for range 15 {
		var hosts []graph.Host
		for range 1 + random.IntN(2) {
			g := randomMachine(t, random)
			hosts = append(hosts, slices.Repeat([]graph.Host{{g, g.Seats(random.IntN(3) * 3)}}, 1+random.IntN(2))...)
		}
		plan := planAndCheck(t, hosts)
		if plan.GBs() < 0.9*plan.BoundGBs {
			t.Errorf("%g GB/s is far from the bound of %g", plan.GBs(), plan.BoundGBs)
		}
		for _, ring := range plan.Channels {
			fmt.Fprintln(digest, ring.GBs, ring.Ranks(), ring.Legs[0].In)
		}
	}
	if got, want := digest.Sum64(), uint64(0xcabc37bd988406d0); got != want {
		t.Errorf("digest %#x, want %#x; update it if the search was meant to change", got, want)
	}
}
