package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

var buildDir string

func TestMain(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "libweft"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

var buildLibrary = sync.OnceValues(func() (string, error) {
	file := filepath.Join(buildDir, "libweft.so")
	if out, err := exec.Command("go", "build", "-trimpath", "-buildmode=c-shared", "-o", file, ".").CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return file, nil
})

// library returns the path of libweft.so, which is built once for all tests.
func library(tb testing.TB) string {
	tb.Helper()
	file, err := buildLibrary()
	if err != nil {
		tb.Fatal(err)
	}
	return file
}
