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

// TestBackEndInAnotherModule runs the example's tests where internal packages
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
	cmd := exec.CommandContext(t.Context(), testenv.Program(t, "go"), "test", "-count=1", "-v", ".")
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GOWORK=off", "GOPROXY=off", "UNIXSOCK_TEST_ADDR="+testrank.Addr(t))
	if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: TestCarriesAnAllReduce")) {
		t.Errorf("%v:\n%s", err, out)
	}
}
