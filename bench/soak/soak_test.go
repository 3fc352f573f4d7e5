// Package soak runs real jobs, with every result checked, while connections are
// reset, rails flap, and ranks are killed and frozen at random moments. A wrong
// result or a hang fails it. It needs root, iproute2 and util-linux:
//
//	go test ./bench/soak -bench . -benchtime 1x
package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/faulttest"
	"github.com/weftccl/weft/internal/testing/netns"
)

var (
	resets  = flag.Int("resets", 5000, "TCP connections to reset")
	flaps   = flag.Int("flaps", 100, "times to take a rail down and bring it back")
	kills   = flag.Int("kills", 120, "ranks to kill")
	freezes = flag.Int("freezes", 10, "ranks to freeze")
	atOnce  = flag.Int("jobs", 10, "jobs whose rails flap at the same time")
)

func TestMain(m *testing.M) { faulttest.Main(m) }

func role(pause time.Duration) faulttest.Role {
	return faulttest.Role{Workload: faulttest.Workload{Seed: rand.Uint64(), MaxBytes: 1 << 20}, Pause: pause}
}

func twoRails(b *testing.B, hosts int) (*netns.Net, [2]*netns.Rail) {
	n := netns.New(b, hosts)
	return n, [2]*netns.Rail{n.Rail("eth0"), n.Rail("eth1")}
}

// tally is what a soak has done.
type tally struct {
	faults, steps int
	times         []time.Duration
}

// finish ends a job cleanly, and counts its checked steps.
func (t *tally) finish(j *faulttest.Job, ranks []*faulttest.Rank) {
	j.Finish(ranks)
	t.steps += ranks[0].Status().Steps
}

func (t *tally) report(b *testing.B, faults, times string) {
	if len(t.times) == 0 {
		b.Skip("no faults were asked for")
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(t.faults), faults)
	b.ReportMetric(float64(t.steps), "checked-steps")
	slices.Sort(t.times)
	b.ReportMetric(t.times[len(t.times)/2].Seconds()*1e3, "median-ms-"+times)
	b.ReportMetric(t.times[len(t.times)-1].Seconds()*1e3, "worst-ms-"+times)
}

// BenchmarkResets resets all of a host's connections, data and control, again and
// again, from before the job has joined.
func BenchmarkResets(b *testing.B) {
	n, _ := twoRails(b, 3)
	j := faulttest.Start(b, faulttest.Options{Size: 6, Hosts: n.Hosts, Role: role(0)})
	var t tally
	for t.faults < *resets {
		time.Sleep(rand.N(100 * time.Millisecond))
		t.faults += n.Hosts[rand.IntN(3)].ResetTCP()
		if began := time.Now(); j.Ranks[0].Status().Steps > 0 && rand.IntN(2) == 0 || t.faults >= *resets {
			j.Advance(j.Ranks, 2)
			t.times = append(t.times, time.Since(began))
		}
	}
	t.finish(j, j.Ranks)
	t.report(b, "resets", "to-resume")
}

// BenchmarkFlaps takes one of two rails from a host, by its carrier or silently,
// waits until the job goes on without it, gives it back, and waits until it is used.
func BenchmarkFlaps(b *testing.B) {
	type flappingJob struct {
		*faulttest.Job
		hosts []*netns.Host
		rails [2]*netns.Rail
		rail  *netns.Rail
		mend  func(...*netns.Host)
		from  int // the steps done when it was lost
	}
	jobs := make([]*flappingJob, *atOnce)
	for i := range jobs {
		n, rails := twoRails(b, 2)
		jobs[i] = &flappingJob{hosts: n.Hosts, rails: rails, Job: faulttest.Start(b, faulttest.Options{
			Size: 2 + i%4/3, Hosts: n.Hosts, Role: role(20 * time.Millisecond),
			Env: []string{"WEFT_PEER_TIMEOUT=10s"},
		})}
	}
	var t tally
	for _, s := range jobs {
		s.Advance(s.Ranks, 20)
	}
	for ; t.faults < *flaps; t.faults += len(jobs) {
		for _, s := range jobs {
			s.rail = s.rails[rand.IntN(2)]
			lose, mend := s.rail.Cut, s.rail.Mend
			if rand.IntN(2) == 0 {
				lose, mend = s.rail.Unplug, s.rail.Plug
			}
			s.mend = mend
			lose(s.hosts[rand.IntN(2)])
			s.from = s.Ranks[0].Status().Steps
		}
		for _, s := range jobs {
			s.Await(s.Ranks[:1], "going on without a rail", func(r *faulttest.Rank) bool { return r.Status().Steps > s.from+15 })
			s.mend()
		}
		for _, s := range jobs {
			s.AwaitTraffic(s.hosts[0], s.rail.Name)
		}
		if testing.Verbose() {
			b.Logf("%d flaps after %v", t.faults+len(jobs), b.Elapsed().Round(time.Second))
		}
	}
	for _, s := range jobs {
		t.finish(s.Job, s.Ranks)
		t.times = append(t.times, s.Ranks[0].Status().Longest)
	}
	t.report(b, "flaps", "longest-step")
}

