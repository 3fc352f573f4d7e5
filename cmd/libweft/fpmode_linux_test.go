package main

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/tools/spawn"
)

func TestCallersFloatMode(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the library")
	}
	program := filepath.Join(t.TempDir(), "program")
	compile := exec.Command(testenv.Program(t, "cc"), "-Wall", "-Werror", "-I.", "testdata/fpmode_user.c", "-ldl", "-lm", "-o", program)
	if out, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	job := spawn.Job{Command: []string{program, library(t)}, Ranks: 2, Env: []string{"GOGC=5"}, Stdout: t.Output(), Stderr: t.Output()}
	if err := job.Run(t.Context()); err != nil {
		t.Error(err)
	}
}
