package spawn

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// shell runs a script as each rank, with $DIR an empty folder.
func shell(ctx context.Context, t *testing.T, job Job, script string) (stdout []string, status int) {
	t.Helper()
	var out, errs bytes.Buffer
	job.Command = []string{"sh", "-c", script}
	job.Env = append(job.Env, "DIR="+t.TempDir())
	job.Stdout, job.Stderr = &out, &errs
	if err := job.Run(ctx); err != nil {
		failure, ok := errors.AsType[*Failure](err)
		if !ok {
			t.Fatal(err)
		}
		status = failure.Status
	}
	t.Logf("stderr: %s", &errs)
	return slices.Sorted(strings.Lines(out.String())), status
}

func wantLines(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("output = %q, want %q", got, want)
	}
}

func TestEnvironment(t *testing.T) {
	t.Setenv("RANK", "9")
	t.Setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
	out, _ := shell(t.Context(), t, Job{Ranks: 2},
		`printf "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_USE_AGENT_STORE"`)
	wantLines(t, out, "[0] 0 0 2 127.0.0.1 False\n", "[1] 1 1 2 127.0.0.1 False\n")
}

func TestRestarts(t *testing.T) {
	t.Setenv("WEFT_REPLACEMENT", "1")
	// Rank 0 dies twice. Rank 1 runs until the third process has come.
	const script = `echo "$RANK ${WEFT_REPLACEMENT:-first}"
		if [ $RANK = 1 ]; then until [ -e $DIR/3 ]; do sleep 0.01; done; exit; fi
		for life in 1 2 3; do mkdir $DIR/$life 2>/dev/null && break; done
		[ $life = 3 ] || kill -9 $$`
	out, status := shell(t.Context(), t, Job{Ranks: 2, Restarts: 2}, script)
	wantLines(t, out, "[0] 0 1\n", "[0] 0 1\n", "[0] 0 first\n", "[1] 1 first\n")
	if status != 0 {
		t.Errorf("a job whose ranks were replaced has status %d", status)
	}
	for _, job := range []Job{{Ranks: 2, Restarts: 1}, {Ranks: 1, Restarts: 5}} {
		if out, status := shell(t.Context(), t, job, script); status != 137 || len(out) != 2*job.Ranks-1 {
			t.Errorf("%d ranks and %d restarts: status %d, output %q", job.Ranks, job.Restarts, status, out)
		}
	}
}

func TestToken(t *testing.T) {
	tokens := func() []string {
		out, _ := shell(t.Context(), t, Job{Ranks: 2, PlainStdout: true}, `echo $WEFT_TOKEN`)
		return out
	}
	t.Setenv("WEFT_TOKEN", "")
	a, b := tokens(), tokens()
	if len(a[0]) < 20 || a[0] != a[1] || a[0] == b[0] {
		t.Errorf("tokens of two jobs are %q and %q, want a long one for each job", a, b)
	}
	t.Setenv("WEFT_TOKEN", "mine")
	wantLines(t, tokens(), "mine\n", "mine\n")
}

func TestJobID(t *testing.T) {
	t.Setenv("WEFT_JOB_ID", "outer")
	a, _ := shell(t.Context(), t, Job{Ranks: 2, PlainStdout: true}, `echo $WEFT_JOB_ID`)
	b, _ := shell(t.Context(), t, Job{Ranks: 1, PlainStdout: true}, `echo $WEFT_JOB_ID`)
	if a[0] != a[1] || a[0] == b[0] {
		t.Errorf("ids of two jobs are %q and %q, want one for each job", a, b)
	}
}

func TestLinesStayWhole(t *testing.T) {
	out, _ := shell(t.Context(), t, Job{Ranks: 3}, `for i in $(seq 2000); do printf a$RANK; printf 'b\n'; done`)
	if len(out) != 6000 {
		t.Errorf("got %d lines, want 6000", len(out))
	}
	wantLines(t, slices.Compact(out), "[0] a0b\n", "[1] a1b\n", "[2] a2b\n")
}

