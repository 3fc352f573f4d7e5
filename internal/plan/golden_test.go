package plan

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/sched"
)

var update = flag.Bool("update", false, "rewrite testdata and digest.txt")

// cluster describes hosts of the given numbers of ranks, numbered in blocks. Each
// rank is a process, and each host a machine of 64 cores and 100 Gb/s.
func cluster(ranksOnHost ...int) []RankInfo {
	var ranks []RankInfo
	for host, count := range ranksOnHost {
		for range count {
			ranks = append(ranks, RankInfo{
				Host: uint64(host), Machine: uint32(host), Process: uint32(len(ranks)),
				NetMBs: 12_500, LastCPU: 63, CPUs: 64, Shm: true, Network: true,
			})
		}
	}
	return ranks
}

func uniform(hosts, each int) []RankInfo { return cluster(slices.Repeat([]int{each}, hosts)...) }

func with(ranks []RankInfo, edits ...func(*RankInfo)) []RankInfo {
	for i := range ranks {
		for _, edit := range edits {
			edit(&ranks[i])
		}
	}
	return ranks
}

func noShm(r *RankInfo) { r.Shm = false }

func cores(n uint16) func(*RankInfo) { return func(r *RankInfo) { r.LastCPU, r.CPUs = n-1, n } }

func network(mbs uint32) func(*RankInfo) { return func(r *RankInfo) { r.NetMBs = mbs } }

// TestGolden holds plans and schedules to testdata, and Digest to those files
// and to a sweep of random jobs. After a change that is meant, run it with
// -update and read the difference.
func TestGolden(t *testing.T) {
	plans, schedules := goldenPlans(), goldenSchedules()
	golden(t, "testdata/plans.txt", plans)
	golden(t, "testdata/schedules.txt", schedules)
	digest := sha256.New()
	fmt.Fprint(digest, plans, schedules)
	sweep(digest)
	golden(t, "digest.txt", fmt.Sprintf("%.8x", digest.Sum(nil)))
}

