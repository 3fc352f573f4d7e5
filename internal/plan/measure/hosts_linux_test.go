package measure_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// These tests run real jobs on hosts made of network namespaces.

var flatRuns = flag.Int("flat-runs", 1, "how many jobs TestAFlatNetworkKeepsItsPlan runs on each network")

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"report": testjob.Role(report), "children": testjob.Role(children), "late": testjob.Role(late)})
}

// seen is the part of a plan's JSON that a measurement decides.
type seen struct {
	Digest string
	Layout []seenHost
}

type seenHost struct {
	Location string
	GBs      float64
	Ranks    []int
}

// hosts returns them in order of their ranks.
func (s seen) hosts() []seenHost {
	return slices.SortedFunc(slices.Values(s.Layout), func(a, b seenHost) int { return a.Ranks[0] - b.Ranks[0] })
}

func (s seen) locations() string {
	var all []string
	for _, h := range s.hosts() {
		all = append(all, h.Location)
	}
	return strings.TrimSpace(strings.Join(all, " "))
}

// report prints the plan, after a sum whose bits, under WEFT_REPRODUCIBLE, show its order.
func report(ctx context.Context, c *weft.Comm) error {
	term := func(rank, i int) float32 {
		return float32(math.Sin(float64(rank*7+i)) * math.Pow(4, float64((rank+i)%7)))
	}
	data := make([]float32, 4<<10)
	for i := range data {
		data[i] = term(c.Rank(), i)
	}
	if err := weft.AllReduce(ctx, c, data, data, weft.Sum); err != nil {
		return err
	}
	for i, got := range data {
		var want float32
		for rank := range c.Size() {
			want += term(rank, i)
		}
		if math.Abs(float64(got-want)) > 0.1 || got != want && os.Getenv("WEFT_REPRODUCIBLE") == "1" {
			return fmt.Errorf("element %d is %v, not %v", i, got, want)
		}
	}
	return c.WritePlan(os.Stdout, "json")
}

const peerTimeout = 8 * time.Second

// late reports once a peer that a probe could not reach would have timed out.
func late(ctx context.Context, c *weft.Comm) error {
	time.Sleep(peerTimeout - 4*time.Second) // the probe waited for 5 s
	return report(ctx, c)
}

// children reports on the job, on its first half, and on all but its last rank.
func children(ctx context.Context, c *weft.Comm) error {
	if err := report(ctx, c); err != nil {
		return err
	}
	half, err := c.Split(ctx, 2*c.Rank()/c.Size(), 0)
	if err != nil {
		return err
	}
	if err := errors.Join(report(ctx, half), half.Close()); err != nil {
		return err
	}
	all, err := c.Split(ctx, 0, 0)
	if err != nil {
		return err
	}
	if err := c.Barrier(ctx); err != nil || c.Rank() == c.Size()-1 {
		return errors.Join(err, all.Close())
	}
	defer all.Close()
	rest, err := all.Shrink(ctx, c.Size()-1)
	if err != nil {
		return err
	}
	return errors.Join(report(ctx, rest), rest.Close())
}

// outcome is what rank 0 printed and logged.
type outcome struct {
	plans []seen
	log   string
}

var measuredIn = regexp.MustCompile(`measured the network.* took=(\S+)`)

func (o outcome) measurements() int { return len(measuredIn.FindAllString(o.log, -1)) }

// run runs a rank on each of the hosts given, and checks that all got one plan.
func run(tb testing.TB, hosts []*netns.Host, role string, env ...string) (o outcome) {
	tb.Helper()
	outputs, logs := make([]bytes.Buffer, len(hosts)), make([]testenv.Log, len(hosts))
	var ranks []*netns.Cmd
	for rank, h := range hosts {
		place := testrank.Env(rank, len(hosts), hosts[0].Addr("eth0"), 29500)
		cmd := h.Exec(testrank.Argv(tb, role, slices.Concat(place, []string{"WEFT_LOG=info"}, env)...)...)
		cmd.Stdout, cmd.Stderr = &outputs[rank], &logs[rank]
		if err := cmd.Start(); err != nil {
			tb.Fatal(err)
		}
		ranks = append(ranks, cmd)
	}
	for rank, cmd := range ranks {
		if err := cmd.Wait(); err != nil {
			tb.Fatalf("rank %d: %v\n%s", rank, err, &logs[rank])
		}
		var plans []seen
		for d := json.NewDecoder(&outputs[rank]); d.More(); {
			plans = append(plans, seen{})
			if err := d.Decode(&plans[len(plans)-1]); err != nil {
				tb.Fatal(err)
			}
		}
		if rank == 0 {
			o = outcome{plans, logs[0].String()}
		} else if plans[0].Digest != o.plans[0].Digest {
			tb.Fatalf("rank %d has plan %v, and rank 0 %v", rank, plans[0], o.plans[0])
		}
	}
	return o
}

