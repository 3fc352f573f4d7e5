//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/transporttest"
)

// The TestAdapter tests use the real library and this machine's adapters. They
// run when WEFT_TEST_RDMA is 1, or "vm" in .ci/rdma-vm. .ci/test.d/40-rdma.sh
// sets that, and fails unless every one of them passes.

// InGuest says that this is rdma-vm. Like the other exported helpers, it serves
// the tests of whole jobs too.
func InGuest() bool { return os.Getenv("WEFT_TEST_RDMA") == "vm" }

// LivePorts returns the options for each usable port of this machine, which are
// those of the environment narrowed to that port.
func LivePorts(tb testing.TB) (each []Options, devices []transport.Device) {
	tb.Helper()
	if !InGuest() && os.Getenv("WEFT_TEST_RDMA") != "1" {
		tb.Skip("runs in .ci/rdma-vm, as .ci/test.d/40-rdma.sh does, or on real adapters with WEFT_TEST_RDMA=1")
	}
	var opts Options
	must(tb, opts.ReadSettings(os.Getenv))
	e, err := New(opts).Open(tb.Context(), transport.Env{})
	must(tb, err)
	for _, d := range e.Devices() {
		if d.Used {
			opts.HCA = fmt.Sprintf("=%s:%d", d.Name, d.Port)
			each = append(each, opts)
			devices = append(devices, d)
		}
	}
	must(tb, e.Close())
	return each, devices
}

// livePair is one port for each rank. Real rails may not reach each other, so
// outside the guest both ranks share a port.
func livePair(tb testing.TB) (_ setup, devices [2]transport.Device) {
	tb.Helper()
	each, all := LivePorts(tb)
	second := 0
	if InGuest() {
		second = len(each) - 1
	}
	return setup{a: New(each[0]), b: New(each[second])}, [2]transport.Device{all[0], all[second]}
}

func TestAdapterConformance(t *testing.T) {
	s, _ := livePair(t)
	opts := transporttest.Options{Peer: s.b}
	if InGuest() {
		opts = transporttest.Options{Peer: s.b, Large: 600_000, Messages: 80, Timeout: hung, Settle: 100 * time.Millisecond}
	}
	transporttest.Run(t, s.a, opts)
}

func TestAdapterAgreesWithDevinfo(t *testing.T) {
	_, devices := LivePorts(t)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	library := regexp.MustCompile(`/\S*libibverbs\.so\S*`).Find(maps)
	t.Logf("using %s", library)
	if dir := os.Getenv("LD_LIBRARY_PATH"); InGuest() {
		mentions(t, string(library), dir)
	}
	for _, d := range devices {
		out, err := exec.Command(testenv.Program(t, "ibv_devinfo"), "-v", "-d", d.Name, "-i", strconv.Itoa(d.Port)).Output()
		must(t, err)
		number := func(pattern string) float64 {
			match := regexp.MustCompile(pattern).FindSubmatch(out)
			if match == nil {
				t.Fatalf("no %s in:\n%s", pattern, out)
			}
			n, err := strconv.ParseFloat(string(match[1]), 64)
			must(t, err)
			return n
		}
		t.Logf("%s: %v GB/s, %v", d.Name, d.GBs, d.Details)
		mentions(t, string(out), "PORT_ACTIVE")
		gbs := number(`active_width:\s+(\d+)X`) * number(`active_speed:\s+([\d.]+) Gbps`) / 8
		if source := d.Details["speed_source"].(string); strings.HasPrefix(source, "active_speed") && d.GBs != gbs {
			t.Errorf("%s: %v GB/s; ibv_devinfo says %v", d.Name, d.GBs, gbs)
		}
		if d.Details["link_layer"] == "RoCE" {
			entry := regexp.MustCompile(fmt.Sprintf(`GID\[ *%d\]:.*`, d.Details["gid_index"])).Find(out)
			mentions(t, string(entry), d.Details["gid"].(string), "RoCE v2")
		}
	}
}

func resources(t *testing.T) map[string]map[string]uint64 {
	list, err := netlink.RdmaResourceList()
	must(t, err)
	byDevice := map[string]map[string]uint64{}
	for _, r := range list {
		byDevice[r.Name] = r.RdmaResourceSummaryEntries
	}
	return byDevice
}

// PacketsReceived reads the counter of Soft-RoCE, or the standard one.
func PacketsReceived(counters map[string]uint64) uint64 {
	return max(counters["rcvd_pkts"], counters["port_rcv_packets"])
}

func TestAdapterCarriesTheDataAndIsLeftClean(t *testing.T) {
	s, devices := livePair(t)
	before := resources(t)
	a, b := s.connect(t)
	packets := func() (n uint64) {
		for _, counters := range b.registry.Endpoint("ib").(transport.DeviceMeter).DeviceCounters() {
			n += PacketsReceived(counters)
		}
		return n
	}
	const size = 1 << 20
	start := packets()
	src := bytes.Clone(content(0, size))
	a.register(t, src) // left for the endpoint to close
	for range 2 {
		// The second buffer may well have the address of the first, and other pages.
		dst := make([]byte, size)
		release := b.register(t, dst)
		must(t, oneWay(a, b, src, dst))
		must(t, release())
		debug.FreeOSMemory()
		must(t, oneWay(a, b, src, make([]byte, size)))
	}
	// A real adapter does not count what it loops back to itself.
	if got := packets() - start; InGuest() && got < 4*size/4096 {
		t.Errorf("%s received only %d packets", devices[1].Name, got)
	}
	if name := devices[0].Name; resources(t)[name]["qp"] <= before[name]["qp"] {
		t.Error("the kernel shows no new queue pair")
	}
	must(t, together(func() error { return a.Close(t.Context()) }, func() error { return b.Close(t.Context()) }))
	must(t, together(a.registry.Close, b.registry.Close))
	if after := resources(t); !reflect.DeepEqual(after, before) {
		t.Errorf("before: %v; after Close: %v", before, after)
	}
}
