package faulttest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// Timeout is how long anything may take before it counts as a hang.
const Timeout = time.Minute

// Options describe a job of real processes.
type Options struct {
	Role
	Size int

	// Program names the role that the ranks play, if it is not the worker's.
	Program string

	// Hosts get the ranks in turn. Without any, the job runs on loopback.
	Hosts []*netns.Host

	// Master is rank 0's address; by default, the first host's on eth0.
	Master string

	Env []string

	// RankEnv, if set, returns more variables for one rank.
	RankEnv func(rank int) []string

	// Wrap, if set, returns a command to put before a rank's.
	Wrap func(rank int) []string
}

// Job is a running job. Its methods fail the test, on the test's goroutine.
type Job struct {
	Ranks   []*Rank
	Port    int
	tb      testing.TB
	options Options
}

// Rank is one process of a job.
type Rank struct {
	Number int
	cmd    *netns.Cmd
	stdin  io.Writer
	exited chan struct{}
	log    testenv.Log

	mu     sync.Mutex
	status Status
}

// Start starts a job, which is killed when the test ends.
func Start(tb testing.TB, o Options) *Job {
	tb.Helper()
	j := &Job{tb: tb, Port: 29500}
	if len(o.Hosts) == 0 {
		j.Port = testrank.Port(tb)
		o.Master = cmp.Or(o.Master, "127.0.0.1")
	} else if o.Master == "" {
		o.Master = o.Hosts[0].Addr("eth0")
	}
	o.MaxBytes = cmp.Or(o.MaxBytes, 1<<20)
	j.options = o
	for rank := range o.Size {
		j.launch(rank)
	}
	return j
}

// Replace starts a process as `weft run --restarts` does for a rank that has died.
func (j *Job) Replace(rank int) *Rank {
	j.tb.Helper()
	j.launch(rank, "WEFT_REPLACEMENT=1")
	return j.Ranks[len(j.Ranks)-1]
}

func (j *Job) launch(rank int, more ...string) {
	tb, o := j.tb, j.options
	tb.Helper()
	env := slices.Concat(testrank.Env(rank, o.Size, o.Master, j.Port), o.Env, more)
	if o.RankEnv != nil {
		env = append(env, o.RankEnv(rank)...)
	}
	argv := testrank.Argv(tb, cmp.Or(o.Program, "worker"), append(env, testrank.Param(tb, o.Role))...)
	if o.Wrap != nil {
		argv = append(o.Wrap(rank), argv...)
	}
	cmd := &netns.Cmd{Cmd: exec.Command(argv[0], argv[1:]...)}
	if len(o.Hosts) > 0 {
		cmd = o.Hosts[rank%len(o.Hosts)].Exec(argv...)
	}
	j.start(cmd)
}

func (j *Job) must(err error) {
	j.tb.Helper()
	if err != nil {
		j.tb.Fatal(err)
	}
}

func (j *Job) start(cmd *netns.Cmd) {
	j.tb.Helper()
	r := &Rank{Number: len(j.Ranks), cmd: cmd, exited: make(chan struct{})}
	cmd.Stderr, cmd.SysProcAttr = &r.log, &syscall.SysProcAttr{Setpgid: true}
	stdout, err := cmd.StdoutPipe()
	j.must(err)
	r.stdin, err = cmd.StdinPipe()
	j.must(err)
	j.must(cmd.Start())
	j.Ranks = append(j.Ranks, r)
	go func() {
		defer close(r.exited)
		for in := json.NewDecoder(stdout); ; {
			var status Status
			if in.Decode(&status) != nil {
				return
			}
			r.mu.Lock()
			r.status = status
			r.mu.Unlock()
		}
	}()
	// The process is reaped only here, so that its id is never another's.
	j.tb.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		<-r.exited
		_ = cmd.Wait() // the status says how it ended
	})
}

// Status returns what the rank last reported.
func (r *Rank) Status() Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.status
}

// Pid returns the process's id.
func (r *Rank) Pid() int { return r.cmd.Process.Pid }

// Log returns the rank's standard error so far.
func (r *Rank) Log() string { return r.log.String() }

// Exited reports whether the process has ended.
func (r *Rank) Exited() bool {
	select {
	case <-r.exited:
		return true
	default:
		return false
	}
}

// Signal signals the process.
func (r *Rank) Signal(s syscall.Signal) { _ = r.cmd.Process.Signal(s) }

// Tell sends the rank a command.
func (r *Rank) Tell(words ...string) { _, _ = fmt.Fprintln(r.stdin, strings.Join(words, " ")) }

// Except returns the ranks other than those listed.
func (j *Job) Except(ranks ...int) []*Rank {
	return slices.DeleteFunc(slices.Clone(j.Ranks), func(r *Rank) bool { return slices.Contains(ranks, r.Number) })
}

// Await waits until ok is true of each rank. A wrong result, an exit before that,
// and a hang all fail the test.
func (j *Job) Await(ranks []*Rank, what string, ok func(*Rank) bool) {
	j.tb.Helper()
	deadline := time.Now().Add(Timeout)
	for _, r := range ranks {
		for {
			exited := r.Exited()
			done := ok(r)
			switch {
			case r.Status().Wrong:
				j.tb.Fatalf("rank %d got a wrong result\n%v", r.Number, j)
			case !done && exited && !ok(r):
				j.tb.Fatalf("rank %d exited before %s\n%v", r.Number, what, j)
			case !done && time.Now().After(deadline):
				j.tb.Fatalf("rank %d hangs before %s\n%v", r.Number, what, j)
			}
			if done {
				break
			}
			time.Sleep(5 * time.Millisecond)
		}
	}
}

// Advance waits until each of the ranks has finished more steps.
func (j *Job) Advance(ranks []*Rank, steps int) {
	j.tb.Helper()
	from := map[*Rank]int{}
	for _, r := range ranks {
		from[r] = r.Status().Steps
	}
	j.Await(ranks, fmt.Sprint(steps, " more steps"), func(r *Rank) bool { return r.Status().Steps >= from[r]+steps })
}

// Finish stops the ranks, and checks that they close and exit with no new failure.
func (j *Job) Finish(ranks []*Rank) {
	j.tb.Helper()
	failures := map[*Rank]int{}
	for _, r := range ranks {
		failures[r] = len(r.Status().Failures)
	}
	j.Advance(ranks, 1)
	ranks[0].Tell(stop)
	j.Await(ranks, "a clean exit", func(r *Rank) bool { return r.Exited() && len(r.Status().Failures) == failures[r] })
}

// String describes every rank, for a failure's message.
func (j *Job) String() string {
	var text strings.Builder
	for _, r := range j.Ranks {
		log := r.Log()
		fmt.Fprintf(&text, "rank %d: exited %v, %+v\n%s", r.Number, r.Exited(), r.Status(), log[max(0, len(log)-2000):])
	}
	return text.String()
}

// AwaitTraffic waits until the job's data flows over an interface.
func (j *Job) AwaitTraffic(h *netns.Host, ifname string) {
	j.tb.Helper()
	const moreThanProbes = 256 << 10
	before, _ := h.Bytes(ifname)
	j.Await(j.Ranks[:1], "using "+ifname, func(*Rank) bool {
		time.Sleep(50 * time.Millisecond)
		sent, _ := h.Bytes(ifname)
		return sent-before > moreThanProbes
	})
}
