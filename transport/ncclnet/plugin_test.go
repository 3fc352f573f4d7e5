//go:build linux && (amd64 || arm64) && !nodlopen

package ncclnet

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/dl"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// BuildStrict compiles testdata/strict.c with the given macros. Each build is a
// library of its own, with its own state.
func BuildStrict(tb testing.TB, macros ...string) string {
	tb.Helper()
	args := []string{"-Wall", "-Wextra", "-Werror", "-I../../cmd/libweft", "testdata/strict.c"}
	for _, macro := range macros {
		args = append(args, "-D"+macro)
	}
	return buildLibrary(tb, "", args...)
}

func buildLibrary(tb testing.TB, source string, args ...string) string {
	tb.Helper()
	return testenv.CC(tb, source, append(args, "-shared", "-fPIC")...)
}

// counter reads one of the strict plugin's counters.
func counter(t *testing.T, file, name string) int64 {
	t.Helper()
	handle, err := dl.Open(file)
	if err != nil {
		t.Fatal(err)
	}
	return atomic.LoadInt64(dl.At[int64](handle.Symbol("strict_"+name), 0))
}

// open returns a registry of the plugin alone, and its log.
func open(t *testing.T, o Options) (*transport.Registry, *bytes.Buffer, error) {
	t.Helper()
	log := new(bytes.Buffer)
	r, err := transport.Open(t.Context(), transport.Env{Log: slog.New(slog.NewTextHandler(log, nil))}, []transport.Transport{New(o)}, nil)
	if err == nil {
		t.Cleanup(func() { _ = r.Close() })
	}
	return r, log, err
}

func mustOpen(t *testing.T, file string) (*transport.Registry, *bytes.Buffer) {
	t.Helper()
	r, log, err := open(t, Options{Plugin: file})
	if err != nil {
		t.Fatal(err)
	}
	return r, log
}

func wantSettingError(t *testing.T, err error, parts ...string) {
	t.Helper()
	if _, ok := errors.AsType[*transport.SettingError](err); !ok {
		t.Fatalf("got %v, want a SettingError", err)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q lacks %q", err, part)
		}
	}
}

func TestConformance(t *testing.T) {
	builds := [][]string{
		{"VERSION=12", "DEVICES=3", "MAX_MESSAGE=20000"},
		{"VERSION=8"}, {"VERSION=9", "MAX_MESSAGE=70001"}, {"VERSION=10", "DEVICES=2"}, {"VERSION=11"},
	}
	if testing.Short() {
		builds = builds[:2]
	}
	for _, macros := range builds {
		t.Run(macros[0], func(t *testing.T) {
			file := BuildStrict(t, macros...)
			transporttest.Run(t, New(Options{Plugin: file}), transporttest.Options{Large: 3 << 20, Messages: 300})
			if live := counter(t, file, "live_objects"); live != 0 {
				t.Errorf("%d of the plugin's listeners and connections were never closed", live)
			}
		})
	}
}

func TestDevices(t *testing.T) {
	for version := oldestVersion; version <= newestVersion; version++ {
		file := BuildStrict(t, fmt.Sprint("VERSION=", version), "DEVICES=2")
		r, _ := mustOpen(t, file)
		reason := "offered by the plugin strict (" + file + ")"
		details := map[string]any{"plugin": "strict", "plugin_file": file, "plugin_version": version}
		want := []transport.Device{
			{Name: "strict0", Port: 1, PCIPath: "/sys/devices/pci0000:10/0000:10:00.0", GBs: 50, PathGBs: 50, Near: true, Used: true, Reason: reason, Details: details},
			{Name: "strict1", Port: 2, GBs: 1.25, Assumed: true, PathGBs: 1.25, Near: true, Used: true, Reason: reason, Details: details},
		}
		if got := r.Endpoint(name).Devices(); !reflect.DeepEqual(got, want) {
			t.Errorf("version %d:\n got %+v\nwant %+v", version, got, want)
		}
	}
}

// More rounds than a process can have callbacks.
func TestInitAndFinalizeFollowTheVersion(t *testing.T) {
	rounds := int64(2100)
	if testing.Short() {
		rounds = 3
	}
	const message = "ints -1 1099511627776 text 0xff c 7    2 floats 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 9.5 between 10.25 100%"
	for version, want := range map[int][2]int64{10: {1, 0}, 11: {rounds, rounds}} {
		file := BuildStrict(t, fmt.Sprint("VERSION=", version))
		var logged int64
		for range rounds {
			r, log := mustOpen(t, file)
			if err := r.Close(); err != nil {
				t.Fatal(err)
			}
			logged += int64(strings.Count(log.String(), message))
		}
		if got := [2]int64{counter(t, file, "inits"), counter(t, file, "finalizes")}; got != want || logged != want[0] {
			t.Errorf("version %d: inits and finalizes are %v, with %d messages intact; want %v", version, got, logged, want)
		}
	}
}

func TestUnusablePlugin(t *testing.T) {
	for cause, file := range map[string]string{
		"init of the plugin":                 BuildStrict(t, "FAIL=INIT", "VERSION=9"),
		"system error: strict: no adapter":   BuildStrict(t, "FAIL=INIT"),
		"reports 0 devices":                  BuildStrict(t, "DEVICES=0"),
		"strict0 works only with a GPU":      BuildStrict(t, "MEMORY_KINDS=NET_GPU_MEMORY"),
		"takes only 100 bytes":               BuildStrict(t, "MAX_MESSAGE=100"),
		"_v12, only version 6":               buildLibrary(t, "void *ncclNetPlugin_v6[20];"),
		"exports no ncclNetPlugin_v8":        buildLibrary(t, "int other;"),
		"has no init function":               buildLibrary(t, "void *ncclNetPlugin_v10[20];"),
		"undefined symbol: cudaGetLastError": buildLibrary(t, "int cudaGetLastError(void); int f(void) { return cudaGetLastError(); }"),
		"cannot load the plugin":             touch(t, t.TempDir(), "text.so"),
	} {
		for range 2 {
			_, _, err := open(t, Options{Plugin: file})
			wantSettingError(t, err, "WEFT_NET_PLUGIN", file, cause)
		}
	}
}

