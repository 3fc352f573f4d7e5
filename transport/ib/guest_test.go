//go:build linux && !nodlopen

package ib

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

// The TestGuest tests break links and limits, so they run only in rdma-vm.

// Guest stops a test outside the guest, or in one with too few devices.
func Guest(t *testing.T, devices int) {
	t.Helper()
	if !InGuest() {
		t.Skip("runs in .ci/rdma-vm, as .ci/test.d/40-rdma.sh does")
	}
	if each, _ := LivePorts(t); len(each) < devices {
		t.Fatalf("needs RDMA_VM_DEVICES=%d", devices)
	}
}

// Script runs shell commands, and puts their output in any error.
func Script(script string, args ...string) (string, error) {
	out, err := exec.Command("sh", append([]string{"-ec", script, "-"}, args...)...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	return string(out), nil
}

func shell(t *testing.T, script string, args ...string) string {
	t.Helper()
	out, err := Script(script, args...)
	must(t, err)
	return out
}

// RestoreRail brings railN back when the test ends, and waits for its IPv4 GID.
func RestoreRail(t *testing.T, n int) {
	t.Cleanup(func() {
		shell(t, `ip address replace 10.77.0.$(($1 + 1))/24 dev rail$1; ip link set rail$1 up
			until grep -qs ffff:0a4d /sys/class/infiniband/rxe$1/ports/1/gids/*; do sleep 0.1; done`, fmt.Sprint(n))
	})
}

// again runs this test in another process, under a prefix such as "env X=1".
func again(t *testing.T, prefix string) {
	t.Helper()
	mentions(t, shell(t, prefix+` env WEFT_TEST_AGAIN=1 "$1" -test.v -test.run "^$2\$"`, os.Args[0], t.Name()), "--- PASS")
}

func isAgain() bool { return os.Getenv("WEFT_TEST_AGAIN") != "" }

func TestGuestRailsFailAndReturn(t *testing.T) {
	Guest(t, 4)
	const drop, stopDropping = "tc qdisc add dev rail2 root netem loss 100%", "tc qdisc del dev rail2 root"
	for _, c := range []struct{ name, a, b, cut, mend, using string }{
		{"near port down", "rxe0,rxe1", "rxe2,rxe3", "ip link set rail0 down", "ip link set rail0 up", `using="rxe1 to rxe3"`},
		{"silent loss", "rxe0,rxe1", "rxe2,rxe3", drop, stopDropping, `using="rxe1 to rxe3"`},
		{"silent loss of the only rail", "rxe0", "rxe2", drop, stopDropping, "fallback"},
	} {
		t.Run(c.name, func(t *testing.T) {
			a, b := setup{a: New(Options{HCA: c.a}), b: New(Options{HCA: c.b}), fallback: socket.New(socket.Options{})}.connect(t)
			must(t, exchange(a, b, 400_000))
			for device := range strings.SplitSeq(c.a, ",") {
				if sent := a.traffic()[device].Sent; sent < 150_000 {
					t.Errorf("%s carried %d bytes", device, sent)
				}
			}

			t.Cleanup(func() { shell(t, c.mend+" || true") })
			moved := make(chan time.Duration, 1)
			go func() { // while traffic flows
				_, err := Script(c.cut)
				cut := time.Now()
				for err == nil && time.Since(cut) < hung && !strings.Contains(a.log.String(), "lost an RDMA path") {
					time.Sleep(10 * time.Millisecond)
				}
				moved <- time.Since(cut)
			}()
			untilLogged(t, a, b, "lost an RDMA path")
			t.Logf("moved after %v", (<-moved).Round(10*time.Millisecond))
			untilLogged(t, a, b, c.using)
			must(t, exchange(a, b, 8, 400_000))

			shell(t, c.mend)
			untilCarried(t, a, b, "rxe0")
			t.Log(a.log)
		})
	}
}

func TestGuestOnlyRailDownIsAnError(t *testing.T) {
	Guest(t, 4)
	a, b := setup{a: New(Options{HCA: "rxe0"}), b: New(Options{HCA: "rxe3"})}.connect(t)
	shell(t, "ip link set rail3 down")
	RestoreRail(t, 3)
	err := oneWay(a, b, content(0, 100_000), make([]byte, 100_000))
	// Either end may give up first, and name the rail from its own side.
	mentions(t, strings.ToLower(fmt.Sprint(err)), "connection to rank 1", "connection to rank 0", "rxe0", "rxe3", "down")
	t.Log(err)
}

// lockLimited runs test in a process that has the limit. Root is exempt from it
// unless it gives up a capability.
func lockLimited(t *testing.T, kib string, test func()) {
	if isAgain() {
		test()
		return
	}
	Guest(t, 2)
	again(t, "ulimit -l "+kib+"; exec setpriv --bounding-set -ipc_lock")
}

func TestGuestLockLimitOf64KiB(t *testing.T) {
	lockLimited(t, "64", func() {
		r := setup{fallback: socket.New(socket.Options{})}.open(t, New(Options{HCA: "rxe0"}))
		mentions(t, r.log, "WARN", "(ulimit -l) is 64 KiB", "needs at least 2 MiB", "ulimit -l unlimited")
		if names := r.registry.Names(); len(names) != 1 || names[0] != "socket" {
			t.Errorf("usable: %v", names)
		}
	})
}

func TestGuestLockLimitOf8MiB(t *testing.T) {
	lockLimited(t, "8192", func() {
		a, b := setup{a: New(Options{HCA: "rxe0"}), b: New(Options{HCA: "rxe1"})}.connect(t)
		_, err := a.registry.Endpoint("ib").(transport.Registrar).Register(make([]byte, 16<<20))
		mentions(t, err, "registering 16 MiB", "rxe0", "(ulimit -l) is 8 MiB", "needs at least 18464 KiB", "ulimit -l unlimited")
		must(t, exchange(a, b, 8, 300_000))
	})
}

func TestGuestXDR(t *testing.T) {
	Guest(t, 1)
	if !isAgain() {
		dir := t.TempDir()
		shell(t, `cc -shared -fPIC -nostdlib -o "$1/xdr.so" testdata/xdr.c; echo "800 Gb/sec (4X XDR)" >"$1/rate"`, dir)
		const rate = "/sys/class/infiniband/rxe0/ports/1/rate"
		shell(t, `mount --bind "$1/rate" `+rate, dir)
		defer shell(t, "umount "+rate)
		again(t, "LD_PRELOAD="+filepath.Join(dir, "xdr.so"))
		return
	}
	_, devices := LivePorts(t)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	want := "active_speed_ex"
	if regexp.MustCompile(`libibverbs\.so\.1\.\d+\.([23]\d|4[0-8])\.`).Match(maps) { // before rdma-core 49
		want = "sysfs rate"
	}
	if d := devices[0]; d.GBs != 100 || d.Details["speed_source"] != want {
		t.Errorf("got %+v, want 100 GB/s from %s", d, want)
	}
}

func TestGuestPortDownAtFirstIsUsedOnceUp(t *testing.T) {
	Guest(t, 4)
	shell(t, "ip link set rail0 down")
	RestoreRail(t, 0)
	a, b := setup{a: New(Options{HCA: "rxe0"}), b: New(Options{HCA: "rxe2"}), fallback: socket.New(socket.Options{})}.connect(t)
	must(t, exchange(a, b, 8, 400_000))
	mentions(t, a.log, "fallback", "rxe0: the port is not active")
	shell(t, "ip link set rail0 up")
	untilCarried(t, a, b, "rxe0")
}

func TestGuestSlowARP(t *testing.T) {
	Guest(t, 4)
	shell(t, "ip neigh flush all; tc qdisc add dev rail2 root netem loss 100%")
	const mend = "tc qdisc del dev rail2 root"
	t.Cleanup(func() { shell(t, mend+" || true") })
	a, b := setup{a: New(Options{HCA: "rxe0"}), b: New(Options{HCA: "rxe2"}), fallback: socket.New(socket.Options{})}.connect(t)
	must(t, exchange(a, b, 8, 400_000))
	mentions(t, a.log, "fallback", "does not resolve")
	shell(t, mend)
	untilCarried(t, a, b, "rxe0")
}
