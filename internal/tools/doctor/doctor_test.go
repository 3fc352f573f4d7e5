package doctor

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// wantFindings checks the findings that are not OK, each against "level text".
func wantFindings(t *testing.T, r *Report, want ...string) {
	t.Helper()
	var text bytes.Buffer
	if err := r.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	found := slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Level == OK })
	if len(found) != len(want) {
		t.Fatalf("want %q, got:\n%s", want, &text)
	}
	for i, f := range found {
		level, part, _ := strings.Cut(want[i], " ")
		if string(f.Level) != level || f.Remedy == "" || !strings.Contains(f.Text+" "+f.Remedy, part) {
			t.Errorf("want %q, got %+v", want[i], f)
		}
	}
}

const noFiles = "WEFT_NCCL_FILES=0"

func TestSettings(t *testing.T) {
	r := &Report{}
	r.checkSettings([]string{
		"WEFT_TOKN=secret", "WEFT_IB_HCAS=x", "weft_timeout=1s", "WEFT_FOO=1", "WFT_ALGO=ring",
		"WEFT_IB_GID_INDEX=3", "WEFT_EMPTY=", "PATH=/bin", "WEFT_PEER_TIMEOUT=5", noFiles,
		"NCCL_IB_TIMEOUT=1000", "NCCL_DEBUG=INFO", "NCCL_IB_TCX=1", "nccl_ib_sl=1", "WEFT_TOKEN=secret",
	})
	wantFindings(t, r, `problem WEFT_PEER_TIMEOUT="5"`, "warning taken as 31", "warning docs/settings.md", "warning to WEFT_IB_HCA", "warning to WEFT_TOKEN", "warning to WEFT_ALGO",
		"warning to NCCL_IB_SL", "warning to WEFT_TIMEOUT")
	if strings.Contains(fmt.Sprint(r), "secret") {
		t.Error("the report shows a token")
	}
}

func TestLockLimit(t *testing.T) {
	r := &Report{}
	r.checkLockLimit(64<<10, false, Warning)
	r.checkLockLimit(8<<20, false, Note)
	r.checkLockLimit(64<<10, true, Problem)
	r.checkLockLimit(^uint64(0), false, Problem)
	r.checkLockLimit(64<<10, false, Problem)
	wantFindings(t, r, "warning 64 KiB", "note ulimit -l unlimited", "problem no other transport")
}

