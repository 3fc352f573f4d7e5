package plan

import (
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
)

// Two NUMA nodes. The first has a switch with two GPUs and an adapter, and a third GPU.
const gpuHost = `<system version="1">
<cpu numaid="0" arch="x86_64" vendor="GenuineIntel">
 <pci busid="0000:10:00.0" class="0x060400">
  <pci busid="0000:11:00.0" class="0x030200"><gpu dev="0" sm="80">NVLINK</gpu></pci>
  <pci busid="0000:12:00.0" class="0x030200"><gpu dev="1" sm="80"/></pci>
  <pci busid="0000:13:00.0" class="0x020700"><nic><net name="mlx5_0" dev="0" speed="200000" port="1"/></nic></pci>
 </pci>
 <pci busid="0000:2a:00.0" class="0x030200"><gpu dev="2" sm="80"/></pci>
</cpu>
<cpu numaid="1" arch="x86_64" vendor="GenuineIntel">
 <pci busid="0000:81:00.0" class="0x030200"><gpu dev="3" sm="80"/></pci>
</cpu></system>`

const (
	switched, neighbour, onCPU = "0000:11:00.0", "0000:12:00.0", "0000:2A:00.0"
	remote, unlisted           = "0000:81:00.0", "0000:99:00.0"
)

func readGPUHost(t *testing.T, nvlink string) *graph.Graph {
	t.Helper()
	g, err := graph.ReadXML("host.xml", strings.NewReader(strings.Replace(gpuHost, "NVLINK", nvlink, 1)))
	if err != nil {
		t.Fatal(err)
	}
	return g
}

func checkPath(t *testing.T, got GPUPath, kind PathKind, why string) {
	t.Helper()
	if got.Kind != kind || !strings.Contains(got.Why, why) || got.Assumed != strings.HasPrefix(why, "topology") {
		t.Errorf("got %+v, want %s because of %q", got, kind, why)
	}
}

func TestPathsBetweenGPUs(t *testing.T) {
	plain, linked := readGPUHost(t, ""), readGPUHost(t, `<nvlink target="0000:12:00.0" count="4" tclass="0x030200"/>`)
	var o GPUOptions
	checkPath(t, o.Between(plain, switched, neighbour), Peer, "PIX")
	checkPath(t, o.Between(linked, switched, neighbour), Peer, "NVL")
	checkPath(t, o.Between(plain, switched, onCPU), Peer, "PHB")
	checkPath(t, o.Between(plain, switched, remote), Peer, "may have NVLinks")
	checkPath(t, o.Between(linked, switched, remote), Pinned, "no NVLink")
	checkPath(t, o.Between(plain, switched, unlisted), Peer, "topology lacks")
	checkPath(t, o.Between(nil, unlisted, unlisted), Peer, "share one GPU")
	checkPath(t, GPUOptions{P2PDisable: true}.Between(plain, switched, switched), Pinned, "WEFT_P2P_DISABLE")
}

func TestPathsToTheNetwork(t *testing.T) {
	h := &Hardware{Graph: readGPUHost(t, ""), RDMA: true, Ports: []Port{{Name: "mlx5_0", Number: 1, MBs: 25000, Placed: true}}}
	for _, c := range []struct {
		level, gpu string
		kind       PathKind
		why        string
	}{
		{"", switched, GPUDirect, "mlx5_0 is PIX away, within"}, {"LOC", switched, Staged, "beyond WEFT_NET_GDR_LEVEL=LOC"},
		{"", onCPU, Staged, "PHB away"}, {"PHB", onCPU, GPUDirect, "PHB away"},
		{"PHB", remote, Staged, "SYS away"}, {"SYS", remote, GPUDirect, "SYS away"},
		{"", unlisted, Staged, "topology lacks"}, {"SYS", unlisted, GPUDirect, "topology lacks"},
	} {
		checkPath(t, GPUOptions{GDRLevel: c.level}.ToNetwork(h, c.gpu, nil), c.kind, c.why)
	}
	checkPath(t, GPUOptions{}.ToNetwork(h, switched, append(h.Ports, Port{Name: "rxe0", Number: 1})), Staged, "topology does not place rxe0")
	h.RDMA = false
	checkPath(t, GPUOptions{GDRLevel: "SYS"}.ToNetwork(h, switched, nil), Staged, "no RDMA")
}
