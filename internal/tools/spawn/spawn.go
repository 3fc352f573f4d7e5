// Package spawn runs the ranks of a job as processes on this host.
package spawn

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/host/settings"
)

const (
	// maxRanks keeps a mistyped count from exhausting the host's processes.
	maxRanks = 4096

	// replacement tells Join that the job may have started.
	replacement = "WEFT_REPLACEMENT"

	// reportTime lets survivors print what they know of a failure before they are stopped.
	reportTime = time.Second
	// stopTime is how long ranks have between SIGTERM and SIGKILL.
	stopTime = 3 * time.Second
)

// Job describes the processes to start.
type Job struct {
	Command []string
	Ranks   int
	// Env holds "NAME=value" entries on top of this process's environment.
	Env []string
	// KeepGoing lets the other ranks live when one fails.
	KeepGoing bool
	// Restarts is how many failed ranks are replaced, in all, while others run.
	Restarts int
	// PlainStdout leaves the rank prefix off standard output.
	PlainStdout bool

	Stdin          *os.File // rank 0's; may be nil
	Stdout, Stderr io.Writer
}

// Failure is the first failure of a job.
type Failure struct {
	// Status is the exit status that a shell would report.
	Status int
	cause  string
}

func (f *Failure) Error() string { return f.cause }

// Run starts the ranks, passes this process's signals on to them, and waits
// for all of them. If any fails and is not replaced, the error is the first [Failure].
func (j Job) Run(ctx context.Context) error {
	if j.Ranks < 1 || j.Ranks > maxRanks {
		return fmt.Errorf("cannot start %d ranks: choose from 1 to %d", j.Ranks, maxRanks)
	}
	if j.Restarts < 0 {
		return fmt.Errorf("cannot restart ranks %d times: choose 0 or more", j.Restarts)
	}
	port, err := ReservePort()
	if err != nil {
		return err
	}
	defer port.Close()

	// The kernel kills the ranks when the thread that started them ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	signals := make(chan os.Signal, 8)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2} {
		if !signal.Ignored(sig) { // nohup stays in force
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)

	g := &group{job: j, live: map[int]*os.Process{}, exits: make(chan exit, j.Ranks), restarts: j.Restarts}
	defer g.output.finish()
	g.env = j.environment(port.Number)
	for rank := range j.Ranks {
		if err := g.start(rank); err != nil {
			g.first = startFailure(rank, err)
			g.stop(0)
			break
		}
	}
	return g.wait(ctx, signals)
}

func (j Job) environment(port int) []string {
	size := strconv.Itoa(j.Ranks)
	env := append(os.Environ(), "WEFT_JOB_ID=weft-run-"+rand.Text()[:8])
	if settings.Clean(os.Getenv("WEFT_TOKEN")) == "" {
		env = append(env, "WEFT_TOKEN="+rand.Text())
	}
	env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, replacement+"=") }) // an outer job's
	env = append(env, j.Env...)
	if os.Getenv("TORCHELASTIC_USE_AGENT_STORE") != "" {
		// An outer torchrun's store is not at our port.
		env = append(env, "TORCHELASTIC_USE_AGENT_STORE=False")
	}
	return append(env, "WORLD_SIZE="+size, "LOCAL_WORLD_SIZE="+size,
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+strconv.Itoa(port))
}

func startFailure(rank int, err error) *Failure {
	status := 126
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = 127
	}
	cause := fmt.Sprintf("cannot start rank %d: %v", rank, err)
	if errors.Is(err, syscall.EMFILE) {
		cause += " (each rank takes 3 descriptors here: raise ulimit -n)"
	}
	return &Failure{Status: status, cause: cause}
}

// group is a running job.
type group struct {
	job    Job
	env    []string
	live   map[int]*os.Process
	exits  chan exit
	output output
	first  *Failure

	restarts   int // left; none once the job is ending
	stopping   bool
	term, kill <-chan time.Time
}

type exit struct {
	rank    int
	failure *Failure
}

