package graph_test

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/graph"
)

// tree is a sysfs snapshot in the making.
type tree fstest.MapFS

// twoSockets has two NUMA nodes of an AMD processor.
func twoSockets() tree {
	t := tree{}
	t.put("proc", "cpuinfo=processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: EPYC")
	t.put("sys/devices/system/node/node0", "cpumap=0f")
	t.put("sys/devices/system/node/node1", "cpulist=4-7")
	return t
}

const socketLink = "cpu:0 sys cpu:1 16"

// put writes files, each given as name=content.
func (t tree) put(dir string, files ...string) {
	for _, file := range files {
		name, content, _ := strings.Cut(file, "=")
		t[path.Join(dir, name)] = &fstest.MapFile{Data: []byte(content + "\n")}
	}
}

func (t tree) link(name, target string) {
	t[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

// pci adds a function under sys/devices, and returns its folder from there.
func (t tree) pci(dir, class string, files ...string) string {
	t.put("sys/devices/"+dir, append(files, "class="+class)...)
	t.link("sys/bus/pci/devices/"+path.Base(dir), "../../../devices/"+dir)
	return dir
}

// port adds an interface (class net) or an RDMA device (class infiniband).
func (t tree) port(dir, class, name string, files ...string) {
	dir = path.Join("devices", dir, class, name)
	t.put("sys/"+dir, append(files, "uevent=")...)
	t.link(path.Join("sys/class", class, name), "../../"+dir)
}

func (t tree) detect() *graph.Graph { return graph.Detect(fstest.MapFS(t)) }

const (
	gen1, gen4, gen5 = "max_link_speed=2.5 GT/s PCIe", "max_link_speed=16.0 GT/s PCIe", "max_link_speed=32.0 GT/s PCIe"
	x1, x8, x16      = "max_link_width=1", "max_link_width=8", "max_link_width=16"
	bridge, ethernet = "0x060400", "0x020000"
	display3D        = "0x030200"
)

// switchedMachine has a GPU and an RDMA NIC behind one switch on NUMA node 1.
func switchedMachine() tree {
	t := twoSockets()
	up := t.pci(t.pci("pci0000:80/0000:80:01.0", bridge, gen4, x16, "numa_node=1")+"/0000:81:00.0", bridge, gen5, x16, "numa_node=1")
	t.pci(t.pci(up+"/0000:82:00.0", bridge, gen5, x16)+"/0000:83:00.0", display3D, gen5, x16, "vendor=0x10de", "current_link_speed=2.5 GT/s", "current_link_width=8")
	nic := t.pci(t.pci(up+"/0000:82:01.0", bridge, gen5, x8)+"/0000:84:00.0", "0x020700", gen5, x16)
	t.port(nic, "infiniband", "mlx5_0", "ports/1/rate=400 Gb/sec (4X NDR)", "ports/1/state=4: ACTIVE", "ports/2/rate=2.5 Gb/sec (1X SDR)", "ports/2/state=1: DOWN")
	t.port(nic, "net", "ib0", "speed=400000")
	t.pci(t.pci(up+"/0000:82:02.0", bridge)+"/0000:85:00.0", "0x010802")
	return t
}

func TestDetectSwitches(t *testing.T) {
	g := switchedMachine().detect()
	wantLinks(t, g, socketLink,
		"cpu:1 pci pci:0000:81:00.0 24",
		"pci:0000:81:00.0 pci gpu:0000:83:00.0 48",
		"pci:0000:81:00.0 pci nic:0000:84:00.0 24",
		"nic:0000:84:00.0 net net:mlx5_0 50",
		"nic:0000:84:00.0 net net:mlx5_0:2 0.3125 standby",
		"nic:0000:84:00.0 net net:ib0 50 standby")
	wantNote(t, g, "gpu:0000:83:00.0", "runs at x8", false)
	if got := fmt.Sprint(g.Nodes[0].CPUs, g.Nodes[1].CPUs); got != "[0 1 2 3] [4 5 6 7]" {
		t.Errorf("CPUs are %s", got)
	}
}

func TestUnreadableLinkEnds(t *testing.T) {
	m := twoSockets()
	m.pci(m.pci("pci0000:00/0000:00:01.0", bridge, gen4, x8)+"/0000:01:00.0", ethernet, "max_link_speed=Unknown", "max_link_width=255", "numa_node=0")
	m.pci(m.pci("pci0000:00/0000:00:02.0", bridge)+"/0000:02:00.0", ethernet, gen5, x8, "numa_node=0")
	m.pci(m.pci("pci0000:00/0000:00:03.0", bridge)+"/0000:03:00.0", ethernet, "numa_node=0")
	m.pci(m.pci("pci0000:00/0000:00:04.0", bridge, gen4, x16)+"/0000:04:00.0", ethernet, gen1, x1, "vendor=0x1af4", "numa_node=0")
	wantLinks(t, m.detect(), socketLink, "cpu:0 pci nic:0000:01:00.0 12", "cpu:0 pci nic:0000:02:00.0 24",
		"cpu:0 pci nic:0000:03:00.0 12 assumed", "cpu:0 pci nic:0000:04:00.0 12 assumed")
}

func TestEmulatedSwitchIsFlaggedAndCanBeOverridden(t *testing.T) {
	for _, port := range [][]string{{gen1, x1}, nil} {
		m := twoSockets()
		up := m.pci(m.pci("pci0000:00/0000:00:01.0", bridge, gen1, x1, "numa_node=0")+"/0000:01:00.0", bridge, gen1, x1)
		m.pci(m.pci(up+"/0000:02:00.0", bridge, port...)+"/0000:03:00.0", display3D, gen5, x16)
		g := m.detect()
		flagged := "pci:0000:01:00.0"
		if port != nil {
			flagged = "gpu:0000:03:00.0"
		}
		wantNote(t, g, flagged, "0.1875 GB/s above a device of 48 GB/s is implausible", true)

		const fast = `link_speed="32 GT/s" link_width="16"`
		mended := oneCPU(t, `<pci busid="0000:01:00.0" %[1]s><pci busid="0000:03:00.0" %[1]s/></pci>`, fast).Merge(g)
		wantLinks(t, mended, socketLink, "cpu:0 pci pci:0000:01:00.0 48", "pci:0000:01:00.0 pci gpu:0000:03:00.0 48")
		if len(mended.Notes) > 0 {
			t.Errorf("notes remain: %+v", mended.Notes)
		}
	}
}

func TestDevicesWithoutAUsableNUMANode(t *testing.T) {
	m := twoSockets()
	m.put("sys/devices/system/node/node9", "cpumap=00", "distance=40 20 10")
	m.pci("pci0000:00/0000:00:01.0", ethernet, gen4, x16, "numa_node=-1", "local_cpulist=0-7")
	m.pci("pci0000:00/0000:00:02.0", ethernet, gen4, x16, "numa_node=-1", "local_cpus=f0")
	m.pci("pci0000:00/0000:00:03.0", ethernet, gen4, x16, "numa_node=9")
	m.pci("pci0000:00/0000:00:04.0", ethernet, gen4, x16, "numa_node=77")
	g := m.detect()
	wantLinks(t, g, socketLink, "cpu:0 pci nic:0000:00:01.0 24", "cpu:1 pci nic:0000:00:02.0 24",
		"cpu:1 pci nic:0000:00:03.0 24", "cpu:0 pci nic:0000:00:04.0 24")
	wantNote(t, g, "nic:0000:00:01.0", "NUMA node unknown", false)
}

func TestWaysToAPCIFunction(t *testing.T) {
	m := tree{}
	m.port(m.pci("LNXSYSTM:00/VMBUS:01/47505500-0002-0000-3130-444531444234/pci0002:00/0002:00:02.0", ethernet, gen4, x8), "net", "eth1", "speed=40000")
	m.port(m.pci("pci0000:00/0000:00:03.0", ethernet, gen4, x8)+"/virtio2", "net", "eth2", "speed=40000")
	m.put("sys/class/net/eth3", "speed=40000")
	m.link("sys/class/net/eth3/device", "/sys/devices/"+m.pci("pci10000:e0/10000:e0:04.0", ethernet, gen4, x8))
	m.pci("pci0000:00/0000:00:05.0", ethernet, gen4, x8)
	m.put("sys/class/net/eth4", "speed=40000", "device/uevent=DRIVER=ice\nPCI_SLOT_NAME=0000:00:05.0")
	m.link("sys/class/net/loop", "loop")
	m.link("sys/class/net/outside", "../../../../../..")
	m.put("sys/class/net", "bonding_masters=")
	wantLinks(t, m.detect(),
		"cpu:0 pci nic:0002:00:02.0 12", "nic:0002:00:02.0 net net:eth1 5",
		"cpu:0 pci nic:0000:00:03.0 12", "nic:0000:00:03.0 net net:eth2 5",
		"cpu:0 pci nic:10000:e0:04.0 12", "nic:10000:e0:04.0 net net:eth3 5",
		"cpu:0 pci nic:0000:00:05.0 12", "nic:0000:00:05.0 net net:eth4 5",
		"cpu:0 net net:loop 1.25 assumed standby", "cpu:0 net net:outside 1.25 assumed standby")
}

func TestNoSysfsIsAFlatMachine(t *testing.T) {
	g := tree{}.detect()
	if len(g.Nodes) != 1 || len(g.Notes) != 1 {
		t.Errorf("got nodes %+v and notes %+v, want one of each", g.Nodes, g.Notes)
	}
	planAndCheck(t, []graph.Host{{Graph: g, Seats: g.Seats(4)}})
}

func TestUnknownInterfaceSpeeds(t *testing.T) {
	for _, speed := range []string{"-1", "0", "65535", "4294967295", "", "fast"} {
		m := tree{}
		m.port("virtual", "net", "eth0", "speed="+speed)
		wantLinks(t, m.detect(), "cpu:0 net net:eth0 1.25 assumed")
	}
}

func TestFunctionsShareALinkButVirtualFunctionsOnTheRootBusDoNot(t *testing.T) {
	for parent, want := range map[string]float64{"pci0000:00": 48, "pci0000:00/0000:00:01.0": 24} {
		m := tree{}
		m.pci("pci0000:00/0000:00:01.0", bridge, gen4, x16)
		for i := range 2 {
			m.port(m.pci(fmt.Sprint(parent, "/0000:01:00.", i), ethernet, gen4, x16), "net", fmt.Sprint("eth", i), "speed=400000")
		}
		g := m.detect()
		if got := planAndCheck(t, alike(g, 2)).GBs(); len(g.Of(graph.NIC)) != 2 || got != want {
			t.Errorf("under %s: %d NICs carry %g GB/s, want 2 and %g", parent, len(g.Of(graph.NIC)), got, want)
		}
	}
}

func TestConsoleDisplaysAreNoGPUs(t *testing.T) {
	m := tree{}
	for i, ids := range [][2]string{{"1a03", "2000"}, {"102b", "0536"}, {"8086", "4680"}, {"1af4", "1050"}, {"1234", "1111"}, {"1002", "515e"}, {"10de", "2684"}} {
		m.pci(fmt.Sprintf("pci0000:00/0000:00:0%d.0", i), "0x030000", "vendor=0x"+ids[0], "device=0x"+ids[1])
	}
	wantLinks(t, m.detect(), "cpu:0 pci gpu:0000:00:06.0 12 assumed")
}

func TestNVLinksAreAssumedFromNVSwitches(t *testing.T) {
	m := tree{}
	m.pci("pci0000:00/0000:00:01.0", display3D, gen5, x16, "vendor=0x10de", "device=0x2330")
	m.pci("pci0000:00/0000:00:02.0", "0x068000", "vendor=0x8086")
	wantLinks(t, m.detect(), "cpu:0 pci gpu:0000:00:01.0 48")
	m.pci("pci0000:00/0000:00:03.0", "0x068000", gen4, x1, "vendor=0x10de")
	m.pci("pci0000:00/0000:00:04.0", "0x068000", gen4, x1, "vendor=0x10de")
	wantLinks(t, m.detect(), "cpu:0 pci gpu:0000:00:01.0 48", "cpu:0 pci nvswitch:0000:00:03.0 1.5",
		"gpu:0000:00:01.0 nvlink nvswitch:0000:00:03.0 370.8 assumed")
}

func TestXGMIFromTheComputeDriver(t *testing.T) {
	m := tree{}
	for i := 1; i <= 2; i++ {
		m.pci(fmt.Sprintf("pci0000:00/0000:0%d:00.0", i), "0x120000", gen5, x16, "vendor=0x1002")
		m.put(fmt.Sprint("sys/class/kfd/kfd/topology/nodes/", i),
			fmt.Sprintf("properties=gfx_target_version 90402\nlocation_id %d\ndomain 0", i<<8),
			"io_links/0/properties=type 2\nnode_to 0\nweight 20",
			fmt.Sprintf("io_links/1/properties=type 11\nnode_to %d\nweight 15", 3-i))
	}
	wantLinks(t, m.detect(), "cpu:0 pci gpu:0000:01:00.0 48", "cpu:0 pci gpu:0000:02:00.0 48", "gpu:0000:01:00.0 xgmi gpu:0000:02:00.0 48")
}

func TestDetectThisMachine(t *testing.T) { checkShape(t, graph.Detect(os.DirFS("/"))) }

func TestMergeSkeleton(t *testing.T) {
	skeleton := parse(t, `<system><cpu numaid="0">
		<pci busid="ffff:ff:01.0" link_speed="32 GT/s" link_width="16"><pci busid="0000:83:00.0" link_width="4"/></pci>
		<pci busid="ffff:ff:02.0"><pci busid="0000:99:00.0" class="0x030200"/></pci>
		<nic><net name="ib0" speed="100000"/><net name="gone" speed="8000"/></nic></cpu></system>`)
	merged := skeleton.Merge(switchedMachine().detect())
	wantLinks(t, merged.Trim(), socketLink,
		"cpu:0 pci pci:ffff:ff:01.0 48",
		"pci:ffff:ff:01.0 pci gpu:0000:83:00.0 12",
		"cpu:0 net net:ib0 12.5 standby",
		"cpu:1 pci pci:0000:81:00.0 24",
		"pci:0000:81:00.0 pci nic:0000:84:00.0 24",
		"nic:0000:84:00.0 net net:mlx5_0 50",
		"nic:0000:84:00.0 net net:mlx5_0:2 0.3125 standby")
	if len(merged.Of(graph.GPU)) != 2 || len(skeleton.Nodes) != 7 {
		t.Error("want the file's other GPU kept until Trim, and the skeleton untouched")
	}
}

func TestMergeWarnsOfPortsThatTheHostLacks(t *testing.T) {
	host := oneCPU(t, `<nic><net name="eth0"/><net name="mlx5_0"/></nic>`)
	typo := oneCPU(t, `<nic><net name="eth0"/><net name="mlx5_10"/><net name="mlx5_2"/></nic>`)
	wantNote(t, typo.Merge(host).Trim(), "", `names "mlx5_2" "mlx5_10", which this host lacks; its ports are "eth0" "mlx5_0"`, true)
	wantNoWarning(t, oneCPU(t, `<nic><net name="eth0"/><net name="cxi0"/><net/></nic>`).Merge(host))
	wantNoWarning(t, typo.Merge(oneCPU(t, "")))
}

func TestOneLaneBesideC2CIsHealthy(t *testing.T) {
	for _, port := range [][]string{{gen1, x1}, nil} {
		m := twoSockets()
		up := m.pci(m.pci("pci0000:00/0000:00:01.0", bridge, gen1, x1, "numa_node=0")+"/0000:01:00.0", bridge, gen1, x1)
		m.pci(m.pci(up+"/0000:02:00.0", bridge, port...)+"/0000:03:00.0", display3D, gen5, x16, "vendor=0x10de", "device=0x31c2")
		wantNoWarning(t, m.detect())
	}
	wantNoWarning(t, domain(t, 1, 4))
}

func TestMergeFindsNodesThatAFileDoesNotNumber(t *testing.T) {
	const port = `<nic><net name="ib0" speed="100000"/></nic>`
	for cpus, home := range map[string]string{
		`<cpu numaid="-1">` + port + `</cpu>`: "cpu:0", // as NCCL dumps a virtual machine
		`<cpu/><cpu>` + port + `</cpu>`:       "cpu:1",
	} {
		g := parse(t, "<system>"+cpus+"</system>").Merge(switchedMachine().detect())
		checkShape(t, g)
		at := g.Nodes[g.Home(node(t, g, "net:ib0"))]
		if len(g.Of(graph.CPU)) != 2 || at.ID != home || len(at.CPUs) == 0 {
			t.Errorf("%s: want two NUMA nodes, and the port beside the CPUs of %s; got\n%s", cpus, home, dump(g))
		}
	}
}

func TestMergeOfEightGPUsAndThirtyTwoNICs(t *testing.T) {
	m := twoSockets()
	file := "<system><cpu numaid=\"0\">"
	for gpu := range 8 {
		file += fmt.Sprintf(`<pci busid="ffff:ff:0%d.0" link_speed="32 GT/s" link_width="16">`, gpu)
		for i := range 5 {
			id, class := fmt.Sprintf("0000:%d%d:00.0", gpu, i), display3D
			if i > 0 {
				class = ethernet
				m.port("pci0000:00/"+id, "infiniband", fmt.Sprint("rdmap", gpu, i), "ports/1/rate=100 Gb/sec")
			}
			m.pci("pci0000:00/"+id, class, gen5, x16, "numa_node=0")
			file += fmt.Sprintf(`<pci busid="%s"/>`, id)
		}
		file += "</pci>" + strings.Repeat("<pci/>", 30)
	}
	g := parse(t, file+"</cpu></system>").Merge(m.detect()).Trim()
	if got := fmt.Sprint(len(g.Of(graph.GPU)), len(g.Of(graph.Net)), len(g.Of(graph.PCI))); got != "8 32 8" {
		t.Errorf("GPUs, ports and switches: %s", got)
	}
	planAndCheck(t, alike(g, 2))
}

// FuzzDetect overwrites one file or link of a sound tree.
func FuzzDetect(f *testing.F) {
	f.Add("sys/devices/system/node/node1/cpulist", "0-70000", false)
	f.Add("sys/class/infiniband/mlx5_0/ports/1/rate", "1e99", false)
	f.Add("sys/class/net/ib0", "../../bus/pci/devices/0000:83:00.0/0000:84:00.0/x/0000:83:00.0", true)
	f.Add("sys/bus/pci/devices/junk/class", "0x0300", false)
	f.Fuzz(func(t *testing.T, name, content string, isLink bool) {
		m := switchedMachine()
		if !fs.ValidPath(name) || name == "." {
			return
		}
		m.put(".", name+"="+content)
		if isLink {
			m.link(name, content)
		}
		g := m.detect()
		if paths := g.Paths(0); paths[len(paths)-1].Class == graph.DIS {
			t.Errorf("disconnected:\n%s", dump(g))
		}
	})
}
