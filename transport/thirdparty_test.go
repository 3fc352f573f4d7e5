package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// TestBackEndInAnotherModule runs the example's tests and its weft command where internal packages
// are out of its reach.
func TestBackEndInAnotherModule(t *testing.T) {
	if testing.Short() {
		t.Skip("builds another module")
	}
	const module = "github.com/weftccl/weft"
	dir := t.TempDir()
	root, rootErr := filepath.Abs("..")
	mod, modErr := os.ReadFile("../go.mod")
	sum, sumErr := os.ReadFile("../go.sum")
	mod = bytes.Replace(mod, []byte(module), []byte("example.com/unixsock"), 1)
	mod = fmt.Appendf(mod, "\nrequire %s v0.0.0\nreplace %[1]s => %q\n", module, root)
	if err := errors.Join(rootErr, modErr, sumErr,
		os.CopyFS(dir, os.DirFS("testdata/unixsock")),
		os.WriteFile(filepath.Join(dir, "go.mod"), mod, 0o600),
		os.WriteFile(filepath.Join(dir, "go.sum"), sum, 0o600)); err != nil {
		t.Fatal(err)
	}
	expect := func(want, program string, args ...string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), program, args...)
		cmd.Dir = dir
		cmd.Env = append(os.Environ(), "GOWORK=off", "GOPROXY=off", "UNIXSOCK_TEST_ADDR="+testrank.Addr(t))
		if filepath.Dir(program) == dir {
			cmd.Env = append(cmd.Env, "WEFT_TRANSPORT=unixsock")
		}
		if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte(want)) {
			t.Fatalf("%v: %v, want %q in:\n%s", args, err, want, out)
		}
	}
	goTool, command := testenv.Program(t, "go"), filepath.Join(dir, "command")
	expect("--- PASS: TestCarriesAnAllReduce", goTool, "test", "-count=1", "-v", ".")
	expect("", goTool, "build", "-o", command, "./weft")
	expect("unixsock", command, "bench", "-n", "2", "--sizes", "1K")
	expect("unixsock", command, "doctor")
}
