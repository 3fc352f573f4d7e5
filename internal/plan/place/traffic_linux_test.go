package place_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// These tests run real ranks on hosts made of network namespaces, and tell from
// byte counters which way an allreduce went.

const messageBytes = 4 << 20

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"rank": testjob.Role(reduceOnce), "every call": testjob.Role(everyCall)})
}

// reduceOnce prints the bytes that an allreduce sent to each rank.
func reduceOnce(ctx context.Context, c *weft.Comm) error {
	data := slices.Repeat([]int32{1}, messageBytes/4)
	if err := weft.AllReduce(ctx, c, data, data, weft.Sum); err != nil {
		return err
	}
	if slices.Min(data) != int32(c.Size()) || slices.Max(data) != int32(c.Size()) {
		return fmt.Errorf("sums run from %d to %d", slices.Min(data), slices.Max(data))
	}
	sent := make([]uint64, c.Size())
	for _, peer := range c.Stats().Peers {
		for _, device := range peer.Devices {
			sent[peer.Rank] += device.Sent
		}
	}
	return json.NewEncoder(os.Stdout).Encode(sent)
}

type rank struct {
	host   int
	device string
	cpu    string // to pin it to
}

// runRing runs a ring allreduce, and returns the ring that the traffic took from
// rank 0. It is all on sockets, whose bytes are counted for each peer.
func runRing(t *testing.T, net *netns.Net, topology string, ranks ...rank) []int {
	t.Helper()
	file := filepath.Join(t.TempDir(), "topo.xml")
	if err := os.WriteFile(file, []byte("<system>"+topology+"</system>"), 0o600); err != nil {
		t.Fatal(err)
	}
	next := make([]int, len(ranks))
	var waits []func()
	for i, r := range ranks {
		argv := testrank.Argv(t, "rank", append(testrank.Env(i, len(ranks), net.Hosts[ranks[0].host].Addr("eth0"), 29500),
			"WEFT_ALGO=ring", "WEFT_TRANSPORT=socket", "WEFT_TOPO_FILE="+file, "WEFT_DEVICE="+r.device)...)
		if r.cpu != "" {
			argv = append([]string{testenv.Program(t, "taskset"), "-c", r.cpu}, argv...)
		}
		cmd := net.Hosts[r.host].Exec(argv...)
		var stdout, stderr bytes.Buffer
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		waits = append(waits, func() {
			var sent []uint64
			if err := cmd.Wait(); err != nil || json.Unmarshal(stdout.Bytes(), &sent) != nil || slices.Max(sent) < messageBytes {
				t.Fatalf("rank %d: %v\n%s%s", i, err, &stdout, &stderr)
			}
			next[i] = slices.Index(sent, slices.Max(sent))
		})
	}
	for _, wait := range waits {
		wait()
	}
	ring := []int{0}
	for len(ring) < len(ranks) {
		ring = append(ring, next[ring[len(ring)-1]])
	}
	return ring
}

// sentBy returns a function that tells how many messages' worth an interface has sent since now.
func sentBy(host *netns.Host, ifname string) func() float64 {
	before, _ := host.Bytes(ifname)
	return func() float64 {
		now, _ := host.Bytes(ifname)
		return float64(now-before) / messageBytes
	}
}

func TestTopologyFileChangesTheNIC(t *testing.T) {
	net := netns.New(t, 2)
	net.Rail("eth0")
	net.Rail("eth1")
	here, err := place.Find(place.Options{})
	if err != nil {
		t.Fatal(err)
	}
	// The file gives NUMA node 0 the one CPU that the ranks are pinned to.
	cpu := here.CPUs[0]
	mask := fmt.Sprintf("%x%s", 1<<(cpu%32), strings.Repeat(",0", cpu/32))
	for _, names := range [][2]string{{"eth0", "eth1"}, {"eth1", "eth0"}} {
		near, far := sentBy(net.Hosts[0], names[0]), sentBy(net.Hosts[0], names[1])
		runRing(t, net, fmt.Sprintf(`<cpu numaid="0" affinity="%s"><nic><net name="%s"/></nic></cpu>`+
			`<cpu numaid="1" affinity="1%s"><nic><net name="%s"/></nic></cpu>`, mask, names[0], strings.Repeat(",0", cpu/32+1), names[1]),
			rank{host: 0, cpu: fmt.Sprint(cpu)}, rank{host: 1, cpu: fmt.Sprint(cpu)})
		if near() < 1 || far() > 0.05 {
			t.Errorf("%s, which is near, sent %.2f messages, and %s sent %.2f", names[0], near(), names[1], far())
		}
	}
}

// circleOfGPUs has NVLinks only between neighbours in order, and its port beside the first.
func circleOfGPUs(order ...int) string {
	var xml string
	for i, gpu := range order {
		inside := fmt.Sprintf(`<pci busid="g%d"><gpu dev="%[1]d" sm="80"><nvlink target="g%d" count="2"/></gpu></pci>`, gpu, order[(i+1)%len(order)])
		if i == 0 {
			inside = `<pci busid="switch">` + inside + `<pci busid="nic"><nic><net name="eth0" gdr="1"/></nic></pci></pci>`
		}
		xml += inside
	}
	return `<cpu numaid="0">` + xml + `</cpu>`
}

func TestTopologyFileChangesTheRing(t *testing.T) {
	net := netns.New(t, 2)
	net.Rail("eth0")
	ranks := []rank{{device: "0"}, {device: "1"}, {device: "2"}, {device: "3"}, {host: 1, device: "0"}}
	for _, order := range [][]int{{0, 1, 2, 3}, {0, 2, 1, 3}, {0, 1, 3, 2}} {
		backwards := []int{0, order[3], order[2], order[1], 4}
		if ring := runRing(t, net, circleOfGPUs(order...), ranks...); !slices.Equal(ring, append(order, 4)) && !slices.Equal(ring, backwards) {
			t.Errorf("NVLinks join %v, but the traffic went %v", order, ring)
		}
	}
}

func TestRingLeavesEachHostOnceWhateverTheOrderOfRanks(t *testing.T) {
	net := netns.New(t, 3)
	net.Rail("eth0")
	for _, hosts := range [][]int{{0, 0, 1, 1, 2, 2}, {0, 1, 2, 0, 1, 2}, {2, 0, 2, 1, 2, 0}} {
		var ranks []rank
		for _, host := range hosts {
			ranks = append(ranks, rank{host: host})
		}
		var counters []func() float64
		for _, host := range net.Hosts {
			counters = append(counters, sentBy(host, "eth0"))
		}
		ring := runRing(t, net, "", ranks...)
		// One hop of a ring of six carries 10/6 of the message.
		for host, sent := range counters {
			if hops := sent() * 6 / 10; hops < 1 || hops > 1.5 {
				t.Errorf("ranks on hosts %v went round as %v, and host %d sent %.2f hops' worth", hosts, ring, host, hops)
			}
		}
	}
}
