package weftcmd

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/testrank"
)

// TestMain lets the test binary stand in for the weft command.
func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"weft": func() error {
		os.Setenv("WEFT_NCCL_FILES", cmp.Or(os.Getenv("TEST_NCCL_FILES"), "0"))
		os.Exit(Main())
		return nil
	}})
}

// runWeft runs the command as its own process. "weft" among the arguments stands for it too.
func runWeft(t *testing.T, env []string, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	argv := testrank.Argv(t, "weft", env...)
	self := argv[len(argv)-1]
	for _, arg := range args {
		if arg == "weft" {
			arg = self
		}
		argv = append(argv, arg)
	}
	ctx, cancel := context.WithTimeout(t.Context(), testrank.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	var out, errs bytes.Buffer
	cmd.Stdin = strings.NewReader("input\n")
	cmd.Stdout, cmd.Stderr = &out, &errs
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), errs.String(), cmd.ProcessState.ExitCode()
}

func TestRun(t *testing.T) {
	for _, tc := range []struct {
		args           []string
		stdout, stderr string
		status         int
	}{
		{[]string{"-n", "1", "echo", "-n", "flags are the program's"}, "[0] flags are the program's\n", "", 0},
		{[]string{"-n", "2", "--", "cat"}, "[0] input\n", "", 0},
		{[]string{"-n", "2", "sh", "-c", "exit $((RANK * 42))"}, "", "rank 1 exited with status 42", 42},
		{[]string{"-n", "2", "no-such-program"}, "", "no-such-program", 127},
		{[]string{"-n", "0", "true"}, "", "cannot start 0 ranks", 1},
		{[]string{"true"}, "", "weft run -n 2", 1},
		{[]string{"--bogus"}, "", "weft run --help", 1},
	} {
		stdout, stderr, status := runWeft(t, nil, append([]string{"run"}, tc.args...)...)
		if stdout != tc.stdout || !strings.Contains(stderr, tc.stderr) || status != tc.status {
			t.Errorf("%q gave %q, %q and status %d; want %q, %q and %d", tc.args, stdout, stderr, status, tc.stdout, tc.stderr, tc.status)
		}
	}
}
