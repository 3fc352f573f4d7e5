package faulttest

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/netns"
)

// splitForEver makes and closes communicators of two ranks.
func splitForEver(ctx context.Context, c *weft.Comm) error {
	for {
		pair, err := c.Split(ctx, c.Rank()/2, 0)
		if err != nil {
			return err
		}
		_ = pair.Close() // the next Split says more
	}
}

func joined(r *Rank) bool { return r.Status().Size > 0 }

func TestADeathInSplitIsInTheCallersNumbering(t *testing.T) {
	slow(t)
	t.Parallel()
	for range 4 {
		j := Start(t, Options{Size: 4, Program: "split"})
		j.Await(j.Ranks, "joining", joined)
		j.Ranks[3].Signal(syscall.SIGKILL)
		wantFailure(t, j, j.Except(3), 3)
	}
}

// fetchWaits matches, in /proc/net/unix, a connection to a segment's owner that has
// not been accepted.
var fetchWaits = regexp.MustCompile(` 00000000 0001 0[23] +0 @weft-`)

func TestARankThatFreezesWhileSharingMemoryIsNamed(t *testing.T) {
	slow(t)
	t.Parallel()
	for setting, other := range map[string]string{"WEFT_PEER_TIMEOUT": "WEFT_TIMEOUT", "WEFT_TIMEOUT": "WEFT_PEER_TIMEOUT"} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			hosts := netns.New(t, 1).Hosts
			j := Start(t, Options{Size: 2, Hosts: hosts, Master: "127.0.0.1", Program: "split", Env: []string{setting + "=4s", other + "=1h"}})
			j.Await(j.Ranks, "joining", joined)
			j.Await(j.Ranks[:1], "freezing with a fetch unanswered", func(r *Rank) bool {
				r.Signal(syscall.SIGSTOP)
				time.Sleep(10 * time.Millisecond)
				if fetchWaits.MatchString(hosts[0].Run("cat", "/proc/net/unix")) {
					return true
				}
				r.Signal(syscall.SIGCONT)
				return false
			})
			wantFailure(t, j, j.Except(0), 0, "("+setting+")", "frozen")
		})
	}
}

// runOutOfDescriptors leaves rank 0 only a few descriptors, and then needs some.
func runOutOfDescriptors(ctx context.Context, c *weft.Comm) error {
	if c.Rank() == 0 {
		if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256}); err != nil {
			return err
		}
		var taken []int
		for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
			taken = append(taken, fd)
		}
		free, _ := strconv.Atoi(os.Getenv("FREE"))
		for _, fd := range taken[:free] {
			_ = syscall.Close(fd)
		}
	}
	err := c.Barrier(ctx)
	switch {
	case err != nil:
	case os.Getenv("CALL") == "Split":
		_, err = c.Split(ctx, 0, 0)
	case c.Rank() == 0:
		err = weft.Send(ctx, c, []int32{1}, 1)
	default:
		err = weft.Recv(ctx, c, []int32{1}, 0)
	}
	if err != nil {
		return err
	}
	return c.Barrier(ctx)
}

func TestTheRankThatIsOutOfDescriptorsIsNamed(t *testing.T) {
	slow(t)
	t.Parallel()
	for _, env := range [][]string{{"CALL=Split"}, {"CALL=Send"}, {"CALL=Send", "WEFT_TRANSPORT=socket"}} {
		var jobs []*Job
		for free := range 6 {
			jobs = append(jobs, Start(t, Options{Size: 2, Program: "descriptors", Env: append(env, fmt.Sprint("FREE=", free))}))
		}
		var failed int
		for free, j := range jobs {
			j.Await(j.Ranks, fmt.Sprintf("ending, with %v and %d free", env, free), (*Rank).Exited)
			for _, r := range j.Ranks {
				for _, f := range r.Status().Failures {
					failed++
					if f.Rank > 0 || !strings.Contains(f.Text, "rank 0") || !strings.Contains(f.Text, "ulimit -n") {
						t.Errorf("%v, %d free: rank %d got %s", env, free, r.Number, f.Text)
					}
				}
			}
		}
		if failed == 0 {
			t.Errorf("%v: no rank ran out", env)
		}
	}
}
