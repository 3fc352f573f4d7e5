package testenv

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// CC compiles C source text, which may be empty, with the files and flags in
// args. It returns the output file, which lasts as long as the test.
func CC(tb testing.TB, source string, args ...string) string {
	tb.Helper()
	file := filepath.Join(tb.TempDir(), "built")
	cc := exec.Command(Program(tb, "cc"), append([]string{"-o", file, "-xc", "-", "-xnone"}, args...)...)
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		tb.Fatalf("%v\n%s", err, out)
	}
	return file
}
