package main

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/tools/spawn"
)

func TestCInterface(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the library")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	run := func(t *testing.T, name string, args ...string) {
		t.Helper()
		if out, err := exec.CommandContext(ctx, name, args...).CombinedOutput(); err != nil {
			t.Fatalf("%s %v: %v\n%s", name, args, err, out)
		}
	}
	cc := testenv.Program(t, "cc")
	dir := filepath.Dir(library(t))
	compile := func(t *testing.T, compiler, source string) string {
		t.Helper()
		program := filepath.Join(t.TempDir(), "program")
		run(t, compiler, "-Wall", "-Wextra", "-Werror", "-pthread", source, "-I.", "-L"+dir, "-lweft", "-Wl,-rpath,"+dir, "-o", program)
		return program
	}

	t.Run("every function", func(t *testing.T) { run(t, compile(t, cc, "testdata/api_user.c")) })

	for compiler, name := range map[string]string{"cc": "sum.c", "c++": "sum.cc"} {
		t.Run("the manual's example as "+name, func(t *testing.T) {
			page, err := os.ReadFile("../../docs/c-api.md")
			if err != nil {
				t.Fatal(err)
			}
			_, example, _ := bytes.Cut(page, []byte("```c\n"))
			example, _, _ = bytes.Cut(example, []byte("```"))
			source := filepath.Join(t.TempDir(), name)
			if err := os.WriteFile(source, example, 0o600); err != nil {
				t.Fatal(err)
			}
			var out bytes.Buffer
			job := spawn.Job{Command: []string{compile(t, testenv.Program(t, compiler), source)}, Ranks: 3, Stdout: &out, Stderr: t.Output()}
			if err := job.Run(ctx); err != nil || strings.Count(out.String(), "sum 6\n") != 3 {
				t.Errorf("%v, with the output:\n%s", err, &out)
			}
		})
	}
}
