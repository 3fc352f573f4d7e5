package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/spawn"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"fashion": testrank.WithParam(func(flags []string) error {
		os.Args = append(os.Args, flags...)
		main()
		return nil
	})})
}

func TestLearnsAndOutlivesARank(t *testing.T) {
	if _, err := os.Stat(debianData); err != nil {
		testenv.Missing(t, "needs Debian's dataset-fashion-mnist")
	}
	for _, c := range []struct {
		ranks int
		flags []string
		want  string
	}{
		{2, nil, "step  468/468"},
		{3, []string{"-kill-rank", "0", "-wait", "0s"}, "carrying on with 2 ranks"},
	} {
		stdout, stderr, err := testrank.Spawn(t, c.ranks, "fashion", testrank.Param(t, c.flags))
		var accuracy float64
		_, result, _ := strings.Cut(stdout, "test accuracy ")
		_, scanErr := fmt.Sscanf(result, "%f%%; the weights are identical on 2 ranks", &accuracy)
		if scanErr != nil || accuracy < 80 || !strings.Contains(stdout, c.want) || strings.Contains(stderr, "fashion:") || c.flags == nil && err != nil {
			t.Errorf("%d ranks, flags %q: %v\n%s%s", c.ranks, c.flags, err, stdout, stderr)
		}
	}
}

func TestTakesAReplacement(t *testing.T) {
	if _, err := os.Stat(debianData); err != nil {
		testenv.Missing(t, "needs Debian's dataset-fashion-mnist")
	}
	ctx, cancel := context.WithTimeout(t.Context(), testrank.Timeout)
	defer cancel()
	var out testenv.Log
	flags := testrank.Param(t, []string{"-kill-rank", "0", "-wait", "2m"})
	err := spawn.Job{Command: testrank.Argv(t, "fashion", flags), Ranks: 2, Restarts: 1, Stdout: &out, Stderr: &out}.Run(ctx)
	var accuracy float64
	_, result, _ := strings.Cut(out.String(), "test accuracy ")
	_, scanErr := fmt.Sscanf(result, "%f%%; the weights are identical on 2 ranks", &accuracy)
	if err != nil || scanErr != nil || accuracy < 80 || !strings.Contains(out.String(), "training with 2 ranks from step 200") {
		t.Errorf("%v\n%s", err, &out)
	}
}

func TestMissingDataGetsTheRemedy(t *testing.T) {
	_, stderr, err := testrank.Spawn(t, 1, "fashion", testrank.Param(t, []string{"-data", t.TempDir()}))
	if err == nil || !strings.Contains(stderr, "install Debian's") {
		t.Errorf("%v\n%s", err, stderr)
	}
}