func TestEndlessLineIsKept(t *testing.T) {
	out, _ := shell(t.Context(), t, Job{Ranks: 1}, `head -c 3000000 /dev/zero`)
	if n := strings.Count(strings.Join(out, ""), "\x00"); n != 3000000 {
		t.Errorf("%d bytes arrived, want 3000000", n)
	}
}

func TestALongLineDoesNotBreakTheNext(t *testing.T) {
	path := filepath.Join(t.TempDir(), "output")
	long, short := strings.Repeat("a", maxLine-3)+"\n", "whole\n"
	if err := os.WriteFile(path, []byte(long+short), 0o600); err != nil {
		t.Fatal(err)
	}
	src, err := os.Open(path) // unlike a pipe, it gives the same pieces every time
	if err != nil {
		t.Fatal(err)
	}
	defer src.Close()
	var out strings.Builder
	new(output).copy(&out, src, "> ")
	if got := out.String(); got != "> "+long+"> "+short {
		t.Errorf("the output ends in %q", got[len(got)-20:])
	}
}

func TestPrefixLines(t *testing.T) {
	out, _ := shell(t.Context(), t, Job{Ranks: 1}, `printf 'a\r\n1%%\r2%%\rb'`)
	wantLines(t, out, "[0] 1%\r[0] 2%\r[0] b\n", "[0] a\r\n")
}

func TestFirstFailureStopsTheRest(t *testing.T) {
	for script, want := range map[string]int{
		`[ $RANK = 1 ] && exit 7; sleep 600`:                 7,
		`[ $RANK = 1 ] && kill -9 $$; sleep 600`:             137,
		`trap '' TERM; [ $RANK = 1 ] && exit 3; sleep 600;:`: 3,
	} {
		t.Run(strconv.Itoa(want), func(t *testing.T) {
			t.Parallel()
			if _, status := shell(t.Context(), t, Job{Ranks: 3}, script); status != want {
				t.Errorf("status = %d, want %d", status, want)
			}
		})
	}
}

func TestKeepGoing(t *testing.T) {
	t.Parallel()
	out, status := shell(t.Context(), t, Job{Ranks: 2, KeepGoing: true}, `[ $RANK = 0 ] && exit 5; sleep 2; echo alive`)
	wantLines(t, out, "[1] alive\n")
	if status != 5 {
		t.Errorf("status = %d, want 5", status)
	}
}

func TestSignalsArePassedOn(t *testing.T) {
	out, _ := shell(t.Context(), t, Job{Ranks: 2}, `trap 'echo got; exit' USR1; touch $DIR/$RANK
		if [ $RANK = 0 ]; then until [ -e $DIR/1 ]; do sleep 0.01; done; kill -USR1 $PPID; fi
		while :; do sleep 0.05; done`)
	wantLines(t, out, "[0] got\n", "[1] got\n")
}

func TestCancel(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, status := shell(ctx, t, Job{Ranks: 2}, `sleep 600`); status != 1 {
		t.Errorf("status = %d, want 1", status)
	}
}

func TestDaemonDoesNotHoldTheJob(t *testing.T) {
	out, _ := shell(t.Context(), t, Job{Ranks: 1, PlainStdout: true}, `sleep 600 & echo $!`)
	pid, err := strconv.Atoi(strings.TrimSpace(out[0]))
	if err != nil {
		t.Fatal(err)
	}
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
		t.Errorf("the daemon of a rank that succeeded is gone: %v", err)
	}
}

func TestBadJobs(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	for want, job := range map[string]Job{
		missing:          {Ranks: 2, Command: []string{missing}},
		"cannot start 0": {Command: []string{"true"}},
	} {
		job.Stdout, job.Stderr = os.Stdout, os.Stderr
		if err := job.Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want one with %q", err, want)
		}
	}
}

func TestReservedPort(t *testing.T) {
	port, err := ReservePort()
	if err != nil {
		t.Fatal(err)
	}
	defer port.Close()
	for range 2 { // rank 0 may join again
		l, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port.Number))
		if err != nil {
			t.Fatal(err)
		}
		l.Close()
	}
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer syscall.Close(fd)
	if err := syscall.Bind(fd, &syscall.SockaddrInet4{Port: port.Number}); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a plain bind to the reserved port gave %v, want it in use", err)
	}
}
