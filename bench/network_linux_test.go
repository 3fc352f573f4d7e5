package bench_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/bench"
)

// BenchmarkShapedNetwork runs an allreduce, with no settings, between hosts made
// of network namespaces. It reports how much of the links' rate that uses.
// TCP's headers leave about 95%.
func BenchmarkShapedNetwork(b *testing.B) {
	for _, job := range []struct {
		name               string
		hosts, ranks, size int
		mbits              []int
	}{
		{"rails=300+900Mbit", 2, 2, 32 << 20, []int{300, 900}},
		{"hosts=4x2/rail=1Gbit", 4, 8, 64 << 20, []int{1000}},
	} {
		b.Run(job.name, func(b *testing.B) {
			if testing.Short() {
				job.size /= 32
			}
			net := netns.New(b, job.hosts)
			var bytesPerSecond float64
			for i, mbit := range job.mbits {
				net.Rail(fmt.Sprint("eth", i)).Shape(mbit)
				bytesPerSecond += float64(mbit) * 1e6 / 8
			}
			program := buildWeft(b)
			var seconds float64
			for b.Loop() {
				seconds += allReduceOn(b, net, program, job.ranks, job.size)
			}
			seconds /= float64(b.N)
			// No allreduce sends less than this from each host.
			least := 2 * float64(job.size) * float64(job.hosts-1) / float64(job.hosts)
			b.ReportMetric(seconds*1e9, "ns/op")
			b.ReportMetric(100*least/seconds/bytesPerSecond, "%-of-links")
		})
	}
}

// BenchmarkDelayedNetwork shows how many trips over a slow link a small allreduce
// takes on 8 hosts: recursive doubling needs 3, a tree 6 and a ring 14.
func BenchmarkDelayedNetwork(b *testing.B) {
	const hosts, ranks = 8, 16
	const delay = 10 * time.Millisecond
	net := netns.New(b, hosts)
	program := buildWeft(b)
	net.DelayedRail("eth0", delay)
	loopTime := "2s" // ranks leave a barrier several delays apart, which only a long loop hides
	if testing.Short() {
		loopTime = "0s"
	}
	for _, algo := range []string{"", "host-tree", "host-ring"} {
		b.Run("algo="+cmp.Or(algo, "planned"), func(b *testing.B) {
			b.Setenv("WEFT_ALGO", algo)
			var seconds float64
			for b.Loop() {
				seconds += allReduceOn(b, net, program, ranks, 1024, "--loop-time", loopTime, "--loops", "1")
			}
			b.ReportMetric(seconds/float64(b.N)*1e9, "ns/op")
			b.ReportMetric(seconds/float64(b.N)/delay.Seconds(), "delays")
		})
	}
}

func buildWeft(b *testing.B) string {
	program := filepath.Join(b.TempDir(), "weft")
	if out, err := exec.Command("go", "build", "-o", program, "../cmd/weft").CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, out)
	}
	return program
}

// allReduceOn runs weft bench with the ranks placed round-robin on the hosts, which is
// the worst order for a naive ring, and returns the seconds that a call takes.
func allReduceOn(b *testing.B, net *netns.Net, program string, ranks, size int, flags ...string) float64 {
	reports := make([]bytes.Buffer, ranks)
	onEach(b, ranks, func(rank int) error {
		cmd := net.Hosts[rank%len(net.Hosts)].Exec(append([]string{program, "bench", "--sizes", fmt.Sprint(size), "--format", "json"}, flags...)...)
		cmd.Env = append(cmd.Env, testrank.Env(rank, ranks, net.Hosts[0].Addr("eth0"), 29500)...)
		cmd.Stdout, cmd.Stderr = &reports[rank], b.Output()
		return cmd.Run()
	})
	var rows []bench.Row
	if err := json.Unmarshal(reports[0].Bytes(), &rows); err != nil || len(rows) != 1 || rows[0].Wrong != 0 {
		b.Fatalf("rank 0 reported %q: %v", &reports[0], err)
	}
	return rows[0].Time / 1e6
}
