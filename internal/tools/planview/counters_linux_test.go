package planview_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/planview"
)

const callBytes = 16 << 20

func TestMain(m *testing.M) { testrank.Main(m, testrank.Roles{"count": testjob.Role(countBytes)}) }

// counted is what a rank reports.
type counted struct {
	Plan  json.RawMessage
	Ports map[string]map[string][2]int64 // sent and received on its host, by collective and interface
}

func interfaceBytes() (map[string][2]int64, error) {
	links, err := netlink.LinkList()
	counters := map[string][2]int64{}
	for _, l := range links {
		counters[l.Attrs().Name] = [2]int64{int64(l.Attrs().Statistics.TxBytes), int64(l.Attrs().Statistics.RxBytes)}
	}
	return counters, err
}

// countBytes runs each collective once, and reads the kernel's counters around it.
func countBytes(ctx context.Context, c *weft.Comm) error {
	src, dst := slices.Repeat([]int32{1}, callBytes/4), make([]int32, callBytes/4)
	block, n := len(src)/c.Size(), int32(c.Size())
	report := counted{Ports: map[string]map[string][2]int64{}}
	for _, call := range []struct {
		name string
		run  func() error
		want int32 // in dst[0], on rank 0
	}{
		{"ReduceScatter", func() error { return weft.ReduceScatter(ctx, c, dst[:block], src, weft.Sum) }, n},
		{"AllGather", func() error { return weft.AllGather(ctx, c, dst, src[:block]) }, 1},
		{"AllReduce", func() error { return weft.AllReduce(ctx, c, dst, src, weft.Sum) }, n},
		{"AllToAll", func() error { return weft.AllToAll(ctx, c, dst, src) }, 1},
		{"Reduce", func() error { return weft.Reduce(ctx, c, dst, src, weft.Sum, 0) }, n},
		{"Broadcast", func() error { return weft.Broadcast(ctx, c, dst, 0) }, n},
		{"Gather", func() error { return weft.Gather(ctx, c, dst, src[:block], 0) }, 1},
		{"Scatter", func() error { return weft.Scatter(ctx, c, dst[:block], src, 0) }, 1},
	} {
		before, err := interfaceBytes()
		if err := errors.Join(err, c.Barrier(ctx), call.run(), c.Barrier(ctx)); err != nil {
			return err
		}
		after, err := interfaceBytes()
		if err := errors.Join(err, c.Barrier(ctx)); err != nil {
			return err
		}
		if c.Rank() == 0 && dst[0] != call.want {
			return fmt.Errorf("%s gave %d, not %d", call.name, dst[0], call.want)
		}
		for name, now := range after {
			after[name] = [2]int64{now[0] - before[name][0], now[1] - before[name][1]}
		}
		report.Ports[call.name] = after
	}
	var plan bytes.Buffer
	if err := c.WritePlan(&plan, "json"); err != nil {
		return err
	}
	report.Plan = plan.Bytes()
	return json.NewEncoder(os.Stdout).Encode(report)
}

// layout is a job on hosts made of namespaces, with interface ethI beside NUMA node I.
type layout struct {
	ranksPerHost, ports int
	mbits               []int // of each host's ports, as its topology file gives it
	locations           []string
	pinned              bool
	railOnly            bool // the rails share one subnet, but no switch joins them
}

func (l layout) network(t *testing.T) *netns.Net {
	net := netns.New(t, len(l.mbits))
	for _, host := range net.Hosts {
		// With boot ids of their own they plan as separate machines, whose cores are not shared.
		host.Run("mount", "--bind", "/proc/sys/kernel/hostname", "/proc/sys/kernel/random/boot_id")
	}
	for port := range l.ports {
		name := fmt.Sprint("eth", port)
		if !l.railOnly {
			net.Rail(name)
			continue
		}
		net.BareRail(name)
		for i, host := range net.Hosts {
			// Or else a host would answer for all its addresses on any rail.
			host.Run("sh", "-c", "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce; echo 0 >rp_filter; echo 0 >../"+name+"/rp_filter")
			host.AddAddr(name, fmt.Sprintf("10.0.%d.%d/16", port, i+1))
		}
	}
	return net
}

