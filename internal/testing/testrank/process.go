package testrank

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/tools/spawn"
)

// Timeout ends a job that hangs, on however busy a machine.
const Timeout = 3 * time.Minute

const (
	roleVariable  = "WEFTTEST_ROLE"
	paramVariable = "WEFTTEST_PARAM"
)

// Roles names what a test binary can do in place of running its tests.
type Roles map[string]func() error

// Main is the whole of a TestMain. In a process started by [Argv], or by such a
// process, it plays the role: an error goes to standard error, with status 1.
func Main(m *testing.M, roles Roles) {
	name := os.Getenv(roleVariable)
	if name == "" {
		os.Exit(m.Run())
	}
	err := fmt.Errorf("TestMain has no role %q", name)
	if play := roles[name]; play != nil {
		err = play()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "failed:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Argv returns a command line that runs this test binary in a role, with env's
// NAME=value entries added. It survives a launcher that drops the environment,
// and arguments appended to it reach the role in os.Args.
func Argv(tb testing.TB, role string, env ...string) []string {
	tb.Helper()
	self, err := os.Executable()
	if err != nil {
		tb.Fatal(err)
	}
	return slices.Concat([]string{"env", roleVariable + "=" + role}, env, []string{self})
}

// Env returns the variables by which a launcher tells a process its place in a job.
func Env(rank, size int, masterHost string, masterPort int) []string {
	return []string{
		fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
		"MASTER_ADDR=" + masterHost, fmt.Sprint("MASTER_PORT=", masterPort),
	}
}

// Param returns the environment entry that hands value to a [WithParam] role.
func Param(tb testing.TB, value any) string {
	tb.Helper()
	text, err := json.Marshal(value)
	if err != nil {
		tb.Fatal(err)
	}
	return paramVariable + "=" + string(text)
}

// WithParam makes a role of a function that takes a [Param].
func WithParam[T any](play func(T) error) func() error {
	return func() error {
		var value T
		if err := json.Unmarshal([]byte(os.Getenv(paramVariable)), &value); err != nil {
			return fmt.Errorf("reading the role's parameter: %w", err)
		}
		return play(value)
	}
}

// Spawn runs n processes in a role, as `weft run --keep-going` does, and returns
// their output and the first failure.
func Spawn(tb testing.TB, n int, role string, env ...string) (stdout, stderr string, err error) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), Timeout)
	defer cancel()
	var out, errOut strings.Builder
	job := spawn.Job{Command: Argv(tb, role, env...), Ranks: n, KeepGoing: true, Stdout: &out, Stderr: &errOut}
	err = job.Run(ctx)
	return out.String(), errOut.String(), err
}
