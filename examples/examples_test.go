// Package examples_test runs the examples as a user would, under `weft run`.
package examples_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// launch builds an example and weft, and returns a way to run one under the other.
func launch(t *testing.T, example string) func(runFlags, flags string) (output string, status int) {
	dir := t.TempDir()
	for module, pkg := range map[string]string{"..": "./cmd/weft", ".": "./" + example} {
		if out, err := exec.Command("go", "build", "-C", module, "-o", dir, pkg).CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	return func(runFlags, flags string) (string, int) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		args := append(strings.Fields("run "+runFlags), filepath.Join(dir, example))
		cmd := exec.CommandContext(ctx, filepath.Join(dir, "weft"), append(args, strings.Fields(flags)...)...)
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState == nil {
			t.Fatal(err)
		}
		return string(out), cmd.ProcessState.ExitCode()
	}
}

func TestFashion(t *testing.T) {
	if _, err := os.Stat("/usr/share/datasets/fashion-mnist"); err != nil {
		testenv.Missing(t, "needs Debian's dataset-fashion-mnist")
	}
	run := launch(t, "fashion")
	for _, c := range []struct {
		runFlags, flags string
		survivors       int
		want            string
	}{
		{"-n 2", "", 2, "step  468/468"},
		{"-n 3 --keep-going", "-kill-rank 0", 2, "carrying on with 2 ranks"},
	} {
		out, status := run(c.runFlags, c.flags)
		var accuracy float64
		var ranks int
		_, result, _ := strings.Cut(out, "test accuracy ")
		_, err := fmt.Sscanf(result, "%f%%; the weights are identical on %d ranks", &accuracy, &ranks)
		if err != nil || accuracy < 80 || ranks != c.survivors || !strings.Contains(out, c.want) ||
			strings.Contains(out, "fashion:") || c.flags == "" && status != 0 {
			t.Errorf("weft run %s fashion %s: status %d\n%s", c.runFlags, c.flags, status, out)
		}
	}
	if out, status := run("-n 1", "-data "+t.TempDir()); status == 0 || !strings.Contains(out, "install Debian's") {
		t.Errorf("with no data: status %d\n%s", status, out)
	}
}

// No rank alone sees enough to learn all the weights.
func TestGoMLX(t *testing.T) {
	out, status := launch(t, "gomlx")("-n 2", "")
	if status != 0 || strings.Count(out, "weights [2.00 -3.00 0.50 1.00], bias 4.00") != 2 {
		t.Errorf("status %d\n%s", status, out)
	}
}
