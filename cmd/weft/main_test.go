package main

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// TestMain lets the test binary stand in for the weft command.
func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_WEFT") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// runWeft runs the command as its own process. "weft" among the arguments stands for it too.
func runWeft(t *testing.T, env []string, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, self, args...)
	for i, arg := range cmd.Args {
		if arg == "weft" {
			cmd.Args[i] = self
		}
	}
	var out, errs bytes.Buffer
	cmd.Env = append(append(os.Environ(), "TEST_AS_WEFT=1"), env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("input\n"), &out, &errs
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