func TestUnnamedPluginFailsQuietly(t *testing.T) {
	root := t.TempDir()
	link(t, BuildStrict(t, "FAIL=INIT"), filepath.Join(root, defaultLibrary))
	_, log, err := open(t, Options{Root: root})
	if _, stops := errors.AsType[*transport.SettingError](err); stops || err == nil || !strings.Contains(err.Error(), "no adapter answers") {
		t.Errorf("got %v, want the plugin's reason, and no SettingError", err)
	}
	if strings.Contains(log.String(), "WARN") {
		t.Errorf("it warned: %s", log)
	}
}

func TestFailedConnectNamesTheCause(t *testing.T) {
	for macro, cause := range map[string]string{"FAIL=LISTEN": "no queue is free", "FAIL=CONNECT": "no route", "NAME=other": `"other"`} {
		files := []string{BuildStrict(t), BuildStrict(t, macro)}
		var sides [2]net.Conn
		sides[0], sides[1] = net.Pipe()
		errs := make([]error, 2)
		var registries [2]*transport.Registry
		for i, file := range files {
			registries[i], _ = mustOpen(t, file)
		}
		testrank.Each(2, func(i int) {
			_, _, errs[i] = registries[i].Connect(t.Context(), transport.Link{Side: sides[i], First: i == 0, Peer: "the peer"})
		})
		wantSettingError(t, errors.Join(errs...), cause)
		for i, file := range files {
			sides[i].Close()
			if live := counter(t, file, "live_objects"); errs[i] == nil || live != 0 {
				t.Errorf("%s: end %d got %v and left %d objects", macro, i, errs[i], live)
			}
		}
	}
}

// connectFromNewThreads joins two registries. Each end runs on a thread that then ends.
func connectFromNewThreads(t *testing.T, registries [2]*transport.Registry, devices [2][]transport.Device) (conns [2]transport.Conn) {
	t.Helper()
	var sides [2]net.Conn
	sides[0], sides[1] = net.Pipe()
	errs := make([]error, 2)
	var ends sync.WaitGroup
	for i, r := range registries {
		ends.Go(func() {
			runtime.LockOSThread()
			conns[i], _, errs[i] = r.Connect(t.Context(), transport.Link{Side: sides[i], First: i == 0, Devices: devices[i]})
		})
	}
	ends.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		testrank.Each(2, func(i int) { _ = errors.Join(conns[i].Close(context.Background()), sides[i].Close()) })
	})
	return conns
}

// The plugin aborts if listen, connect or accept comes from a second thread.
func TestSetUpComesFromOneThread(t *testing.T) {
	file := BuildStrict(t)
	for range 3 {
		a, _ := mustOpen(t, file)
		b, _ := mustOpen(t, file)
		connectFromNewThreads(t, [2]*transport.Registry{a, b}, [2][]transport.Device{})
	}
	if live := counter(t, file, "live_objects"); live != 3*4 {
		t.Errorf("the plugin has %d connections", live)
	}
}

func TestLinkTakesItsChosenDevice(t *testing.T) {
	r, _ := mustOpen(t, BuildStrict(t, "DEVICES=3"))
	all := r.Endpoint(name).Devices()
	chosen := [2][]transport.Device{all[2:], all[1:2]}
	for i, conn := range connectFromNewThreads(t, [2]*transport.Registry{r, r}, chosen) {
		if got := conn.(transport.Meter).Traffic(); len(got) != 1 || got[0].Device != chosen[i][0].Name || got[0].Sent == 0 {
			t.Errorf("end %d has the traffic %+v, want it on %s", i, got, chosen[i][0].Name)
		}
	}
}

func TestEncryptAlwaysRefusesThePlugin(t *testing.T) {
	file := BuildStrict(t)
	_, err := transport.Open(t.Context(), transport.Env{Encrypt: transport.EncryptAlways}, []transport.Transport{New(Options{Plugin: file})}, nil)
	wantSettingError(t, err, "WEFT_NET_PLUGIN", file, "WEFT_ENCRYPT is always")
	if inits := counter(t, file, "inits"); inits != 0 {
		t.Errorf("the plugin got %d inits", inits)
	}
}

func TestCloseLeavesThePluginNoOpenRequest(t *testing.T) {
	defer func(grace time.Duration) { closeGrace = grace }(closeGrace)
	closeGrace = time.Minute // whatever the machine's load
	file := BuildStrict(t, "DEVICES=2")
	a, b := transporttest.Pair(t, New(Options{Plugin: file}), transporttest.Options{})
	if err := errors.Join(a.Close(context.Background()), b.Close(context.Background())); err != nil {
		t.Fatal(err)
	}
	if n := counter(t, file, "closes_with_open_requests"); n != 0 {
		t.Errorf("%d of the plugin's connections were closed with requests open", n)
	}
}

// With this, a site can hold its own plugin to the suite.
var ownPlugin = flag.String("plugin", "", "the path of a further plugin to test")

func TestGivenPlugin(t *testing.T) {
	if *ownPlugin == "" {
		t.Skip("no -plugin was given")
	}
	// Held open, since some plugins cannot start again after their last finalize.
	mustOpen(t, *ownPlugin)
	transporttest.Run(t, New(Options{Plugin: *ownPlugin}), transporttest.Options{})
}