func (g *group) start(rank int, more ...string) error {
	prefix := fmt.Sprintf("[%d] ", rank)
	stderr, err := g.output.pipe(g.job.Stderr, prefix)
	if err != nil {
		return err
	}
	defer stderr.Close()
	if g.job.PlainStdout {
		prefix = ""
	}
	stdout, err := g.output.pipe(g.job.Stdout, prefix)
	if err != nil {
		return err
	}
	defer stdout.Close()

	cmd := exec.Command(g.job.Command[0], g.job.Command[1:]...)
	cmd.Env = slices.Concat(g.env, more, []string{"RANK=" + strconv.Itoa(rank), "LOCAL_RANK=" + strconv.Itoa(rank)})
	cmd.Stdout, cmd.Stderr = stdout, stderr
	if rank == 0 && g.job.Stdin != nil {
		cmd.Stdin = g.job.Stdin
	}
	cmd.SysProcAttr = ProcAttr()
	if err := cmd.Start(); err != nil {
		return err
	}
	g.live[rank] = cmd.Process
	go func() { g.exits <- exit{rank, exitFailure(rank, cmd.Wait())} }()
	return nil
}

func exitFailure(rank int, err error) *Failure {
	if err == nil {
		return nil
	}
	exited, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return &Failure{1, fmt.Sprintf("rank %d: %v", rank, err)}
	}
	if status, ok := exited.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		sig := status.Signal()
		return &Failure{128 + int(sig), fmt.Sprintf("rank %d was ended by signal %d (%v)", rank, sig, sig)}
	}
	return &Failure{exited.ExitCode(), fmt.Sprintf("rank %d exited with status %d", rank, exited.ExitCode())}
}

func (g *group) wait(ctx context.Context, signals <-chan os.Signal) error {
	cancelled, interrupted := ctx.Done(), false
	for len(g.live) > 0 {
		select {
		case e := <-g.exits:
			g.reap(e)
		case sig := <-signals:
			if sig == syscall.SIGINT && interrupted {
				sig = syscall.SIGKILL // a second Ctrl-C does not ask
			}
			interrupted = interrupted || sig == syscall.SIGINT
			if sig != syscall.SIGUSR1 && sig != syscall.SIGUSR2 {
				g.restarts = 0
			}
			g.signal(sig.(syscall.Signal))
		case <-cancelled:
			cancelled = nil
			if g.first == nil {
				g.first = &Failure{1, "job stopped: " + context.Cause(ctx).Error()}
			}
			g.stop(0)
		case <-g.term:
			g.signal(syscall.SIGTERM)
			g.kill = time.After(stopTime)
		case <-g.kill:
			g.signal(syscall.SIGKILL)
		}
	}
	if g.first != nil {
		return g.first
	}
	return nil
}

func (g *group) reap(e exit) {
	pid := g.live[e.rank].Pid
	delete(g.live, e.rank)
	if e.failure != nil || g.stopping {
		_ = syscall.Kill(-pid, syscall.SIGKILL) // its orphans, if it left any
	}
	if e.failure == nil {
		g.restarts = 0
		return
	}
	if g.replace(e) {
		return
	}
	if g.first == nil {
		g.first = e.failure
	}
	if !g.job.KeepGoing {
		g.stop(reportTime)
	} else if len(g.live) > 0 {
		g.output.write(g.job.Stderr, fmt.Appendf(nil, "weft: %v; %d still running\n", e.failure, len(g.live)))
	}
}

// replace starts another process for a rank that has failed, if there is a job left
// for it to join.
func (g *group) replace(e exit) bool {
	if g.restarts == 0 || g.stopping || len(g.live) == 0 {
		return false
	}
	g.restarts--
	err := g.start(e.rank, replacement+"=1")
	outcome := fmt.Sprintf("replaced it (restart %d of %d)", g.job.Restarts-g.restarts, g.job.Restarts)
	if err != nil {
		outcome = startFailure(e.rank, err).Error()
	}
	g.output.write(g.job.Stderr, fmt.Appendf(nil, "weft: %v; %s\n", e.failure, outcome))
	return err == nil
}

// stop begins to end the job after the delay.
func (g *group) stop(delay time.Duration) {
	if !g.stopping {
		g.stopping = true
		g.term = time.After(delay)
	}
}

// signal reaches each live rank and its descendants.
func (g *group) signal(sig syscall.Signal) {
	for _, p := range g.live {
		_ = syscall.Kill(-p.Pid, sig) // it may have just exited
	}
}
