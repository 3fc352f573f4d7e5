package place

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/transport"
)

// twoSockets has CPUs 0-1 and 2-3, and on each NUMA node two NICs: at 0000:N0
// and 0000:N1, where N is the node.
func twoSockets() *graph.Graph {
	root := fstest.MapFS{}
	put := func(name, text string) { root[name] = &fstest.MapFile{Data: []byte(text)} }
	put("proc/cpuinfo", "vendor_id : AuthenticAMD\ncpu family : 25")
	for node, cpus := range []string{"0-1", "2-3"} {
		put(fmt.Sprintf("sys/devices/system/node/node%d/cpulist", node), cpus)
		for i := range 2 {
			dir := pciPath(node, i)[1:]
			put(dir+"/class", "0x020000")
			put(dir+"/numa_node", fmt.Sprint(node))
			put(dir+"/max_link_speed", "16 GT/s")
			put(dir+"/max_link_width", "16")
			root["sys/bus/pci/devices/"+filepath.Base(dir)] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("/" + dir)}
		}
	}
	return graph.Detect(root)
}

func pciPath(node, i int) string {
	return fmt.Sprintf("/sys/devices/pci0000:00/0000:%d%d:00.0", node, i)
}

func topoFile(t *testing.T, inside string) string {
	name := filepath.Join(t.TempDir(), "topo.xml")
	if err := os.WriteFile(name, []byte("<system>"+inside+"</system>"), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

func TestRate(t *testing.T) {
	const moved = `<cpu numaid="0"><nic><net name="far" speed="8000"/></nic></cpu>`
	for name, c := range map[string]struct {
		cpus         []int
		device, file string
		farGBs       float64
		want         string
	}{
		"pinned":            {[]int{1}, "", "", 25, "slow 1* fast 24* far 16 veth 2*"},
		"on the other node": {[]int{2, 3}, "", "", 25, "slow 1 fast 16 far 24* veth 2*"},
		"unpinned":          {[]int{0, 1, 2, 3}, "", "", 25, "slow 1* fast 24* far 24* veth 2*"},
		"no affinity":       {nil, "", "", 25, "slow 1* fast 24* far 24* veth 2*"},
		"device wins":       {[]int{0}, "NUMA:1", "", 25, "slow 1 fast 16 far 24* veth 2*"},
		"near NIC is poor":  {[]int{2}, "", "", 0.125, "slow 1* fast 16* far 0.125* veth 2*"},
		"file moves a port": {[]int{0}, "", moved, 25, "slow 1* fast 24* far 1* veth 2*"},
		"file moves a NIC":  {[]int{0}, "", `<cpu numaid="0"><pci busid="0000:10:00.0"/></cpu>`, 25, "slow 1* fast 24* far 24* veth 2*"},
		"file narrows one":  {[]int{0}, "", `<cpu numaid="0"><pci busid="0000:00:00.0" link_width="4"/></cpu>`, 25, "slow 1* fast 24* far 16 veth 2*"},
		"file places veth":  {[]int{0}, "", `<cpu numaid="1"><nic><net name="veth"/></nic></cpu>`, 25, "slow 1* fast 24* far 16 veth 2"},
		"file adds a node":  {[]int{0, 1, 2, 3}, "", `<cpu numaid="5"><nic><net name="veth"/></nic></cpu>`, 25, "slow 1* fast 24* far 24* veth 2*"},
		"file claims a CPU": {[]int{0}, "", `<cpu numaid="1" affinity="d"/>`, 25, "slow 1 fast 16 far 24* veth 2*"},
	} {
		t.Run(name, func(t *testing.T) {
			o := Options{Device: c.device}
			if c.file != "" {
				o.TopoFile = topoFile(t, c.file)
			}
			p, err := find(o, twoSockets(), c.cpus)
			if err != nil {
				t.Fatal(err)
			}
			devices := []transport.Device{
				{Name: "slow", PCIPath: pciPath(0, 0), GBs: 1},
				{Name: "fast", PCIPath: pciPath(0, 1) + "/virtio0", Port: 2, GBs: 25},
				{Name: "far", PCIPath: pciPath(1, 0), GBs: c.farGBs},
				{Name: "veth", GBs: 2},
			}
			p.Rate(devices)
			var got []string
			for _, d := range devices {
				got = append(got, fmt.Sprint(d.Name, " ", d.PathGBs, map[bool]string{true: "*"}[d.Near]))
			}
			if strings.Join(got, " ") != c.want {
				t.Errorf("got %q, want %q (* is near)", got, c.want)
			}
		})
	}
}

// describe gives the rank that Join would, on a host with one interface.
func describe(t *testing.T, o Options, detected *graph.Graph, cpus []int) plan.RankInfo {
	t.Helper()
	p, err := find(o, detected, cpus)
	if err != nil {
		t.Fatal(err)
	}
	r := plan.RankInfo{Hardware: new(plan.Hardware), Shm: true, Network: true, CPUs: 64, LastCPU: 63}
	p.describeHost(&r, []transport.Device{{Name: "eth0", GBs: 1, Used: true}})
	if r.Hardware, err = plan.DecodeHardware(r.Hardware.Encode(true)); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestRanksFollowThePlannedRing(t *testing.T) {
	// Only the ring 0 2 1 3 runs on NVLink throughout.
	var gpus string
	for gpu, next := range []int{2, 3, 1, 0} {
		gpus += fmt.Sprintf(`<pci busid="0000:a%d:00.0"><gpu dev="%[1]d" sm="80"><nvlink target="0000:a%d:00.0" count="4"/></gpu></pci>`, gpu, next)
	}
	file := topoFile(t, `<cpu numaid="0">`+gpus+`</cpu>`)
	var ranks []plan.RankInfo
	for _, device := range []string{"0", "00000000:A1:00.0", "a2:00.0", " 3 "} {
		ranks = append(ranks, describe(t, Options{TopoFile: file, Device: device}, graph.Detect(fstest.MapFS{}), nil))
	}
	ring, _ := plan.New(ranks, plan.Options{}).ShmGroup(0)
	if twice := fmt.Sprint(slices.Repeat(ring, 2)); !strings.Contains(twice, "0 2 1 3") && !strings.Contains(twice, "3 1 2 0") {
		t.Errorf("the ring is %v", ring)
	}
}

func TestRingStartsBesideTheNIC(t *testing.T) {
	for home := range 2 {
		o := Options{TopoFile: topoFile(t, fmt.Sprintf(`<cpu numaid="%d"><nic><net name="eth0"/></nic></cpu>`, home))}
		ranks := []plan.RankInfo{describe(t, o, twoSockets(), []int{0}), describe(t, o, twoSockets(), []int{2}), {Host: 1}}
		if ring, _ := plan.New(ranks, plan.Options{}).ShmGroup(0); ring[0] != home {
			t.Errorf("with the port on node %d, the ring is %v", home, ring)
		}
	}
}

func TestVisibleGPUs(t *testing.T) {
	g, err := graph.ReadFile("../../../graph/testdata/eight-gpus.xml")
	if err != nil {
		t.Fatal(err)
	}
	root := fstest.MapFS{
		"proc/driver/nvidia/gpus/0000:12:00.0/information": {Data: []byte("Model: \t\t H100\nGPU UUID: \t GPU-8f6e01aa-0001\n")},
		"proc/driver/nvidia/gpus/0000:52:00.0/information": {Data: []byte("Model: \t\t H100\nGPU UUID: \t GPU-77c0ffee-0002\n")},
	}
	for visible, want := range map[string]string{
		"": "[]", "NoDevFiles": "[]", "5": "[5]", "7, 2,0,": "[7 2 0]", "1,-1,2": "[1]", "1,9": "[1]",
		"GPU-77c0ffee-0002,GPU-8f6e": "[3 1]", "GPU-0bad": "[]",
	} {
		if got := fmt.Sprint(visibleGPUs(g, visible, root)); got != want {
			t.Errorf("%q gives %s, want %s", visible, got, want)
		}
	}
}

func TestUnpinnedRanksArePlacedAsLaunched(t *testing.T) {
	o := Options{TopoFile: "../../../graph/testdata/eight-gpus.xml"}
	const all = "0,1,2,3,4,5,6,7"
	for name, c := range map[string]struct {
		variable, visible string
		locals            [2]string
		want              string
	}{
		"in order":          {"LOCAL_RANK", all, [2]string{"", ""}, "GPU 0, GPU 1"},
		"some of a host's":  {"LOCAL_RANK", all, [2]string{"6", "3"}, "GPU 6, GPU 3"},
		"some GPUs visible": {"SLURM_LOCALID", "7,5,4", [2]string{"2", "0"}, "GPU 4, GPU 7"},
		"one process":       {"LOCAL_RANK", "7,5,4", [2]string{"2", "2"}, "GPU 7, GPU 5"},
		"no GPU visible":    {"OMPI_COMM_WORLD_LOCAL_RANK", "", [2]string{"3", "1"}, "NUMA 1, NUMA 0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("CUDA_VISIBLE_DEVICES", c.visible)
			var ranks []plan.RankInfo
			for _, local := range c.locals {
				t.Setenv(c.variable, local)
				ranks = append(ranks, describe(t, o, graph.Detect(fstest.MapFS{}), nil))
			}
			p := plan.New(ranks, plan.Options{})
			if got := p.Place(0) + ", " + p.Place(1); got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}

func TestSlurmLocation(t *testing.T) {
	for _, c := range [][3]string{
		{"", "", ""},
		{"node7", "node", ""},
		{"core.leaf2.node7", "", "core.leaf2"},
		{"core.leaf2.node7.example.org", "switch.switch.node", "core.leaf2"},
	} {
		env := map[string]string{"SLURM_TOPOLOGY_ADDR": c[0], "SLURM_TOPOLOGY_ADDR_PATTERN": c[1]}
		if got := SlurmLocation(func(name string) string { return env[name] }); got != c[2] {
			t.Errorf("%v gives %q", c, got)
		}
	}
}

func TestBadSettings(t *testing.T) {
	for want, o := range map[string]Options{
		`WEFT_TOPO_FILE="/no/such.xml": open`:                                 {TopoFile: "/no/such.xml"},
		`topo.xml: line 1: found </system>`:                                   {TopoFile: topoFile(t, "<cpu>")},
		`WEFT_DEVICE="0": this host has no GPU`:                               {Device: "0"},
		`WEFT_DEVICE="numa:2": this host has no such NUMA node; it has [0 1]`: {Device: "numa:2"},
		`WEFT_DEVICE="0000:77:00.0": this host has no GPU, NIC`:               {Device: "0000:77:00.0"},
		`WEFT_LOCATION="a.b.c.d.e.f.g.h.i": want a dotted path`:               {Location: "a.b.c.d.e.f.g.h.i"},
		`WEFT_DEVICE="cuda": want a GPU index`:                                {Device: "cuda"},
	} {
		_, err := find(o, twoSockets(), nil)
		if _, ok := errors.AsType[*transport.SettingError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a SettingError with %q", err, want)
		}
	}
}

func TestFindOnThisMachine(t *testing.T) {
	p, err := Find(Options{})
	if err != nil || runtime.GOOS == "linux" && len(p.CPUs) != runtime.NumCPU() {
		t.Errorf("got %+v, %v; want %d CPUs", p, err, runtime.NumCPU())
	}
}
