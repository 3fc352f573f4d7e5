//go:build linux && (amd64 || arm64) && !nodlopen

package ncclnet

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weftccl/weft/transport"
)

var discard = slog.New(slog.DiscardHandler)

func touch(t *testing.T, dir, name string) string {
	t.Helper()
	file := filepath.Join(dir, name)
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(file, []byte("no library"), 0o644)); err != nil {
		t.Fatal(err)
	}
	return file
}

func link(t *testing.T, file, as string) {
	t.Helper()
	if err := os.Symlink(file, as); err != nil {
		t.Fatal(err)
	}
}

// emptyMachine points every place of the search into one folder.
func emptyMachine(t *testing.T, plugin string) (string, Options) {
	dir := t.TempDir()
	root, cache := defaultRoot, loaderCache
	t.Cleanup(func() { defaultRoot, loaderCache = root, cache })
	defaultRoot, loaderCache = dir+"/cuda", dir+"/ld.so.cache"
	t.Setenv("LD_LIBRARY_PATH", dir+"/ld1:"+dir+"/ld2")
	return dir, Options{Plugin: plugin, Root: dir + "/root", rootDir: dir + "/old"}
}

func TestSearchOrder(t *testing.T) {
	const library = "libnccl-net-foo.so"
	dir, o := emptyMachine(t, "foo")
	order := strings.Fields("root root/lib root/lib64 old old/lib old/lib64 ld1 ld2 cached cuda cuda/lib cuda/lib64")
	for _, sub := range order {
		touch(t, filepath.Join(dir, sub), library)
	}
	if err := os.WriteFile(loaderCache, []byte("glibc-ld.so.cache1.1\x00"+dir+"/cached/"+library+"\x00"), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, sub := range order {
		var log bytes.Buffer
		got, err := host{o}.FindPlugin(slog.New(slog.NewTextHandler(&log, nil)))
		if want := filepath.Join(dir, sub, library); got != want {
			t.Fatalf("got %q, %v; want %s", got, err, want)
		}
		if !strings.Contains(log.String(), "NCCL_ROOT_DIR is deprecated in favour of NCCL_ROOT") {
			t.Errorf("%s: no warning: %q", sub, &log)
		}
		if err := os.Remove(got); err != nil {
			t.Fatal(err)
		}
	}
	_, err := host{o}.FindPlugin(discard)
	wantSettingError(t, err, `WEFT_NET_PLUGIN="foo"`, library+" and foo", loaderCache)
	for _, sub := range order {
		if sub != "cached" && !strings.Contains(err.Error(), filepath.Join(dir, sub)) {
			t.Errorf("the miss does not list %s: %v", sub, err)
		}
	}
}

func TestEverySpellingLoads(t *testing.T) {
	built := BuildStrict(t)
	dir, o := emptyMachine(t, "")
	touch(t, o.Root, "x.so") // a path must not be searched for
	link(t, built, o.Root+"/libnccl-net-foo.so")
	link(t, built, o.Root+"/"+defaultLibrary)
	link(t, built, dir+"/x.so")
	link(t, built, dir+"/a,b.so")
	t.Chdir(dir)
	for _, o.Plugin = range []string{"", "foo", "libnccl-net-foo.so", "./x.so", built, "./a,b.so", "absent, foo"} {
		if _, _, err := open(t, o); err != nil {
			t.Errorf("%q: %v", o.Plugin, err)
		}
	}
	o.Plugin = "./libnccl-net-foo.so"
	_, err := host{o}.FindPlugin(discard)
	wantSettingError(t, err, "there is no file ./libnccl-net-foo.so")
}

func TestLoaderFoldersHoldTheCLibrary(t *testing.T) {
	_, o := emptyMachine(t, "libc.so.6")
	if file, err := (host{o}).FindPlugin(discard); err != nil {
		t.Errorf("got %q, %v", file, err)
	}
}

func TestReasonsThatStopNothing(t *testing.T) {
	dir, _ := emptyMachine(t, "")
	own := buildLibrary(t, "#include <stdlib.h>\nint "+ownMarker+"; __attribute__((constructor)) void loaded(void) { abort(); }")
	link(t, own, dir+"/libnccl-net-renamed.so")
	for plugin, reason := range map[string]string{
		"": "tried libnccl-net.so in", "None": `"none"`,
		"weft": "built-in", ownLibrary: "built-in", own: "built-in", "renamed": "built-in",
	} {
		_, log, err := open(t, Options{Plugin: plugin, Root: dir})
		if _, stops := errors.AsType[*transport.SettingError](err); stops || err == nil || !strings.Contains(err.Error(), reason) || log.Len() > 0 {
			t.Errorf("%q: got %v and the log %q; want a quiet reason with %q", plugin, err, log, reason)
		}
	}
}
