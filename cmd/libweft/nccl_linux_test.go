package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/ncclexport"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport/ncclnet"
)

// ncclHost is testdata/nccl_host.c, built for one version of the table.
type ncclHost struct{ program, library string }

func buildHost(tb testing.TB, version int) ncclHost {
	tb.Helper()
	program := testenv.CC(tb, "", "-O2", "-Wall", "-Werror", "-I.", fmt.Sprint("-DVERSION=", version), "testdata/nccl_host.c", "-pthread", "-ldl")
	return ncclHost{program, library(tb)}
}

// A hostProcess plays one scenario.
type hostProcess struct {
	*netns.Cmd
	tb    testing.TB
	input io.Closer
	lines chan string
	log   bytes.Buffer
}

// start runs a scenario on a test host or, with nil, on this one's loopback.
func (h ncclHost) start(tb testing.TB, on *netns.Host, env []string, scenario ...string) *hostProcess {
	tb.Helper()
	p := &hostProcess{tb: tb, lines: make(chan string, 1<<16)}
	argv := append([]string{h.program, h.library}, scenario...)
	if on != nil {
		p.Cmd = on.Exec(argv...)
	} else {
		p.Cmd = &netns.Cmd{Cmd: exec.CommandContext(tb.Context(), argv[0], argv[1:]...)}
		p.Env = append(os.Environ(), "NCCL_SOCKET_IFNAME=lo")
	}
	p.Env = slices.Concat(p.Env, []string{"WEFT_NET_STREAMS=3", "NCCL_IB_DISABLE=1"}, env)
	p.Stderr = &p.log
	input, inErr := p.StdinPipe()
	output, outErr := p.StdoutPipe()
	if err := errors.Join(inErr, outErr, p.Start()); err != nil {
		tb.Fatal(err)
	}
	p.input = input
	watchdog := time.AfterFunc(testrank.Timeout, func() { _ = p.Process.Kill() })
	go func() {
		defer watchdog.Stop()
		defer close(p.lines)
		for s := bufio.NewScanner(output); s.Scan(); {
			p.lines <- s.Text()
		}
	}()
	return p
}

// next waits for a line of output.
func (p *hostProcess) next() string {
	p.tb.Helper()
	line, ok := <-p.lines
	if !ok {
		p.tb.Fatalf("%v ended early: %v\n%s", p.Args[2:], p.Wait(), &p.log)
	}
	return line
}

// progress waits until a sink has checked 50 messages that were yet to be sent.
func (p *hostProcess) progress() {
	p.tb.Helper()
	for range len(p.lines) + 2 {
		p.next()
	}
}

// finish checks the exit status and the log, and returns the rest of the output.
func (p *hostProcess) finish(status ncclexport.Result, logged ...string) (output string) {
	p.tb.Helper()
	for line := range p.lines {
		output += line + "\n"
	}
	if err := p.Wait(); p.ProcessState.ExitCode() != int(status) {
		p.tb.Fatalf("%v: %v, want the status %d\n%s", p.Args[2:], err, status, &p.log)
	}
	for _, part := range logged {
		if !strings.Contains(p.log.String(), part) {
			p.tb.Errorf("the log lacks %q:\n%s", part, &p.log)
		}
	}
	return output
}

func TestEveryTableKeepsTheRules(t *testing.T) {
	for version := 12; version >= 8 && (version == 12 || !testing.Short()); version-- {
		h := buildHost(t, version)
		scenarios := map[string][]string{
			"devices":       {"INFO NET/weft: device number=0 transport=socket name=lo"},
			"open-requests": nil,
			"forks":         {"WARN NET/weft: weft cannot run in a process forked"},
			"errors": {
				"device 99 of 1", "does not use weft as its network", "no such connection", "turned the connection away",
				"only host and GPU memory", "socket, which cannot carry GPU memory; NCCL_NET_GDR_LEVEL", "exactly one buffer", "goes the other way",
				"message_bytes=8 receive_bytes=7", "message_bytes=2097152 receive_bytes=2097151", "the peer closed the connection",
			},
		}
		if version >= 11 {
			scenarios["contexts"] = nil
		}
		if version == 12 || version == 8 { // with contexts, and without
			maps.Copy(scenarios, map[string][]string{"aborts": nil, "unload": nil, "threads": nil})
		}
		for scenario, logged := range scenarios {
			t.Run(fmt.Sprintf("v%d/%s", version, scenario), func(t *testing.T) {
				// A job that also runs weft's own collectives may set this.
				output := h.start(t, nil, []string{"WEFT_TRANSPORT=shm,socket"}, scenario).finish(ncclexport.OK, logged...)
				if scenario == "devices" && output != "weft lo 10000 virtual\n" {
					t.Errorf("the devices are %q", output)
				}
			})
		}
	}
}