// runUntilFound allows a few jobs to find nothing, as they should where the machine is
// so busy that its noise hides the links.
func runUntilFound(t *testing.T, hosts []*netns.Host, role string, env ...string) (o outcome) {
	t.Helper()
	for range 5 {
		o = run(t, hosts, role, env...)
		if o.plans[0].locations() != "" || strings.Contains(o.log, "link is slow") {
			break
		}
		t.Logf("nothing was found:\n%s", o.log)
	}
	t.Log(measuredIn.FindString(o.log))
	return o
}

func newNet(t *testing.T, hosts int) *netns.Net {
	if testing.Short() {
		t.Skip("slow")
	}
	t.Parallel() // they mostly wait for slow links
	return netns.New(t, hosts)
}

func everyOther(hosts []*netns.Host) (some []*netns.Host) {
	for pair := range slices.Chunk(hosts, 2) {
		some = append(some, pair[0])
	}
	return some
}

func TestRacks(t *testing.T) {
	net := newNet(t, 8)
	uplink := net.Rail("eth0").Shape(1000).Rack(10, everyOther(net.Hosts)...)
	const four = "rack0 rack1 rack0 rack1"

	t.Run("are kept by Split and Shrink", func(t *testing.T) {
		o := runUntilFound(t, net.Hosts, "children")
		for i, want := range []string{four + " " + four, four, four + " rack0 rack1 rack0"} {
			if got := o.plans[i].locations(); got != want {
				t.Errorf("communicator %d has locations %q, not %q", i, got, want)
			}
		}
		if o.measurements() != 1 || strings.Contains(o.log, "WARN") {
			t.Errorf("want one measurement and no warning:\n%s", o.log)
		}
	})
	t.Run("leave reproducible sums alone", func(t *testing.T) {
		twoEach := slices.Concat(net.Hosts[:4], net.Hosts[:4])
		if got := runUntilFound(t, twoEach, "report", "WEFT_REPRODUCIBLE=1").plans[0].locations(); got != four {
			t.Errorf("found %q", got)
		}
	})
	for name, job := range map[string]struct {
		hosts     int
		env, want string
	}{
		"WEFT_MEASURE=0": {4, "WEFT_MEASURE=0", ""},
		"labels":         {4, "WEFT_LOCATION=a", "a a a a"},
		"three hosts":    {3, "WEFT_MEASURE=1", ""},
	} {
		t.Run("are not sought with "+name, func(t *testing.T) {
			before, _ := uplink()
			o := run(t, net.Hosts[:job.hosts], "report", job.env)
			if after, _ := uplink(); o.plans[0].locations() != job.want || o.measurements() > 0 || after-before > 256<<10 {
				t.Errorf("found %q, and sent %d bytes:\n%s", o.plans[0].locations(), after-before, o.log)
			}
		})
	}
}

func TestASlowHost(t *testing.T) {
	net := newNet(t, 4)
	net.Rail("eth0").Shape(1000).ShapeHosts(4, net.Hosts[2])
	o := runUntilFound(t, net.Hosts, "report")
	h := o.plans[0].hosts()
	if o.plans[0].locations() != "" || h[0].GBs != h[1].GBs || h[0].GBs != h[3].GBs || 2*h[2].GBs > h[0].GBs {
		t.Errorf("found %v", h)
	}
	if strings.Count(o.log, "link is slow") != 1 || !strings.Contains(o.log, "host=host2 ") {
		t.Errorf("want a warning of host2:\n%s", o.log)
	}
}

func TestAFarSite(t *testing.T) {
	net := newNet(t, 5)
	net.Rail("eth0").Site(10*time.Millisecond, net.Hosts[1], net.Hosts[3])
	if got := runUntilFound(t, net.Hosts, "report").plans[0].locations(); got != "site0 site1 site0 site1 site0" {
		t.Errorf("found %q", got)
	}
}

