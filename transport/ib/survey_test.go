package ib

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
)

const ndr = "400 Gb/sec (4X NDR)"

func survey(root fs.FS, opts Options) ([]transport.Device, error) {
	return backEnd{opts}.Survey(root, slog.New(slog.DiscardHandler))
}

func TestChoiceOfGID(t *testing.T) {
	usual := map[int]string{0: "fe80::1 v1", 1: "fe80::1 v2", 2: "10.0.0.1 v1", 3: "10.0.0.1 v2"}
	many := map[int]string{1: "fe80::1 v2", 3: "fd00::1 v2", 5: "10.0.0.1 v2", 10: "10.9.0.1 v2"}
	for name, c := range map[string]struct {
		gids map[int]string
		opts Options
		want int
	}{
		"routable v2":        {usual, Options{}, 3},
		"v1 on request":      {usual, Options{PreferRoCEv1: true}, 2},
		"fixed index":        {usual, Options{GIDIndex: new(0)}, 0},
		"container, 7":       {map[int]string{3: "10.0.0.9", 6: "10.0.0.1 v1", 7: "10.0.0.1 v2"}, Options{}, 7},
		"container, 11":      {map[int]string{7: "10.0.0.1", 9: "fe80::2 v2", 11: "10.0.0.2 v2"}, Options{}, 11},
		"IPv4 far from IPv6": {map[int]string{1: "fd00::1 v2", 200: "10.0.0.1 v2"}, Options{}, 200},
		"IPv6 only":          {map[int]string{1: "fe80::1 v2", 3: "fd00::1 v2"}, Options{}, 3},
		"link-local only":    {map[int]string{0: "fe80::1 v1", 1: "fe80::1 v2"}, Options{}, 1},
		"self-assigned":      {map[int]string{3: "169.254.0.1 v2", 5: "fd00::1 v2"}, Options{}, 5},
		"IPv4 first":         {many, Options{}, 5},
		"IPv6 on request":    {many, Options{PreferIPv6: true}, 3},
		"within the subnet":  {many, Options{AddrRange: netip.MustParsePrefix("10.9.0.0/16")}, 10},
	} {
		devices, err := survey(portTree("mlx5_0", "Ethernet", ndr, c.gids), c.opts)
		if err != nil || devices[0].Details["gid_index"] != c.want {
			t.Errorf("%s: got %v, %v; want index %d", name, devices, err, c.want)
		}
	}

	var opts Options
	err := opts.ReadSettings(func(name string) string {
		return map[string]string{"WEFT_IB_GID_INDEX": "0x7", "WEFT_NCCL_FILES": "0"}[name]
	})
	must(t, err)
	_, err = survey(portTree("mlx5_0", "Ethernet", ndr, usual), opts)
	if _, ok := errors.AsType[*transport.SettingError](err); !ok {
		t.Errorf("an empty slot gave %v", err)
	}
	mentions(t, err, `WEFT_IB_GID_INDEX="0x7"`, "3 (10.0.0.1)")
}

func TestSpeedFromSysfs(t *testing.T) {
	for rate, want := range map[string]float64{
		"2.5 Gb/sec (1X SDR)": 0.3125, ndr: 50, "800 Gb/sec (4X XDR)": 100, "1600 Gb/sec (4X GDR)": 200,
		"": 0, "0 Gb/sec (4X)": 0, "-1 Gb/sec": 0, "fast": 0,
	} {
		log := new(testenv.Log)
		devices, err := backEnd{Options{}}.Survey(portTree("mlx5_0", "InfiniBand", rate, nil), log.Logger())
		must(t, err)
		if d := devices[0]; d.Assumed != (want == 0) || d.GBs <= 0 || want != 0 && d.GBs != want {
			t.Errorf("%q: got %+v, want %v GB/s", rate, d, want)
		}
		if want == 0 {
			mentions(t, log, "WARN", "mlx5_0:1")
		}
	}
}

func TestBondHasTheSpeedOfItsMembers(t *testing.T) {
	for _, c := range []struct {
		mode, speed string
		want        float64
	}{{"802.3ad 4", "200000", 25}, {"802.3ad 4", "-1", 25}, {"active-backup 1", "100000", 12.5}, {"active-backup 1", "-1", 12.5}} {
		tree := portTree("mlx5_bond_0", "Ethernet", "100 Gb/sec (4X EDR)", map[int]string{3: "10.0.0.1 v2"})
		maps.Copy(tree, fstest.MapFS{
			"sys/class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs/3": file("bond0"),

			"sys/class/net/bond0/bonding/slaves": file("eth0 eth1"),
			"sys/class/net/bond0/bonding/mode":   file(c.mode),
			"sys/class/net/bond0/speed":          file(c.speed),
			"sys/class/net/eth0/speed":           file("100000"),
			"sys/class/net/eth1/speed":           file("100000"),
		})
		if devices, err := survey(tree, Options{}); err != nil || devices[0].GBs != c.want {
			t.Errorf("%+v: got %+v, %v", c, devices, err)
		}
	}
}