func TestSettingsAreReadAtInit(t *testing.T) {
	h := buildHost(t, 12)
	for name, value := range map[string]string{
		"WEFT_NET_STREAMS": "17", "WEFT_SOCKET_IFNAME": "=absent0", "WEFT_PORT_RANGE": "9-1", "WEFT_TRANSPORT": "pigeon",
		"WEFT_IB_GID_INDEX": "x",
	} {
		h.start(t, nil, nil, "late-setting", name, value).finish(ncclexport.OK, fmt.Sprintf("%s=%q", name, value))
	}
	h.start(t, nil, []string{"NCCL_SOCKET_IFNAME==absent0"}, "devices").finish(1, `NCCL_SOCKET_IFNAME="=absent0"`)

	file := filepath.Join(t.TempDir(), "nccl.conf")
	if err := os.WriteFile(file, []byte("NCCL_IB_TIMEOUT=1000\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	h.start(t, nil, []string{"WEFT_NCCL_FILES=1", "NCCL_CONF_FILE=" + file}, "devices").finish(ncclexport.OK, file+":1")
}

func TestResetsAreInvisible(t *testing.T) {
	buildHost(t, 12).start(t, nil, nil, "resets", "100").finish(ncclexport.OK)
}

func TestTokensMustAgree(t *testing.T) {
	h := buildHost(t, 11)
	sink := h.start(t, nil, []string{"WEFT_TOKEN=right"}, "sink", "0")
	handle := sink.next()
	h.start(t, nil, []string{"WEFT_TOKEN=wrong"}, "source", "0", handle).finish(ncclexport.SystemError, "WEFT_TOKEN")
	source := h.start(t, nil, []string{"WEFT_TOKEN=right"}, "source", "0", handle)
	sink.progress()
	source.input.Close()
	source.finish(ncclexport.OK)
	sink.finish(ncclexport.OK)
}

func TestWhatTheWireShows(t *testing.T) {
	h := buildHost(t, 11)
	for name, c := range map[string]struct {
		env      string
		sender   int // the host; the receiver is on host 0
		readable bool
	}{
		"by default between hosts": {sender: 1},
		"off between hosts":        {env: "off", sender: 1, readable: true},
		"by default within a host": {readable: true},
		"always within a host":     {env: "always"},
	} {
		t.Run(name, func(t *testing.T) {
			net := netns.New(t, 2)
			net.Rail("eth0")
			env := []string{"WEFT_ENCRYPT=" + c.env}
			capture := h.start(t, net.Hosts[0], nil, "capture")
			capture.next()
			sink := h.start(t, net.Hosts[0], env, "sink", "0")
			source := h.start(t, net.Hosts[c.sender], env, "source", "0", sink.next())
			sink.progress()
			source.input.Close()
			source.finish(ncclexport.OK)
			sink.finish(ncclexport.OK)
			capture.input.Close()
			var all, readable int
			_, err := fmt.Sscan(capture.finish(ncclexport.OK), &all, &readable)
			if err != nil || all < 100_000 || c.readable && readable < all/2 || !c.readable && readable > 0 {
				t.Errorf("%d of %d captured bytes are those of messages (%v)", readable, all, err)
			}
		})
	}
}

func TestEncryptionMustAgree(t *testing.T) {
	h := buildHost(t, 11)
	sink := h.start(t, nil, []string{"WEFT_ENCRYPT=always"}, "sink", "0")
	h.start(t, nil, nil, "source", "0", sink.next()).finish(ncclexport.InvalidUsage, "WEFT_ENCRYPT", "always")
	sink.finish(1, "WEFT_ENCRYPT", "auto")

	h.start(t, nil, []string{"WEFT_ENCRYPT=always", "WEFT_TRANSPORT=ib"}, "devices").finish(1, "ib: it does not encrypt")
	h.start(t, nil, []string{"WEFT_ENCRYPT=always"}, "devices").finish(ncclexport.OK, "transport=ib reason=it does not encrypt")
}

func TestKilledPeerIsAnError(t *testing.T) {
	h := buildHost(t, 10)
	for victim := range 2 {
		sink := h.start(t, nil, nil, "sink", "0")
		ends := []*hostProcess{sink, h.start(t, nil, nil, "source", "0", sink.next())}
		sink.progress()
		if err := ends[victim].Process.Signal(syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
		ends[victim].finish(-1)
		ends[1-victim].finish(ncclexport.RemoteError, "WARN NET/weft: lost the connection", "127.0.0.1")
	}
}

func TestTrafficTakesTheChosenRailAndOutlivesIt(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for a rail to time out")
	}
	h, net := buildHost(t, 12), netns.New(t, 2)
	rails := map[string]*netns.Rail{"eth0": net.Rail("eth0"), "eth1": net.Rail("eth1")}
	devices := strings.Split(h.start(t, net.Hosts[0], nil, "devices").finish(ncclexport.OK), "\n")
	chosen, spare := strings.Fields(devices[1])[1], strings.Fields(devices[0])[1]
	sent := func(rail string) int64 {
		bytes, _ := net.Hosts[0].Bytes(rail)
		return bytes
	}

	sink := h.start(t, net.Hosts[1], nil, "sink", "1")
	source := h.start(t, net.Hosts[0], nil, "source", "1", sink.next())
	sink.progress()
	const much = 10 << 20
	if sent(chosen) < much || sent(spare) > much/10 {
		t.Errorf("the chosen rail carried %d bytes and the spare one %d", sent(chosen), sent(spare))
	}
	rails[chosen].Cut()
	for sent(spare) < much {
		sink.progress()
	}
	source.input.Close()
	source.finish(ncclexport.OK, "WARN")
	sink.finish(ncclexport.OK)

	// A connection can still be made, although the handle names the dead rail first.
	sink = h.start(t, net.Hosts[1], nil, "sink", "1")
	source = h.start(t, net.Hosts[0], nil, "source", "1", sink.next())
	sink.progress()
	source.input.Close()
	source.finish(ncclexport.OK)
	sink.finish(ncclexport.OK)
}

func TestWeftDoesNotHostItself(t *testing.T) {
	renamed := filepath.Join(t.TempDir(), "libnccl-net.so")
	if err := os.Symlink(library(t), renamed); err != nil {
		t.Fatal(err)
	}
	cfg := weft.Config{Addr: "127.0.0.1:1", NetPlugin: ncclnet.Options{Plugin: renamed}}
	registry, err := cfg.OpenRegistry(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer registry.Close()
	mapped, err := os.ReadFile("/proc/self/maps")
	if names := registry.Names(); err != nil || slices.Contains(names, "ncclnet") || bytes.Contains(mapped, []byte(library(t))) {
		t.Errorf("the library was loaded (%v), with the transports %v", err, names)
	}
}

func TestAPluginIsLeftToNCCLUnlessAskedFor(t *testing.T) {
	root := t.TempDir()
	plugin := filepath.Join(root, "libnccl-net.so")
	if err := os.Rename(testenv.CC(t, "", "-shared", "-fPIC", "-I.", "../../transport/ncclnet/testdata/strict.c"), plugin); err != nil {
		t.Fatal(err)
	}
	program := testenv.CC(t, "", "-I.", "testdata/nccl_beside.c", library(t), "-ldl")
	for setting, inits := range map[string]string{
		"WEFT_NET_PLUGIN=":           "0",
		"NCCL_NET_PLUGIN=" + plugin:  "0",
		"WEFT_NET_PLUGIN=" + plugin:  "1",
		"WEFT_NET_PLUGIN=auto":       "1",
		"WEFT_TRANSPORT=SHM,ncclnet": "1",
	} {
		cmd := exec.CommandContext(t.Context(), program, plugin)
		cmd.Env = append(os.Environ(), "NCCL_ROOT="+root, setting)
		cmd.Stderr = t.Output()
		if out, err := cmd.Output(); err != nil || string(out) != inits {
			t.Errorf("with %s the plugin got %q inits (%v), want %s", setting, out, err, inits)
		}
	}
}

// BenchmarkTest times NCCL's test call on a receive that waits, and shows what
// the library's own threads cost meanwhile.
func BenchmarkTest(b *testing.B) {
	const calls = 100_000_000
	h := buildHost(b, 12)
	var nanoseconds, cores float64
	for b.Loop() {
		output := h.start(b, nil, nil, "waiting", fmt.Sprint(calls)).finish(ncclexport.OK)
		if _, err := fmt.Sscan(output, &nanoseconds, &cores); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(nanoseconds, "ns/op")
	b.ReportMetric(cores, "idle-cores")
}
