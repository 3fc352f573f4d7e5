package weft_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/spawn"
)

// limited runs a role on two ranks, each after a shell command that sets a limit.
func limited(t *testing.T, limit, role string, env ...string) string {
	var output strings.Builder
	job := spawn.Job{
		Command: append([]string{"sh", "-ec", limit + `; exec "$@"`, "-"}, testrank.Argv(t, role, env...)...),
		Ranks:   2, Stdout: &output, Stderr: &output,
	}
	if err := job.Run(t.Context()); err != nil {
		t.Errorf("%v\n%s", err, &output)
	}
	return output.String()
}

// inCgroup returns the command that enters a new cgroup below this process's own.
// It takes a file and its limit for version 1, and then for version 2.
func inCgroup(t *testing.T, controller string, limits ...string) string {
	own, _ := os.ReadFile("/proc/self/cgroup")
	group := regexp.MustCompile(`(?m)^\d+:(?:.*,)?` + controller + `(?:,.*)?:(.*)$`).FindSubmatch(own)
	if group == nil {
		group = regexp.MustCompile(`(?m)^0::(.*)$`).FindSubmatch(own)
		controller, limits = "", limits[2:]
	}
	if group == nil {
		testenv.Missing(t, "needs cgroups")
	}
	dir, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup", controller, string(group[1])), "weft-test")
	if err == nil {
		t.Cleanup(func() { _ = os.Remove(dir) })
		err = os.WriteFile(filepath.Join(dir, limits[0]), []byte(limits[1]), 0)
	}
	if err != nil {
		testenv.Missing(t, "needs to make a cgroup with %s: %v", limits[0], err)
	}
	return fmt.Sprintf("echo $$ >'%s/cgroup.procs'", dir)
}

func TestAllocUnderAMemoryLimit(t *testing.T) {
	if testing.Short() {
		t.Skip("the race detector's memory would count")
	}
	enter := inCgroup(t, "memory", "memory.limit_in_bytes", "400M", "memory.max", "400M")
	for _, transport := range []string{"shm", "socket"} {
		limited(t, enter, "exhaust", "WEFT_TRANSPORT="+transport)
	}
}

// exhaust allocates, on all ranks at once, until it is refused.
func exhaust(ctx context.Context, c *weft.Comm) error {
	var held [][]byte
	for {
		buf, _, err := weft.Alloc[byte](c, 48<<20)
		if err != nil {
			defer runtime.KeepAlive(held)
			return errors.Join(is(err, syscall.ENOMEM), refused(err, "limit of 400 MiB"), c.Barrier(ctx))
		}
		clear(buf)
		held = append(held, buf)
	}
}

func TestRanksDoNotSpinUnderACPUQuota(t *testing.T) {
	const message = "will not spin"
	enter := inCgroup(t, "cpu", "cpu.cfs_quota_us", "90000", "cpu.max", "90000")
	if log := limited(t, enter, "late", "WEFT_LOG=info"); strings.Count(log, message) != 2 {
		t.Errorf("with a quota of 0.9 cores:\n%s", log)
	}
}

func TestAllocUnderAFileSizeLimit(t *testing.T) { limited(t, "ulimit -f 100000", "outgrow") } // in blocks of 512 bytes

// outgrow has shared memory for a small buffer, and ordinary memory for one past the limit.
func outgrow(ctx context.Context, c *weft.Comm) error {
	for _, bytes := range []int{1 << 20, 60 << 20} {
		buf, free, err := weft.Alloc[byte](c, bytes)
		if err != nil {
			return err
		}
		buf[bytes-1] = 3
		err = weft.AllReduce(ctx, c, buf, buf, weft.Sum)
		if mapped := c.Stats().Algorithms["AllReduce"]["mapped"]; err != nil || buf[bytes-1] != 6 || mapped != 1 {
			return errors.Join(err, fmt.Errorf("%d bytes: the sum is %d, after %d mapped calls", bytes, buf[bytes-1], mapped))
		}
		if err := free.Close(); err != nil {
			return err
		}
	}
	return nil
}

// Go clears memory that it has used before, and those pages count against the limit too.
func TestAllocAgainUnderAMemoryLimit(t *testing.T) {
	if testing.Short() {
		t.Skip("the race detector's memory would count")
	}
	limited(t, inCgroup(t, "memory", "memory.limit_in_bytes", "200M", "memory.max", "200M"), "reallocate")
}

// reallocate has rank 0 take over half of the limit, in turn.
func reallocate(ctx context.Context, c *weft.Comm) error {
	for i := 0; i < 3 && c.Rank() == 0; i++ {
		_, free, err := weft.Alloc[byte](c, 110<<20)
		if err != nil {
			return err
		}
		if err := free.Close(); err != nil {
			return err
		}
		runtime.GC()
	}
	return c.Barrier(ctx)
}
