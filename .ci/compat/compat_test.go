package main

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

// checkout makes a small stand-in for weft, with one text replaced throughout.
func checkout(t *testing.T, old, replacement string) string {
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		"go.mod":               "module " + module + "\ngo 1.26",
		"weft.go":              `package weft; import "` + module + `/internal/in"; var _ in.Totals; type Stats struct{ Calls int }; func Get() (s Stats) { return }`,
		"internal/in/in.go":    "package in; type Totals struct{ Calls, More int }; type Narrow struct{ Calls int32 }",
		"weftprom/weftprom.go": "package weftprom; func New() {}",
		"cmd/libweft/weft.h":   "#define V 1\ntypedef enum { A, B } e; // why\ntypedef struct { int x; } s;\nint f(int n);",
	} {
		files[name] = &fstest.MapFile{Data: []byte(strings.Replace(text, old, replacement, 1))}
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, files); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestOnlyBreaksAreReported(t *testing.T) {
	before := checkout(t, "", "")
	for _, c := range []struct {
		compare                func(string, string) error
		old, replacement, want string
	}{
		{compareGo, "Stats struct{ Calls int }", "Stats = in.Totals", ""},
		{compareGo, "Stats struct{ Calls int }", "Stats = in.Narrow", "Stats.Calls: changed"},
		{compareGo, "func New", "func Make", "New: removed"},
		{compareHeaders, "B } e; // why", "B, C } e; int g(void);", ""},
		{compareHeaders, "A, B", "A, C, B", "B = 0 + 1"},
		{compareHeaders, "int x;", "int x; int y;", "struct"},
		{compareHeaders, "int n", "long n", "f ( int n )"},
		{compareHeaders, "V 1", "V 2", "V 1"},
	} {
		err := c.compare(before, checkout(t, c.old, c.replacement))
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %q: got %v, want %q", c.replacement, err, c.want)
		}
	}
}
