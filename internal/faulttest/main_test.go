package faulttest

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{
		"worker": work, "split": program(splitForEver), "exit": program(exitEarly), "descriptors": program(runOutOfDescriptors),
		"messages": program(serveMessages),
	})
}

// program makes a role that joins, runs body and exits without closing. It reports
// a size once it has joined, and then a step or a failure.
func program(body testjob.Body) func() error {
	return func() error {
		var w worker
		cfg, err := weft.ConfigFromEnv()
		if err != nil {
			return err
		}
		c, err := weft.Join(context.Background(), cfg)
		if err == nil {
			w.status.Size = c.Size()
			w.report()
			err = body(context.Background(), c)
		}
		if err != nil {
			w.failed(err)
			return err
		}
		w.status.Steps++
		w.report()
		return nil
	}
}

// path is a way for data to travel, as the settings that choose it.
type path func(rank int) []string

// onEveryPath runs f with each way for data to travel on one machine.
func onEveryPath(t *testing.T, f func(*testing.T, path)) {
	only := func(env ...string) path { return func(int) []string { return env } }
	t.Run("socket", func(t *testing.T) { f(t, only("WEFT_TRANSPORT=socket")) })
	if runtime.GOOS != "linux" {
		return
	}
	t.Run("shm", func(t *testing.T) { f(t, only("WEFT_TRANSPORT=shm")) })
	t.Run("hosts", func(t *testing.T) {
		f(t, func(rank int) []string { return []string{fmt.Sprint("WEFT_HOSTID=host", rank%2)} })
	})
	t.Run("ncclnet", func(t *testing.T) {
		plugin := testenv.CC(t, "", "../../transport/ncclnet/testdata/strict.c", "-shared", "-fPIC", "-I../../cmd/libweft")
		f(t, only("WEFT_TRANSPORT=ncclnet", "WEFT_NET_PLUGIN="+plugin))
	})
	// Only inside the Soft-RoCE machine, whose rails lead nowhere else.
	if _, err := os.Stat("/sys/class/infiniband/rxe0"); err == nil && exec.Command("ip", "link", "show", "rail0").Run() == nil {
		t.Run("ib", func(t *testing.T) { f(t, only("WEFT_TRANSPORT=ib", "MASTER_ADDR=10.77.0.1")) })
	}
}

// withWorkers gives TCP so many workers, however few cores there are, and has it log their start.
func withWorkers(workers int) []string {
	return []string{fmt.Sprint("WEFT_WORKERS=", workers), "WEFT_LOG=debug"}
}

func hasWorkers(j *Job) bool {
	return !slices.ContainsFunc(j.Ranks, func(r *Rank) bool { return !strings.Contains(r.Log(), "workers share the long messages") })
}

// several runs n cases a few at a time, since they mostly wait.
func several(n int, f func(i int)) {
	const width = 13 // no multiple of the kinds of case, some of which wait longer
	testrank.Each(width, func(first int) {
		for i := first; i < n; i += width {
			f(i)
		}
	})
}

// inProcess runs body on each rank of a job of goroutines.
func (p path) inProcess(t *testing.T, size int, body func(context.Context, *weft.Comm)) {
	testjob.Run(t, size, func(ctx context.Context, c *weft.Comm) error {
		body(ctx, c)
		_ = c.Close() // it may be broken on purpose
		return nil
	}, func(cfg *weft.Config) {
		env := map[string]string{}
		for _, entry := range p(cfg.Rank) {
			name, value, _ := strings.Cut(entry, "=")
			env[name] = value
		}
		cfg.Addr = cmp.Or(env["MASTER_ADDR"], cfg.Addr)
		if err := cfg.ReadSettings(func(name string) string { return env[name] }); err != nil {
			t.Error(err)
		}
		cfg.Log = slog.New(slog.DiscardHandler)
	})
}

// wantFailure waits for each rank's first failure, and checks the rank that it
// names and its text.
func wantFailure(t *testing.T, j *Job, ranks []*Rank, guilty int, parts ...string) {
	t.Helper()
	j.Await(ranks, "a failure", func(r *Rank) bool { return len(r.Status().Failures) > 0 })
	for _, r := range ranks {
		f := r.Status().Failures[0]
		if f.Rank != guilty || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(f.Text, part) }) {
			t.Fatalf("rank %d: want an error that names rank %d, with %q\n%v", r.Number, guilty, parts, j)
		}
	}
}

// wantSurvivors waits until the ranks have a communicator of their own that works.
func wantSurvivors(j *Job, ranks []*Rank) {
	j.Await(ranks, "shrinking", func(r *Rank) bool { return r.Status().Size == len(ranks) })
	j.Advance(ranks, 20)
}

func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
}
