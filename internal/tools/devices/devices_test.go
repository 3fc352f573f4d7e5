package devices

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/transport"
)

func configWith(t *testing.T, name, value string) weft.Config {
	t.Helper()
	cfg := weft.Config{Log: slog.New(slog.DiscardHandler)}
	if err := cfg.ReadSettings(func(asked string) string { return map[string]string{name: value, "WEFT_NCCL_FILES": "0"}[asked] }); err != nil {
		t.Fatal(err)
	}
	return cfg
}

func used(list List, err error) string {
	if err != nil {
		return err.Error()
	}
	var names []string
	for _, r := range list {
		if r.Used {
			names = append(names, fmt.Sprintf("%s=%g/%g", r.Label(), r.GBs, r.PathGBs))
		}
	}
	return strings.Join(names, " ")
}

func TestSettingsApplyToAFile(t *testing.T) {
	g, err := graph.ReadXML("test", strings.NewReader(`<system version="1"><cpu numaid="0">
		<pci busid="0000:01:00.0" class="0x020700" link_speed="8 GT/s" link_width="16"><nic>
			<net name="mlx5_1" dev="0" speed="200000" port="1" guid="0x1"/></nic></pci>
		<pci busid="0000:02:00.0" class="0x020700" link_speed="16 GT/s" link_width="16"><nic>
			<net name="mlx5_11" dev="1" speed="100000" port="1" guid="0x2"/></nic></pci>
		<nic><net name="eth0" dev="2" speed="10000" port="0"/><net name="docker0" dev="3" speed="10000" port="0"/></nic>
		</cpu></system>`))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range [][3]string{
		{"", "", "mlx5_1:1=25/12 mlx5_11:1=12.5/12.5 eth0=1.25/1.25"},
		{"NCCL_IB_HCA", "=mlx5_1:1", "mlx5_1:1=25/12 eth0=1.25/1.25"},
		{"WEFT_IB_DISABLE", "1", "eth0=1.25/1.25"},
		{"WEFT_TRANSPORT", "socket", "eth0=1.25/1.25"},
		{"WEFT_SOCKET_IFNAME", "docker", "mlx5_1:1=25/12 mlx5_11:1=12.5/12.5 docker0=1.25/1.25"},
		{"WEFT_SOCKET_IFNAME", "bond", `WEFT_SOCKET_IFNAME="bond"`},
		{"WEFT_TRANSPORT", "TCP", "eth0=1.25/1.25"},
		{"WEFT_TRANSPORT", "all", "mlx5_1:1=25/12 mlx5_11:1=12.5/12.5 eth0=1.25/1.25"},
		{"WEFT_TRANSPORT", "pigeon", `WEFT_TRANSPORT="pigeon"`},
	} {
		if got := used(FromFile(g, configWith(t, c[0], c[1]))); got != c[2] && !strings.HasPrefix(got, c[2]+": ") {
			t.Errorf("%s=%s: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
}

func TestUnfitPortsOfAFileAreNotUsed(t *testing.T) {
	for ports, want := range map[string]string{
		`<net name="mlx5_0" state="down"/><net name="eth0" state="down"/>`: "", // with nothing better beside them
		`<net name="mlx5_0" net="0"/>`:                                     "",
		`<net name="eth0"/><net name="cali1"/>`:                            "eth0=1.25/1.25",
	} {
		g, err := graph.ReadXML("test", strings.NewReader("<system><cpu><nic>"+ports+"</nic></cpu></system>"))
		if err != nil {
			t.Fatal(err)
		}
		if got := used(FromFile(g, configWith(t, "", ""))); got != want {
			t.Errorf("%s: got %q, want %q", ports, got, want)
		}
	}
}

func TestSnapshotAsJSON(t *testing.T) {
	tree := fstest.MapFS{}
	for name, text := range map[string]string{
		"infiniband/mlx5_0/ports/1/state": "4: ACTIVE", "infiniband/mlx5_0/ports/1/link_layer": "InfiniBand",
		"infiniband/mlx5_0/ports/1/rate": "800 Gb/sec (4X XDR)", "infiniband/mlx5_1/ports/1/state": "1: DOWN",
		"net/eth0/speed": "100000", "net/eth0/operstate": "up", "net/eth1/operstate": "down",
	} {
		tree["sys/class/"+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	list, err := FromSnapshot(tree, configWith(t, "", ""))
	if err != nil {
		t.Fatal(err)
	}
	text, err := json.Marshal(list)
	var rows []map[string]any
	if err != nil || json.Unmarshal(text, &rows) != nil || len(rows) != 4 {
		t.Fatalf("%v: %s", err, text)
	}
	for i, want := range []map[string]any{
		{"transport": "ib", "name": "mlx5_0", "port": 1.0, "gbs": 100.0, "used": true, "gid_index": 0.0, "speed_source": "sysfs rate"},
		{"name": "mlx5_1", "used": false, "reason": "the port is not active (DOWN)"},
		{"transport": "socket", "name": "eth0", "gbs": 12.5, "used": true},
		{"name": "eth1", "used": false, "reason": "down"},
	} {
		for key, value := range want {
			if rows[i][key] != value {
				t.Errorf("row %d: %s is %v, want %v", i, key, rows[i][key], value)
			}
		}
	}
}

func TestPortsOfADumpKeepTheirOwnNumbers(t *testing.T) {
	g, err := graph.ReadXML("test", strings.NewReader(`<system><cpu numaid="0">
		<pci busid="0000:01:00.0"><nic><net name="mlx5_0" port="1"/><net name="mlx5_1" port="2"/></nic></pci>
		<pci busid="0000:02:00.0"><nic><net name="mlx4_0" port="1"/><net name="mlx4_0" port="2"/></nic></pci>
		<pci busid="0000:03:00.0"><nic><net name="mlx4_1" port="1"/><net name="mlx4_1" port="3"/></nic></pci>
		</cpu></system>`))
	if err != nil {
		t.Fatal(err)
	}
	const want = "mlx5_1:1=1.25/1.25 mlx4_0:2=1.25/1.25 mlx4_1:2=1.25/1.25"
	if got := used(FromFile(g, configWith(t, "NCCL_IB_HCA", "=mlx5_1:1,mlx4_0:2,mlx4_1:2"))); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestDescribedMachineTakesTheTransportsOfAJob(t *testing.T) {
	g, err := graph.ReadXML("test", strings.NewReader(`<system><cpu><nic><net name="eth0"/></nic></cpu></system>`))
	if err != nil {
		t.Fatal(err)
	}
	cfg := weft.Config{Plugins: []transport.Transport{standIn{name: "own"}}, Transports: []string{"own", " TCP"}}
	list, err := FromFile(g, cfg)
	if err != nil || !slices.ContainsFunc(list, func(r Row) bool { return r.Name == "eth0" && r.Used }) {
		t.Errorf("got %v, %v", list, err)
	}
	cfg.Plugins = nil
	if _, err := FromFile(g, cfg); err == nil || !strings.Contains(err.Error(), `no transport is named "own"`) {
		t.Errorf("got %v", err)
	}
}
