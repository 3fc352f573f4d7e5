package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/netns"
)

// layout is a job on hosts made of namespaces. One bottleneck parts them in two.
type layout struct {
	name               string
	hosts, ranks, nics int // the last two on each host

	// far lists the hosts behind a slow link. Without any, the first host's NICs are the bottleneck.
	far []int
}

var layouts = []layout{
	{name: "2x4", hosts: 2, ranks: 4, nics: 1},
	{name: "2x4-own-NICs", hosts: 2, ranks: 4, nics: 4},
	{name: "two-racks", hosts: 8, ranks: 1, nics: 1, far: []int{1, 3, 5, 7}},
	{name: "slow-host", hosts: 4, ranks: 2, nics: 1, far: []int{2}},
}

// headroom is how much faster than a slow link the other links are.
const headroom = 4

func (l layout) size() int { return l.hosts * l.ranks }

// least is the part of a call's size that must cross each link of the bottleneck, in
// the busier direction.
func (l layout) least(collective string) float64 {
	part := 1.0
	if collective == "allgather" || collective == "reducescatter" {
		far := max(len(l.far), 1)
		part = float64(max(far, l.hosts-far)) / float64(l.hosts)
	}
	return part / float64(l.nics)
}

// cluster is a layout that has been built.
type cluster struct {
	layout
	hosts []*netns.Host
	nics  []string
	dir   string

	bottleneck []func() (sent, received int64) // the counters of its links
	mbit       int                             // of each
}

// build makes a cluster whose bottleneck carries mbit Mbit/s each way, or with 0, all it can.
func (l layout) build(b *testing.B, mbit int) *cluster {
	// Not b.TempDir, whose long names overflow Open MPI's socket paths.
	dir, err := os.MkdirTemp("", "hosts")
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { os.RemoveAll(dir) })
	net := netns.New(b, l.hosts)
	c := &cluster{layout: l, hosts: net.Hosts, dir: dir, mbit: mbit / l.nics}
	var far []*netns.Host
	for _, host := range l.far {
		far = append(far, net.Hosts[host])
	}
	for i := range l.nics {
		rail := net.Rail(fmt.Sprint("eth", i))
		link := func() (sent, received int64) { return net.Hosts[0].Bytes(rail.Name) }
		switch {
		case mbit == 0:
		case far == nil:
			rail.ShapeHosts(c.mbit, net.Hosts...)
		default:
			rail.ShapeHosts(headroom*c.mbit, net.Hosts...)
			link = rail.Rack(c.mbit, far...)
		}
		c.nics = append(c.nics, rail.Name)
		c.bottleneck = append(c.bottleneck, link)
	}
	return c
}

// useCongestionControl sets that of the hosts, if a name is given, and returns the one in use.
func (c *cluster) useCongestionControl(name string) (inUse string) {
	for _, host := range c.hosts {
		inUse = host.Run("sh", "-ec", `cd /proc/sys/net/ipv4; [ -z "$0" ] || echo "$0" >tcp_congestion_control; cat tcp_congestion_control`, name)
	}
	return strings.TrimSpace(inUse)
}

// counters reads what each link of the bottleneck has sent and received.
func (c *cluster) counters() (all []int64) {
	for _, link := range c.bottleneck {
		sent, received := link()
		all = append(all, sent, received)
	}
	return all
}

// settings tells a rank of weft what namespaces cannot show: which NIC is beside it.
// If described, it also gets the racks and the speeds, and measures nothing.
func (c *cluster) settings(b *testing.B, rank int, described bool) (env []string) {
	far := slices.Contains(c.far, rank/c.ranks)
	speed := ""
	if described {
		env = append(env, "WEFT_MEASURE=0")
		mbit := headroom * c.mbit
		if len(c.far) > 1 {
			env = append(env, fmt.Sprint("WEFT_LOCATION=far-", far))
		} else if far || c.far == nil {
			mbit = c.mbit
		}
		speed = fmt.Sprintf(` speed="%d"`, mbit)
	}
	if len(c.nics) > 1 {
		env = append(env, fmt.Sprint("WEFT_DEVICE=numa:", rank%c.ranks))
	} else if !described {
		return nil
	}
	xml := "<system>"
	for i, nic := range c.nics {
		xml += fmt.Sprintf(`<cpu numaid="%d"><nic><net name="%s"%s/></nic></cpu>`, i, nic, speed)
	}
	return append(env, "WEFT_TOPO_FILE="+c.write(b, fmt.Sprint("topo", rank), xml+"</system>"))
}

func (c *cluster) write(b *testing.B, name, text string) string {
	path := filepath.Join(c.dir, name)
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		b.Fatal(err)
	}
	return path
}