func TestAPairThatIsCutOffLeavesThePlanFlat(t *testing.T) {
	net := newNet(t, 8)
	net.Rail("eth0")
	// The probes need this pair. A ring does not, and nor does the control plane.
	net.Hosts[1].IP("route add blackhole " + net.Hosts[3].Addr("eth0"))
	net.Hosts[3].IP("route add blackhole " + net.Hosts[1].Addr("eth0"))
	o := run(t, net.Hosts, "late", "WEFT_ALGO=ring", fmt.Sprint("WEFT_PEER_TIMEOUT=", peerTimeout))
	if o.plans[0].locations() != "" || !strings.Contains(o.log, "could not be measured") || !strings.Contains(o.log, "on host1, with host3: no answer") {
		t.Errorf("found %v:\n%s", o.plans[0], o.log)
	}
}

func TestLoopbackIsNotMeasured(t *testing.T) {
	var log testenv.Log
	testjob.Run(t, 4, func(ctx context.Context, c *weft.Comm) error { return c.Barrier(ctx) }, func(c *weft.Config) {
		c.HostID = fmt.Sprint(c.Rank)
		c.Log = slog.New(slog.NewTextHandler(&log, nil))
	})
	if !strings.Contains(log.String(), "rank=0") || strings.Contains(log.String(), "measured") {
		t.Error(&log)
	}
}

func TestAFlatNetworkKeepsItsPlan(t *testing.T) {
	for _, flat := range []struct{ hosts, mbit int }{{4, 0}, {8, 1000}} {
		t.Run(fmt.Sprintf("%d hosts at %d Mbit", flat.hosts, flat.mbit), func(t *testing.T) {
			net := newNet(t, flat.hosts)
			if rail := net.Rail("eth0"); flat.mbit > 0 {
				rail.Shape(flat.mbit)
			}
			want := run(t, net.Hosts, "report", "WEFT_MEASURE=0").plans[0].Digest
			for i := range *flatRuns {
				// On a busy machine a probe may time out, which gives the flat plan too.
				if o := run(t, net.Hosts, "report"); o.plans[0].Digest != want || strings.Count(o.log, "measured") != 1 {
					t.Errorf("job %d has plan %v, not %s:\n%s", i, o.plans[0], want, o.log)
				}
			}
		})
	}
}

// BenchmarkJoin16 reports the time that measuring adds to Join, and how often it is right.
func BenchmarkJoin16(b *testing.B) {
	for _, network := range []struct {
		name          string
		build         func(*netns.Rail, []*netns.Host)
		want, warning string
	}{
		{"flat", func(*netns.Rail, []*netns.Host) {}, "", ""},
		{"racks", func(r *netns.Rail, h []*netns.Host) { r.Rack(200, everyOther(h)...) }, strings.Repeat("rack0 rack1 ", 8), ""},
		{"oversubscribed", func(r *netns.Rail, h []*netns.Host) { r.Rack(500, everyOther(h)...) }, strings.Repeat("rack0 rack1 ", 8), ""},
		{"slow-host", func(r *netns.Rail, h []*netns.Host) { r.ShapeHosts(125, h[5]) }, "", "host=host5 "},
		{"far-site", func(r *netns.Rail, h []*netns.Host) { r.Site(5*time.Millisecond, everyOther(h)...) }, strings.Repeat("site0 site1 ", 8), ""},
	} {
		b.Run(network.name, func(b *testing.B) {
			net := netns.New(b, 16)
			network.build(net.Rail("eth0").Shape(500), net.Hosts)
			var total, longest time.Duration
			right := 0
			for b.Loop() {
				o := run(b, net.Hosts, "report")
				if o.measurements() != 1 {
					b.Fatal(o.log)
				}
				took, err := time.ParseDuration(measuredIn.FindStringSubmatch(o.log)[1])
				if err != nil {
					b.Fatal(err)
				}
				total += took
				longest = max(longest, took)
				if o.plans[0].locations() == strings.TrimSpace(network.want) && strings.Contains(o.log, network.warning) &&
					strings.Count(o.log, "link is slow") == min(1, len(network.warning)) {
					right++
				} else {
					b.Logf("found %v", o.plans[0].hosts())
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(total.Seconds()/float64(b.N), "added-s")
			b.ReportMetric(longest.Seconds(), "longest-s")
			b.ReportMetric(float64(right)/float64(b.N), "right/op")
		})
	}
}
