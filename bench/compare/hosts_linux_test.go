package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/bench"
)

var (
	hostsSize      = flag.String("size", "16M", "the size of each call")
	hostsMbit      = flag.Int("mbit", 500, "the rate of each layout's bottleneck")
	hostsLoops     = flag.Int("loops", 1, "the timed calls of each collective")
	hostsPeers     = flag.String("peers", "openmpi5,gloo", "either, both or none of these")
	hostsTCP       = flag.String("tcp", "", "the hosts' congestion control (default: this machine's)")
	hostsDescribed = flag.Bool("described", false, "tell weft the racks and the speeds, which it otherwise measures")

	hostsCollectives = []string{"allreduce", "allgather", "reducescatter", "broadcast", "reduce"}
)

// warmupCalls come before the timed ones, when a loop is a single call.
const warmupCalls = 2

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"hosts": testrank.WithParam(func(o bench.Options) error {
		return testjob.Role(func(ctx context.Context, c *weft.Comm) error { return runAndPause(ctx, c, &o) })()
	})})
}

// sample is one collective's outcome.
type sample struct {
	bench.Row
	Algorithm string
	busiest   float64 // bytes on one link of the bottleneck, for each call
}

// runAndPause has rank 0 report before the first collective and after each, and then
// wait for a byte of input, so that the links' counters are read while they rest.
func runAndPause(ctx context.Context, c *weft.Comm, o *bench.Options) error {
	pause := func(row bench.Row) error {
		if err := c.Barrier(ctx); err != nil || c.Rank() > 0 {
			return errors.Join(err, c.Barrier(ctx))
		}
		err := json.NewEncoder(os.Stdout).Encode(sample{Row: row, Algorithm: algorithmOf(c.Stats(), row.Collective)})
		_, readErr := os.Stdin.Read(make([]byte, 1))
		return errors.Join(err, readErr, c.Barrier(ctx))
	}
	if err := pause(bench.Row{}); err != nil {
		return err
	}
	return bench.Run(ctx, c, o, pause)
}

// algorithmOf finds the one that a collective's large calls took, which the benchmark's own
// small allreduces outnumber.
func algorithmOf(stats weft.Stats, collective string) string {
	for name, calls := range stats.Algorithms {
		if strings.EqualFold(name, collective) {
			return slices.MinFunc(slices.Collect(maps.Keys(calls)), func(a, b string) int { return cmp.Compare(calls[a], calls[b]) })
		}
	}
	return ""
}

// BenchmarkHosts runs five collectives across each layout's bottleneck, and prints a
// table in Markdown. Every program checks its results.
func BenchmarkHosts(b *testing.B) {
	size, err := human.ParseSize(*hostsSize)
	if err != nil || *hostsMbit < 4 || *hostsLoops < 1 {
		b.Fatalf("want a -size, at least 4 -mbit and 1 of -loops: %v", err)
	}
	if testing.Short() {
		size = 256 * kib
	}
	r := &runner{options: &options{peers: strings.FieldsFunc(*hostsPeers, func(c rune) bool { return c == ',' })}, dir: b.TempDir(), log: b.Output()}
	if err := among("-peers", r.peers, []string{"openmpi5", "gloo"}); err != nil {
		b.Fatal(err)
	}
	if len(r.peers) > 0 {
		if err := r.findPeers(b.Context()); err != nil {
			testenv.Missing(b, "%v", err)
		}
	}
	table := "| Layout | Collective | Algorithm | Bytes over the least | Share of the rate | Weft, ms |"
	for _, p := range r.found {
		table += fmt.Sprintf(" %s, ms |", p.version)
	}
	table += "\n|---|---|---|" + strings.Repeat("--:|", 3+len(r.found)) + "\n"
	var congestion string
	for _, l := range layouts {
		b.Run(l.name, func(b *testing.B) {
			c := l.build(b, *hostsMbit)
			congestion = c.useCongestionControl(*hostsTCP)
			for b.Loop() {
				table += c.compare(b, size, r.found)
			}
		})
	}
	fmt.Printf("\nCalls of %v across a bottleneck of %d Mbit/s, with TCP's %s.\n\n%s\n", size, *hostsMbit, congestion, table)
}

