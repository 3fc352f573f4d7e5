package soak

import (
	"flag"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/faulttest"
)

var (
	replacements = flag.Int("replacements", 200, "ranks to kill and replace")
	seed         = flag.Uint64("seed", 1, "picks the ranks to replace, and the moments")
)

// replaced is a job on loopback whose ranks are killed and replaced.
type replaced struct {
	*faulttest.Job
	alive []*faulttest.Rank
}

func startReplaced(tb testing.TB, size int, env ...string) *replaced {
	j := &replaced{Job: faulttest.Start(tb, faulttest.Options{Size: size, Env: env, Role: faulttest.Role{
		Workload: faulttest.Workload{Seed: *seed, MaxBytes: 64 << 10}, Pause: time.Millisecond, Elastic: true, Regrow: true,
	}})}
	j.alive = slices.Clone(j.Ranks)
	j.awaitTraining()
	return j
}

func (j *replaced) replace(slot int) {
	j.alive[slot].Signal(syscall.SIGKILL)
	j.alive[slot] = j.Replace(slot)
}

// awaitTraining returns once all the live processes have finished a step together.
func (j *replaced) awaitTraining() {
	var pids []int
	for _, r := range j.alive {
		pids = append(pids, r.Pid())
	}
	slices.Sort(pids)
	j.Await(j.alive, "training again", func(r *faulttest.Rank) bool { return slices.Equal(r.Status().Pids, pids) })
}

// soakReplacements kills rank 0 first, and a third of the others while the job
// recovers. It spares the last rank, to see what that one holds in the end.
func soakReplacements(tb testing.TB, size, kills int, env ...string) (t tally, first, last faulttest.Usage) {
	rng := rand.New(rand.NewPCG(*seed, uint64(size)))
	j := startReplaced(tb, size, env...)
	spared := j.alive[size-1]
	for slot := 0; t.faults < kills; slot = rng.IntN(size - 1) {
		time.Sleep(time.Duration(rng.IntN(30_000)) * time.Microsecond)
		killed := time.Now()
		j.replace(slot)
		t.faults++
		if rng.IntN(3) == 0 && t.faults < kills {
			time.Sleep(time.Duration(rng.IntN(250_000)) * time.Microsecond)
			killed = time.Now()
			j.replace([]int{slot, rng.IntN(size - 1)}[rng.IntN(2)])
			t.faults++
		}
		j.awaitTraining()
		t.times = append(t.times, time.Since(killed))
		if first.Heap == 0 && t.faults >= kills/4 {
			first = j.Usage(spared)
		}
	}

	// A connection that is being made, or has yet to time out, is no leak. Buffers grow
	// with a communicator's age, up to their bounds, so each sample is of a new one.
	grown := func() bool {
		return last.Descriptors > first.Descriptors+size || last.Goroutines > first.Goroutines+2*size || last.Heap > first.Heap+1<<20 || last.Mapped > first.Mapped+size
	}
	last = j.Usage(spared)
	for deadline := time.Now().Add(faulttest.Timeout); grown() && time.Now().Before(deadline); last = j.Usage(spared) {
		time.Sleep(time.Second)
		j.replace(0)
		j.awaitTraining()
	}
	if grown() {
		tb.Errorf("the rank that saw every kill has grown from %+v to %+v", first, last)
	}
	j.Finish(j.alive)
	t.steps = spared.Status().Steps
	return t, first, last
}

func TestReplacements(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts many processes")
	}
	for _, transports := range []string{"shm", "socket"} {
		t.Run(transports, func(t *testing.T) {
			done, first, last := soakReplacements(t, 4, 6, "WEFT_TRANSPORT="+transports)
			t.Logf("%d kills and %d checked steps; from %+v to %+v", done.faults, done.steps, first, last)
		})
	}
}

// A newcomer that is frozen while it waits is passed over for one that came later.
func TestFrozenReplacementIsPassedOver(t *testing.T) {
	j := startReplaced(t, 3)
	frozen := j.Replace(0)
	j.Await(j.alive, "seeing the newcomer", func(r *faulttest.Rank) bool { return r.Status().Waiting == 1 })
	frozen.Signal(syscall.SIGSTOP)
	j.replace(0)
	j.awaitTraining()
	frozen.Signal(syscall.SIGCONT)
	j.alive[1].Signal(syscall.SIGKILL)
	j.alive[1] = frozen
	j.awaitTraining()
	j.Finish(j.alive)
}

// BenchmarkReplacements is the soak of Grow. It needs no root.
func BenchmarkReplacements(b *testing.B) {
	t, first, last := soakReplacements(b, 8, *replacements)
	t.report(b, "kills", "to-train-again")
	b.ReportMetric(float64(last.Heap-first.Heap)/1024, "KiB-of-heap-gained")
	b.ReportMetric(float64(last.Descriptors-first.Descriptors), "descriptors-gained")
}

// BenchmarkTrainAgain times a kill until 8 ranks have finished a step, with the start
// of the new process. Each rank has its turn, rank 0 first.
func BenchmarkTrainAgain(b *testing.B) {
	j := startReplaced(b, 8)
	var t tally
	for ; t.faults < min(16, *replacements); t.faults++ {
		j.Advance(j.alive, 3)
		killed := time.Now()
		j.replace(t.faults % len(j.alive))
		j.awaitTraining()
		t.times = append(t.times, time.Since(killed))
	}
	t.finish(j.Job, j.alive)
	t.report(b, "kills", "to-train-again")
}