// run returns what `weft plan` is asked, and the report of each host's first rank.
func (l layout) run(t *testing.T) (planview.Job, []counted) {
	net := l.network(t)
	job := planview.Job{Hosts: len(net.Hosts), RanksPerHost: l.ranksPerHost, Locations: l.locations, Pinned: l.pinned, FromFile: true, Cores: runtime.NumCPU()}
	var files []string
	for _, mbit := range l.mbits {
		xml := "<system>"
		for port := range l.ports {
			xml += fmt.Sprintf(`<cpu numaid="%d"><nic><net name="eth%[1]d" speed="%d"/></nic></cpu>`, port, mbit)
		}
		file := filepath.Join(t.TempDir(), "topo.xml")
		err := os.WriteFile(file, []byte(xml+"</system>"), 0o600)
		g, readErr := graph.ReadFile(file)
		if err := errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		files = append(files, file)
		job.Machines = append(job.Machines, g)
	}
	reports := make([]counted, len(net.Hosts))
	size := len(net.Hosts) * l.ranksPerHost
	cmds := make([]*netns.Cmd, size)
	for rank := range cmds {
		host, local := rank/l.ranksPerHost, rank%l.ranksPerHost
		env := append(testrank.Env(rank, size, net.Hosts[0].Addr("eth0"), 29500), "WEFT_TOPO_FILE="+files[host], "WEFT_MEASURE=0")
		if l.pinned {
			env = append(env, fmt.Sprint("WEFT_DEVICE=numa:", local))
		}
		if l.locations != nil {
			env = append(env, "WEFT_LOCATION="+l.locations[host%len(l.locations)])
		}
		cmds[rank] = net.Hosts[host].Exec(testrank.Argv(t, "count", env...)...)
	}
	testrank.Each(size, func(rank int) {
		var log testenv.Log
		cmds[rank].Stderr = &log
		out, err := cmds[rank].Output()
		if err == nil && rank%l.ranksPerHost == 0 {
			err = json.Unmarshal(out, &reports[rank/l.ranksPerHost])
		}
		wantWarning := rank == 0 && slices.Min(l.mbits) < slices.Max(l.mbits)
		if err != nil || strings.Contains(log.String(), "host=host2 slow_hosts=1") != wantWarning {
			t.Errorf("rank %d: %v\n%s", rank, err, &log)
		}
	})
	if t.Failed() {
		t.FailNow()
	}
	return job, reports
}

// TestCountersMatchThePlan holds the kernel's counters on every port to those of
// `weft plan`, and to those of the running job's own plan.
func TestCountersMatchThePlan(t *testing.T) {
	const fast = 10_000
	for name, l := range map[string]layout{
		"2 hosts of 4":         {ranksPerHost: 4, ports: 1, mbits: []int{fast, fast}},
		"each beside its port": {ranksPerHost: 4, ports: 4, mbits: []int{fast, fast}, pinned: true},
		"across two racks":     {ranksPerHost: 1, ports: 1, mbits: slices.Repeat([]int{fast}, 8), locations: []string{"hall.a", "hall.b"}},
		"a slow host":          {ranksPerHost: 2, ports: 1, mbits: []int{fast, fast, fast / 10, fast}},
		"rail-only":            {ranksPerHost: 2, ports: 2, mbits: []int{fast, fast}, pinned: true, railOnly: true},
	} {
		t.Run(name, func(t *testing.T) {
			if testing.Short() && !l.railOnly {
				t.Skip("takes seconds")
			}
			job, reports := l.run(t)
			var digests []string
			for source, text := range map[string][]byte{"weft plan": render(t, job, (*planview.Report).WriteJSON), "the job": reports[0].Plan} {
				var plan view.Plan
				if err := json.Unmarshal(text, &plan); err != nil {
					t.Fatal(err)
				}
				digests = append(digests, plan.Digest)
				if got, want := compareCounters(t, source, &plan, reports), len(reports[0].Ports)*job.Hosts*l.ports; got != want {
					t.Errorf("%s gives %d of %d counters", source, got, want)
				}
			}
			if digests[0] != digests[1] {
				t.Errorf("the two plans have the digests %v", digests)
			}
		})
	}
}

func compareCounters(t *testing.T, source string, plan *view.Plan, reports []counted) (compared int) {
	for _, call := range plan.Calls {
		var log []string
		for _, want := range call.Ports {
			var host int
			if _, err := fmt.Sscanf(want.Host, "host%d", &host); err != nil {
				t.Fatal(err)
			}
			got, ran := reports[host].Ports[call.Collective][want.Port]
			if !ran {
				continue
			}
			compared++
			log = append(log, fmt.Sprintf("%.2f/%.2f", float64(got[0])/callBytes, float64(got[1])/callBytes))
			for way, bytes := range []int64{want.Sent, want.Received} {
				// An idle direction still carries acknowledgements and heartbeats.
				if max(got[way]-bytes, bytes-got[way]) > max(bytes/10, callBytes/100) {
					t.Errorf("%s by %s: %s counted %v on %s, and %s has %d sent and %d received",
						call.Collective, call.Algorithm, want.Host, got, want.Port, source, want.Sent, want.Received)
				}
			}
		}
		if log != nil && source == "the job" {
			t.Logf("%-13s %-12s %s", call.Collective, call.Algorithm, strings.Join(log, " "))
		}
	}
	return compared
}