// compare returns a layout's rows of the table, and reports its worst figures.
func (c *cluster) compare(b *testing.B, size human.Size, peers []peer) (rows string) {
	samples := c.runWeft(b, size)
	args := []string{"0", fmt.Sprint(*hostsLoops)}
	for _, s := range samples {
		args = append(args, fmt.Sprintf("%s:%d", s.Collective, size))
	}
	var rivals [][]timing
	for _, p := range peers {
		rivals = append(rivals, c.runPeer(b, p, args))
	}
	var excess, shares []float64
	for i, s := range samples {
		least := c.least(s.Collective) * float64(s.Size)
		if s.Wrong > 0 || s.busiest < least {
			b.Fatalf("%s got %d elements wrong, and moved %.0f bytes where %.0f must cross", s.Collective, s.Wrong, s.busiest, least)
		}
		excess = append(excess, s.busiest/least)
		shares = append(shares, 100*8*least/s.Time/float64(c.mbit))
		rows += fmt.Sprintf("| %s | %s | %s | %.2f | %.0f%% | %.0f |", c.name, s.Collective, s.Algorithm, excess[i], shares[i], s.Time/1000)
		for _, times := range rivals {
			rows += fmt.Sprintf(" %.0f |", times[i].clock/1000)
		}
		rows += "\n"
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(slices.Max(excess), "bytes/least")
	b.ReportMetric(slices.Min(shares), "%-of-rate")
	return rows
}

func (c *cluster) runWeft(b *testing.B, size human.Size) (samples []sample) {
	param := testrank.Param(b, bench.Options{
		Collectives: hostsCollectives, Types: []string{"float32"}, Ops: []string{"sum"}, Sizes: []human.Size{size}, Loops: *hostsLoops,
	})
	cmds := make([]*netns.Cmd, c.size())
	for rank := range cmds {
		env := slices.Concat(testrank.Env(rank, len(cmds), c.hosts[0].Addr("eth0"), 29500), c.settings(b, rank, *hostsDescribed), []string{param})
		cmds[rank] = c.hosts[rank/c.ranks].Exec(testrank.Argv(b, "hosts", env...)...)
	}
	resume, _ := cmds[0].StdinPipe()   // Start reports a lack of descriptors too
	reports, _ := cmds[0].StdoutPipe() // likewise
	wait := startAll(b, cmds)
	var before []int64
	for lines := bufio.NewScanner(reports); lines.Scan(); {
		var s sample
		now := c.counters()
		_, err := resume.Write([]byte{0})
		if err := errors.Join(err, json.Unmarshal(lines.Bytes(), &s)); err != nil {
			b.Fatal(err)
		}
		for i := range before {
			s.busiest = max(s.busiest, float64(now[i]-before[i])/float64(warmupCalls+*hostsLoops))
		}
		samples = append(samples, s)
		before = now
	}
	wait()
	return samples[1:]
}

// startAll starts commands, and returns a function that waits for them to succeed.
func startAll(b *testing.B, cmds []*netns.Cmd) (wait func()) {
	var log testenv.Log
	for _, cmd := range cmds {
		cmd.Stderr = &log
		if err := cmd.Start(); err != nil {
			b.Fatal(err)
		}
	}
	return func() {
		for _, cmd := range cmds {
			if err := cmd.Wait(); err != nil {
				b.Fatalf("%v: %v\n%s", cmd, err, &log)
			}
		}
	}
}

// runPeer times each collective. Open MPI uses HAN, its hierarchical ones.
func (c *cluster) runPeer(b *testing.B, p peer, args []string) []timing {
	var cmds []*netns.Cmd
	if p.name == "gloo" {
		cmds = c.gloo(b, p, args)
	} else {
		cmds = c.openMPI(b, p, "--bind-to none --mca mpi_yield_when_idle true --mca coll_han_priority 100", args)
	}
	out := firstOutput(b, cmds)
	times := parseTimes(string(out))
	if len(times) != len(hostsCollectives) {
		b.Fatalf("%s printed %q", p.name, out)
	}
	return times
}

// firstOutput runs commands, and returns what the first printed.
func firstOutput(b *testing.B, cmds []*netns.Cmd) []byte {
	var out bytes.Buffer
	cmds[0].Stdout = &out
	startAll(b, cmds)()
	return out.Bytes()
}

// openMPI uses all the NICs.
func (c *cluster) openMPI(b *testing.B, p peer, settings string, args []string) []*netns.Cmd {
	var slots []string
	for i, host := range c.hosts {
		slots = append(slots, fmt.Sprintf("%s:%d", host.Addr("eth0"), c.ranks))
		if i > 0 {
			c.write(b, host.Addr("eth0"), host.RemoteShell("TMPDIR="+c.dir))
		}
	}
	ssh := c.write(b, "remote", fmt.Sprintf(`exec sh '%s'/"$1" "$@"`, c.dir))
	flags := strings.Fields(fmt.Sprintf("--allow-run-as-root --host %s -n %d --map-by slot --prtemca plm_ssh_no_tree_spawn 1"+
		" --mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include %s --mca coll ^hcoll,ucc %s",
		strings.Join(slots, ","), c.size(), strings.Join(c.nics, ","), settings))
	for _, setting := range keepHeap {
		flags = append(flags, "-x", setting)
	}
	cmd := c.hosts[0].Exec(slices.Concat([]string{p.launcher, "--prtemca", "plm_ssh_agent", "env sh " + ssh}, flags, []string{p.program}, args)...)
	cmd.Env = append(cmd.Env, "TMPDIR="+c.dir)
	return []*netns.Cmd{cmd}
}

// gloo gives each rank the NIC beside it.
func (c *cluster) gloo(b *testing.B, p peer, args []string) (cmds []*netns.Cmd) {
	store := filepath.Join(b.TempDir(), "store")
	for rank := range c.size() {
		cmd := c.hosts[rank/c.ranks].Exec(append([]string{p.launcher, p.program, fmt.Sprint(c.size())}, args...)...)
		cmd.Env = slices.Concat(cmd.Env, keepHeap, []string{
			fmt.Sprint("GLOO_BENCH_RANK=", rank), "GLOO_BENCH_STORE=" + store, "GLOO_BENCH_IFNAME=" + c.nics[rank%len(c.nics)],
		})
		cmds = append(cmds, cmd)
	}
	return cmds
}