// BenchmarkKills kills ranks one after another, some of them while the others
// are shrinking. Jobs have one to three hosts, or a host for each rank.
func BenchmarkKills(b *testing.B) {
	n, _ := twoRails(b, 8)
	var t tally
	for jobs := 0; t.faults < *kills; jobs++ {
		o := faulttest.Options{Size: 8, Hosts: n.Hosts[:[]int{1, 8, 2, 3}[jobs%4]], Role: role(0)}
		o.Elastic = true
		j := faulttest.Start(b, o)
		alive := j.Ranks
		for j.Advance(alive, 3); len(alive) > 2; j.Advance(alive, 3) {
			time.Sleep(rand.N(50 * time.Millisecond))
			alive = t.signalOne(b, j, alive, syscall.SIGKILL)
			if len(alive) > 2 && rand.IntN(3) == 0 {
				second := rand.IntN(len(alive))
				alive[second].Signal(syscall.SIGKILL)
				alive = slices.Delete(alive, second, second+1)
				t.faults++
			}
			j.Await(alive, "shrinking", func(r *faulttest.Rank) bool { return r.Status().Size == len(alive) })
		}
		t.finish(j, alive)
	}
	t.report(b, "kills", "until-all-know")
}

// BenchmarkFreezes stops ranks, and times the verdict from the peer timeout on.
func BenchmarkFreezes(b *testing.B) {
	const peerTimeout = 2 * time.Second
	var t tally
	for t.faults < *freezes {
		o := faulttest.Options{Size: 7, Role: role(time.Millisecond), Env: []string{fmt.Sprint("WEFT_PEER_TIMEOUT=", peerTimeout)}}
		o.Elastic = true
		j := faulttest.Start(b, o)
		alive := j.Ranks
		for j.Advance(alive, 3); len(alive) > 2; j.Advance(alive, 3) {
			time.Sleep(rand.N(500 * time.Millisecond))
			alive = t.signalOne(b, j, alive, syscall.SIGSTOP)
			t.times[len(t.times)-1] -= peerTimeout
			j.Await(alive, "shrinking", func(r *faulttest.Rank) bool { return r.Status().Size == len(alive) })
		}
		t.finish(j, alive)
	}
	t.report(b, "freezes", "past-timeout")
}

// signalOne signals a random rank, checks that all the others name it, and returns them.
func (t *tally) signalOne(b *testing.B, j *faulttest.Job, alive []*faulttest.Rank, signal syscall.Signal) []*faulttest.Rank {
	victim := rand.IntN(len(alive))
	rest := slices.Delete(slices.Clone(alive), victim, victim+1)
	before := map[*faulttest.Rank]int{}
	for _, r := range rest {
		before[r] = len(r.Status().Failures)
	}
	signalled := time.Now()
	alive[victim].Signal(signal)
	j.Await(rest, "finding the fault", func(r *faulttest.Rank) bool { return len(r.Status().Failures) > before[r] })
	var slowest time.Duration
	for _, r := range rest {
		f := r.Status().Failures[before[r]]
		if f.Rank != victim {
			b.Fatalf("rank %d does not name rank %d, which was rank %d at first\n%v", r.Number, victim, alive[victim].Number, j)
		}
		slowest = max(slowest, f.At.Sub(signalled))
	}
	t.faults, t.times = t.faults+1, append(t.times, slowest)
	return rest
}
