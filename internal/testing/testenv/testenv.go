// Package testenv holds what the tests of several packages share: what to do
// when the machine lacks something, and a log to read back.
package testenv

import (
	"os"
	"os/exec"
	"testing"
)

// No test, or process that it starts, is swayed by this machine's nccl.conf, or
// makes a secret in the user's home. One that wants no token sets it to nothing.
func init() {
	_ = os.Setenv("WEFT_NCCL_FILES", "0")
	if _, set := os.LookupEnv("WEFT_TOKEN"); !set {
		_ = os.Setenv("WEFT_TOKEN", "the tests' token")
	}
}

// Missing skips the test with a reason. Under CI=true, where everything must
// be present, it fails the test instead.
func Missing(tb testing.TB, format string, args ...any) {
	tb.Helper()
	if os.Getenv("CI") == "true" {
		tb.Fatalf(format, args...)
	}
	tb.Skipf(format, args...)
}

// Program returns the path of a program that the test needs.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(tb, "needs %s on the PATH", name)
	}
	return path
}

// Root stops a test that needs root when it has none.
func Root(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		Missing(tb, "needs root")
	}
}