func golden(t *testing.T, name, got string) {
	t.Helper()
	if *update {
		if err := os.WriteFile(name, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	gotLines, wantLines := strings.Split(got+"\n(end)", "\n"), strings.Split(string(want)+"\n(end)", "\n")
	for i := range min(len(gotLines), len(wantLines)) {
		if gotLines[i] != wantLines[i] {
			t.Errorf("%s:%d differs; if that is meant, run with -update\n got: %s\nwant: %s", name, i+1, gotLines[i], wantLines[i])
			return
		}
	}
}

func goldenPlans() string {
	var out strings.Builder
	out.WriteString("# Each line is the largest size, up to 1 GiB, of a run of size classes that take one algorithm.\n" +
		"# collective, size, tile x depth: the chosen algorithm and the next two, with their estimates\n")
	for _, job := range []struct {
		name  string
		ranks []RankInfo
		Options
	}{
		{name: "one rank", ranks: cluster(1)},
		{name: "2 ranks, shm", ranks: cluster(2)},
		{name: "8 ranks, shm", ranks: cluster(8)},
		{name: "48 ranks, shm", ranks: cluster(48)},
		{name: "8 ranks on 2 cores, shm", ranks: with(cluster(8), cores(2))},
		{name: "8 ranks, loopback", ranks: with(cluster(8), noShm)},
		{name: "8 ranks on 2 cores, loopback", ranks: with(cluster(8), noShm, cores(2))},
		{name: "6 hosts of 1, unknown network", ranks: with(uniform(6, 1), network(0))},
		{name: "4 hosts of 4, 1 Gb/s", ranks: with(uniform(4, 4), network(125))},
		{name: "4 hosts of 4, 100 Gb/s", ranks: uniform(4, 4)},
		{name: "hosts of 5, 1 and 3, 100 Gb/s, reproducible", ranks: cluster(5, 1, 3), Options: Options{Reproducible: true}},
		{name: "1,024 hosts of 8, 400 Gb/s", ranks: with(uniform(1024, 8), network(50_000))},
	} {
		p := New(job.ranks, job.Options)
		fmt.Fprintf(&out, "\n== %s\n%s\n", job.name, formatGeometry(p))
		for c := range sched.Collective(sched.Collectives) {
			for class := range SizeClasses {
				chosen := p.Choose(c, class)
				if class+1 < SizeClasses && p.Choose(c, class+1).Algo == chosen.Algo {
					continue
				}
				fmt.Fprintf(&out, "%-13v 2^%-2d %7d x %-2d:", c, class, chosen.Tile, chosen.Depth)
				estimates := p.Estimates(c, 1<<class)
				for _, e := range estimates[:min(3, len(estimates))] {
					fmt.Fprintf(&out, "  %s %v", e.Algo, e.Time)
				}
				out.WriteString("\n")
			}
		}
	}
	return out.String()
}

func formatGeometry(p *Planner) string {
	g := p.Geometry(0)
	return fmt.Sprintf("region: %d ranks, %d slots of %d, %d staging buffers of %d (%d for lockstep)",
		g.Ranks, g.Slots, g.SlotBytes, g.Stagings, g.StagingBytes, g.LockstepStagings)
}

func goldenSchedules() string {
	var out strings.Builder
	out.WriteString("# Each algorithm at 16 MiB, for rank 0 (the root) and, if rooted or centred on it, the last rank.\n" +
		"# [parts]  #request  ^phase  @local rank  *weight  +extra blocks  -lag\n")
	for _, algo := range sched.Algos() {
		job, ranks := "3 ranks on one host", cluster(3)
		if strings.HasPrefix(algo, "host-") {
			job, ranks = "hosts of 2 and 1", cluster(2, 1)
		}
		p := New(ranks, Options{Algo: algo})
		for c := range sched.Collective(sched.Collectives) {
			chosen := p.Choose(c, 24)
			if chosen.Algo != algo {
				continue
			}
			fmt.Fprintf(&out, "\n== %s %v, %s\n", algo, c, job)
			fmt.Fprintf(&out, "0: %s\n", formatSchedule(p.Build(chosen, 0, 0, false)))
			if c.Rooted() || strings.HasSuffix(algo, "star") {
				fmt.Fprintf(&out, "2: %s\n", formatSchedule(p.Build(chosen, 2, 0, false)))
			}
		}
	}
	return out.String()
}

func formatSchedule(s *sched.Schedule) string {
	text := fmt.Sprintf("%d frames, %d requests, %d scratch blocks, peers %v", s.Frames, s.Requests, s.Scratch, s.Peers)
	for _, step := range s.Steps {
		text += "\n   " + formatStep(step)
		if step.Extra > 0 {
			text += fmt.Sprint(" +", step.Extra)
		}
		if step.Lag > 0 {
			text += fmt.Sprint(" -", step.Lag)
		}
	}
	return text
}

func formatStep(s sched.Step) string {
	parts := fmt.Sprintf("[%d:%d]", s.Lo, s.Hi)
	switch s.Action {
	case sched.Send:
		return fmt.Sprintf("send %s %s to %d #%d", parts, formatRefs(s.From...), s.Peer, s.Request)
	case sched.Recv:
		return fmt.Sprintf("recv %s %s from %d #%d", parts, formatRefs(s.To), s.Peer, s.Request)
	case sched.Await:
		return fmt.Sprintf("await %d #%d", s.Peer, s.Request)
	case sched.Post:
		return fmt.Sprint("post ^", s.Phase)
	case sched.Wait:
		return fmt.Sprintf("wait @%d ^%d", s.LocalRank, s.Phase)
	case sched.Copy:
		return fmt.Sprintf("copy %s %s > %s", parts, formatRefs(s.From...), formatRefs(s.To, s.Out))
	default:
		return fmt.Sprintf("combine %s %s > %s", parts, formatRefs(s.From...), formatRefs(s.To, s.Out))
	}
}

func formatRefs(refs ...sched.Ref) string {
	words := make([]string, len(refs))
	for i, r := range refs {
		words[i] = [...]string{"_", "src", "dst", "peersrc", "peerdst", "scratch", "staging", "slot"}[r.Space]
		if r.Space != sched.None {
			words[i] += fmt.Sprint(r.Index)
		}
		if r.Owner > 0 {
			words[i] += fmt.Sprint("@", r.Owner)
		}
		if r.Weight > 1 {
			words[i] += fmt.Sprint("*", r.Weight)
		}
	}
	return strings.Join(words, " ")
}

// randomJob puts n ranks on up to the given hosts, of which one has no shm.
func randomJob(rng *rand.Rand, n, hosts int) []RankInfo {
	positions := 1 + rng.IntN(3)
	return with(cluster(n), cores(uint16(1+rng.IntN(min(2*n, 64)))), network(rng.Uint32N(50_000)), func(r *RankInfo) {
		r.Host = uint64(rng.IntN(hosts))
		r.Machine = uint32(r.Host / 2)
		r.Node, r.Pinned = uint16(rng.IntN(positions)), true
		r.Shm = r.Host != 2
	})
}

// sweep writes what is too much to read: every estimate of every algorithm, and
// a random rank's schedule, in jobs of many shapes.
func sweep(w io.Writer) {
	rng := rand.New(rand.NewPCG(5, 5))
	for _, n := range []int{1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 33, 70} {
		for _, ranks := range [][]RankInfo{
			randomJob(rng, n, 1), with(cluster(n), cores(3)), with(randomJob(rng, n, 1), noShm), randomJob(rng, n, 2), randomJob(rng, n, 2+n/2),
		} {
			p := New(ranks, Options{Reproducible: rng.IntN(8) == 0})
			fmt.Fprint(w, formatGeometry(p))
			if p.OneRegion() {
				fmt.Fprint(w, p.Mapped().Tile, formatSchedule(p.Build(p.Mapped(), rng.IntN(n), 0, false)))
			}
			if g := p.OnGPUs(); g != nil {
				for c := range sched.Barrier {
					for _, class := range []int{16, 26} {
						chosen := g.Choose(c, class, class > 16)
						fmt.Fprint(w, OnGPUsFrom, OnOwnGPUsFrom, chosen.Tile, formatSchedule(g.Layout.Build(chosen, n-1, 0, false)))
					}
				}
			}
			for c := range sched.Collective(sched.Collectives) {
				for class := range SizeClasses {
					fmt.Fprint(w, p.Estimates(c, 3<<class/4))
				}
			}
			for _, algo := range sched.Algos() {
				sweepAlgorithm(w, rng, New(ranks, Options{Algo: algo}), algo)
			}
		}
	}
}

func sweepAlgorithm(w io.Writer, rng *rand.Rand, p *Planner, algo string) {
	n := len(p.ranks)
	fmt.Fprint(w, p.Runs(algo))
	for c := range sched.Collective(sched.Collectives) {
		for _, class := range []int{3, 26} {
			chosen := p.Choose(c, class)
			if chosen.Algo != algo {
				continue
			}
			root := 0
			if c.Rooted() {
				root = rng.IntN(n)
			}
			fmt.Fprint(w, p.Estimates(c, 1<<class), chosen.Tile, chosen.Parts, chosen.Depth, chosen.Shared, chosen.Inline, chosen.Lockstep)
			fmt.Fprint(w, formatSchedule(p.Build(chosen, rng.IntN(n), root, rng.IntN(2) == 0)))
		}
	}
}