// machine is one RoCE adapter in a slot, healthy but for the changes given.
func machine(changes map[string]string) fs.FS {
	const slot, card = "sys/devices/pci0000:00/0000:00:01.0", "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0"
	const port = card + "/infiniband/mlx5_0/ports/1"
	tree := fstest.MapFS{}
	files := map[string]string{
		"SLOT/class": "0x060400", "SLOT/max_link_speed": "16.0 GT/s PCIe", "SLOT/max_link_width": "16",
		"CARD/class": "0x020000", "CARD/max_link_speed": "16.0 GT/s PCIe", "CARD/max_link_width": "16",
		"CARD/current_link_speed": "16.0 GT/s PCIe", "CARD/current_link_width": "16",
		"PORT/state": "4: ACTIVE", "PORT/link_layer": "Ethernet", "PORT/rate": "200 Gb/sec (4X HDR)",
		"PORT/gids/0": "::ffff:10.0.0.1", "PORT/gid_attrs/types/0": "RoCE v2",
	}
	for _, set := range []map[string]string{files, changes} {
		for name, text := range set {
			tree[strings.NewReplacer("SLOT", slot, "CARD", card, "PORT", port).Replace(name)] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
	}
	for name, target := range map[string]string{
		pciDevices + "/0000:00:01.0": slot, pciDevices + "/0000:01:00.0": card,
		"sys/class/infiniband/mlx5_0": card + "/infiniband/mlx5_0", card + "/infiniband/mlx5_0/device": card,
	} {
		tree[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(strings.Repeat("../", strings.Count(name, "/")) + target)}
	}
	return tree
}

func TestSnapshot(t *testing.T) {
	for name, c := range map[string]struct {
		changes map[string]string
		environ []string
		want    []string
	}{
		"healthy":       {},
		"lost lanes":    {changes: map[string]string{"CARD/current_link_width": "4"}, want: []string{"warning (mlx5_0) trained at 16 GT/s x4, below its maximum of 16 GT/s x16"}},
		"slow":          {changes: map[string]string{"CARD/current_link_speed": "8 GT/s"}, want: []string{"warning trained at 8 GT/s x16"}},
		"unknown speed": {changes: map[string]string{"CARD/current_link_speed": "Unknown"}},
		"narrow slot": {
			changes: map[string]string{"SLOT/max_link_width": "8", "CARD/current_link_width": "8"},
			want:    []string{"warning 25 GB/s, 12 over its path", "note its slot only 16 GT/s x8"},
		},
		"link-local GID": {changes: map[string]string{"PORT/gids/0": "fe80::1"}, want: []string{"warning link-local"}},
		"no GID":         {changes: map[string]string{"PORT/gids/0": "::"}, want: []string{"warning an IP address", "warning no device reaches"}},
		"down":           {changes: map[string]string{"PORT/state": "1: DOWN"}, want: []string{"warning cable", "warning no device reaches"}},
		"stray filter":   {environ: []string{"NCCL_IB_HCA=mlx5_0,mlx5_7"}, want: []string{"warning entry=mlx5_7"}},
		"NCCL's GID":     {environ: []string{"NCCL_IB_GID_INDEX=3"}, want: []string{`warning NCCL_IB_GID_INDEX="3"`}},
		"no such GID":    {environ: []string{"WEFT_IB_GID_INDEX=3"}, want: []string{"problem WEFT_IB_GID_INDEX"}},
	} {
		t.Run(name, func(t *testing.T) {
			wantFindings(t, CheckSnapshot(machine(c.changes), append(c.environ, noFiles)), c.want...)
		})
	}
}

func TestOnlyLoopbackStaysOnTheHost(t *testing.T) {
	for name, want := range map[string][]string{"lo": {"warning no device reaches"}, "lom1": nil} {
		tree := fstest.MapFS{"sys/class/net/" + name + "/operstate": {Data: []byte("up")}}
		wantFindings(t, CheckSnapshot(tree, []string{"WEFT_SOCKET_IFNAME=" + name, noFiles}), want...)
	}
}

func TestEveryHostMeetsTwoOthers(t *testing.T) {
	for n := 2; n < 40; n++ {
		met := map[int]map[int]bool{}
		for _, round := range pairings(n) {
			busy := map[int]bool{}
			for _, pair := range round {
				for end, h := range pair {
					if busy[h] || met[h][pair[1-end]] || h >= n {
						t.Fatalf("%d hosts: %v", n, pairings(n))
					}
					busy[h] = true
					if met[h] == nil {
						met[h] = map[int]bool{}
					}
					met[h][pair[1-end]] = true
				}
			}
		}
		for h := range n {
			if len(met[h]) < min(2, n-1) {
				t.Fatalf("of %d hosts, %d meets %v", n, h, met[h])
			}
		}
	}
}

func TestRailsFollowAddressesBeforeNames(t *testing.T) {
	at := func(name, addr string) port {
		return port{Transport: "socket", Name: name, Addr: netip.MustParseAddr(addr)}
	}
	r := &Report{}
	steps := r.plan([]host{
		{Name: "a", Ports: []port{at("eth0", "10.0.0.1"), at("eth1", "10.1.0.1")}},
		{Name: "a", Rank: 1},
		{Name: "b", Rank: 2, Ports: []port{at("eth0", "10.1.0.2")}},
	})
	if len(steps) != 1 || steps[0][0].Ports[0].Name != "eth1" || steps[0][0].Ranks != [2]int{0, 2} {
		t.Errorf("%+v", steps)
	}
	wantFindings(t, r, "warning socket eth0 is missing on b")

	// Links are judged by rail, so two networks must not share a name.
	both := []port{at("eth0", "10.1.0.2"), at("eth1", "10.0.0.2")}
	r = &Report{}
	steps = r.plan([]host{{Name: "a", Ports: []port{at("eth0", "10.0.0.1")}}, {Name: "b", Rank: 1, Ports: both}, {Name: "c", Rank: 2, Ports: both}})
	if first, last := steps[0][0].Rail, steps[len(steps)-1][0].Rail; first != "socket eth0" || last != "socket eth0 of b" {
		t.Errorf("the rails are %q and %q", first, last)
	}
}

func TestOutliers(t *testing.T) {
	slow := func(m *Measurement) { m.GBs[1] = 2 }
	for name, c := range map[string]struct {
		hosts  int
		where  string // in "eth1 h0 h1"
		damage func(*Measurement)
		want   []string
	}{
		"healthy":       {8, "nowhere", slow, nil},
		"one of three":  {3, "eth1 *h2", slow, []string{"warning outlier: eth1 on h2, with all 2"}},
		"one of eight":  {8, "eth0 *h5", slow, []string{"warning outlier: eth0 on h5, with all 3"}},
		"late":          {4, "eth0 *h1", func(m *Measurement) { m.LatencyMicros = 900 }, []string{"warning outlier: eth0 on h1"}},
		"unreachable":   {4, "eth0 *h1", func(m *Measurement) { m.Error, m.GBs = "no route", [2]float64{} }, []string{"warning eth0 on h1, with all 3 hosts tried: no route"}},
		"slower label":  {4, "eth0 *h1", func(m *Measurement) { m.GBs, m.PredictedGBs = [2]float64{1.2, 1.2}, 1.25 }, []string{"warning outlier: eth0 on h1"}},
		"one path":      {4, "eth0 h0 h3*", slow, []string{"warning the path between h0 and h3"}},
		"a rail of two": {2, "eth1 *", slow, []string{"warning outlier: socket eth1 reaches 2 of a predicted 12.5 GB/s between h0 and h1"}},
		"a dead rail":   {3, "eth1 *", func(m *Measurement) { m.Error = "refused" }, []string{"warning socket eth1 joins no two hosts"}},
		"all slow":      {3, "*", slow, []string{"warning socket eth0 reaches 2", "warning socket eth1 reaches 2"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := &Report{}
			for _, rail := range []string{"eth0", "eth1"} {
				for _, pair := range slices.Concat(pairings(c.hosts)...) {
					m := Measurement{
						Rail: "socket " + rail, Hosts: [2]string{fmt.Sprint("h", pair[0]), fmt.Sprint("h", pair[1])},
						Devices: [2]string{rail, rail}, LatencyMicros: 20, GBs: [2]float64{11, 10}, PredictedGBs: 12.5,
					}
					start, inside, _ := strings.Cut(c.where, "*")
					if id := rail + " " + m.Hosts[0] + " " + m.Hosts[1]; strings.HasPrefix(id, start) && strings.Contains(id, inside) {
						c.damage(&m)
					}
					r.Links = append(r.Links, m)
				}
			}
			r.judgeLinks()
			wantFindings(t, r, c.want...)
		})
	}
}