func TestFilter(t *testing.T) {
	tree := fstest.MapFS{}
	for _, name := range []string{"mlx5_11", "mlx5_1", "mlx5_2"} {
		maps.Copy(tree, portTree(name, "InfiniBand", ndr, nil))
	}
	for _, c := range []struct {
		spec string
		want []string
		log  []string
	}{
		{"", []string{"mlx5_1", "mlx5_2", "mlx5_11"}, nil},
		{"mlx5_1:1", []string{"mlx5_1", "mlx5_11"}, []string{"port=mlx5_1:1", "port=mlx5_11:1"}},
		{"=mlx5_1:1", []string{"mlx5_1"}, nil},
		{"^mlx5_1", []string{"mlx5_2"}, nil},
		{"^=mlx5_1, mlx5_2:1:0:0,", []string{"mlx5_11"}, nil},
		{"^=mlx5_1,^=mlx5_2", []string{"mlx5_11"}, nil},
		{"mlx5_2,mlx4", []string{"mlx5_2"}, []string{"WARN", "entry=mlx4"}},
		{"mlx5_2:2", nil, []string{"WARN", "entry=mlx5_2:2"}},
	} {
		log := new(testenv.Log)
		devices, err := backEnd{Options{HCA: c.spec}}.Survey(tree, log.Logger())
		var used []string
		for _, d := range devices {
			if d.Used {
				used = append(used, d.Name)
			}
		}
		if len(devices) != 3 || !slices.Equal(used, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%q: uses %v of %d, error %v; want %v", c.spec, used, len(devices), err, c.want)
		}
		mentions(t, log, c.log...)
	}
}

func TestReasonsForPassingOver(t *testing.T) {
	const adapter = "sys/class/infiniband/hca0/"
	for _, c := range []struct{ file, text, want string }{
		{"ports/1/state", "1: DOWN", "not active (DOWN)"},
		{"ports/1/state", "2: INIT", "not active (INIT)"},
		{"ports/1/link_layer", "Unknown", "link layer"},
		{"ports/1/link_layer", "Ethernet", "no GID"},
		{"node_type", "4: RNIC", "iWARP"},
	} {
		tree := portTree("hca0", "InfiniBand", ndr, nil)
		tree[adapter+c.file] = file(c.text)
		devices, err := survey(tree, Options{})
		mentions(t, err, "hca0:1", c.want)
		mentions(t, devices[0].Reason, c.want)
		if devices[0].Used {
			t.Errorf("%+v: the port is used", c)
		}
	}
	_, err := survey(fstest.MapFS{}, Options{})
	mentions(t, err, "no RDMA adapter")
	_, err = survey(portTree("hca0", "InfiniBand", ndr, nil), Options{Disable: true})
	mentions(t, err, "WEFT_IB_DISABLE")
}

// A made-up host, laid out as the kernel does: each adapter is under its PCI
// function, and its entry in sys/class is a link.
func TestMadeUpHost(t *testing.T) {
	tree := fstest.MapFS{}
	var want []string
	for i, p := range []struct{ adapter, layer, rate, state, want string }{ // in PCI order
		{"mlx5_10", "InfiniBand", ndr, "4: ACTIVE", "true 50 InfiniBand 0"},
		{"mlx5_2", "InfiniBand", ndr, "1: DOWN", "false 50 InfiniBand 0"},
		{"mlx5_0", "Ethernet", "200 Gb/sec (4X HDR)", "4: ACTIVE", "true 25 RoCE 3"},
		{"mlx4_0", "InfiniBand", "56 Gb/sec (4X FDR)", "4: ACTIVE", "true 7 InfiniBand 0"},
	} {
		function := fmt.Sprintf("/devices/pci0000:%d0/0000:%[1]d1:00.0", i)
		for path, f := range portTree(p.adapter, p.layer, p.rate, map[int]string{0: "fe80::1 v1", 3: "10.0.0.1 v2"}) {
			tree[strings.Replace(path, "/class", function, 1)] = f
		}
		tree["sys"+function+"/infiniband/"+p.adapter+"/ports/1/state"] = file(p.state)
		tree["sys/class/infiniband/"+p.adapter] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../.." + function + "/infiniband/" + p.adapter)}
		want = append(want, p.adapter+" /sys"+function+" "+p.want+"\n")
	}
	devices, err := survey(tree, Options{})
	var got []string
	for _, d := range devices {
		got = append(got, fmt.Sprintln(d.Name, d.PCIPath, d.Used, d.GBs, d.Details["link_layer"], d.Details["gid_index"]))
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestSnapshotsOfRealHosts(t *testing.T) {
	const shared = "../../../shared"
	if _, err := os.Stat(shared); err != nil {
		t.Skip("other people's snapshots are no part of a clone; TestMadeUpHost stands in")
	}
	for name, want := range map[string][2]float64{"h100-ib-class": {9, 425}, "xeon-mlx4-phi": {1, 7}} {
		archive := filepath.Join(shared, "topologies/sysfs", name+".tar.gz")
		if _, err := os.Stat(archive); err != nil {
			testenv.Missing(t, "needs the snapshot: %v", err)
		}
		dir := t.TempDir()
		must(t, exec.Command("tar", "-xzf", archive, "-C", dir).Run())
		devices, err := survey(os.DirFS(dir), Options{})
		must(t, err)
		var got [2]float64
		for _, d := range devices {
			if d.Used {
				got = [2]float64{got[0] + 1, got[1] + d.GBs}
			}
		}
		if got != want {
			t.Errorf("%s: ports and GB/s are %v, want %v", name, got, want)
		}
	}
}

func FuzzSurvey(f *testing.F) {
	f.Add("^=mlx5_0:1:2,x", ndr, "0000:0000:0000:0000:0000:ffff:0a00:0001")
	f.Fuzz(func(t *testing.T, filter, rate, gid string) {
		tree := portTree("mlx5_0", "Ethernet", rate, map[int]string{1: "fe80::1 v2"})
		tree["sys/class/infiniband/mlx5_0/ports/1/gids/1"] = file(gid)
		devices, err := survey(tree, Options{HCA: filter})
		for _, d := range devices {
			if d.GBs <= 0 || d.Reason == "" || d.Used != (err == nil) {
				t.Errorf("%+v, error %v", d, err)
			}
		}
	})
}
