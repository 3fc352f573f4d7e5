package place_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/bench"
)

// everyCall checks each kind of call at a small and a large size, in the job and in halves
// of it whose neighbours are beside different rails.
func everyCall(ctx context.Context, c *weft.Comm) error {
	half, err := c.Split(ctx, (c.Rank()+c.Rank()/2)%2, 0)
	if err != nil {
		return err
	}
	o := bench.Options{Collectives: []string{"all"}, Types: []string{"int32"}, Ops: []string{"sum"}, Sizes: []human.Size{64, 1 << 20}, Loops: 1}
	check := func(row bench.Row) error {
		if row.Wrong > 0 {
			return fmt.Errorf("wrong results: %+v", row)
		}
		return nil
	}
	return errors.Join(bench.Run(ctx, c, &o, check), bench.Run(ctx, half, &o, check), half.Close())
}

// No switch joins the rails, though they share one subnet.
func TestRailOnlyNetwork(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts many hosts")
	}
	const hosts, rails = 3, 2
	const topology = `<system><cpu numaid="0"><nic><net name="eth0"/></nic></cpu><cpu numaid="1"><nic><net name="eth1"/></nic></cpu></system>`
	file := filepath.Join(t.TempDir(), "topo.xml")
	if err := os.WriteFile(file, []byte(topology), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, device := range map[string]func(rank int) string{
		"pinned":           func(rank int) string { return fmt.Sprint("numa:", rank%rails) },
		"pinned crosswise": func(rank int) string { return fmt.Sprint("numa:", (rank+rank/rails)%rails) },
		"not pinned":       func(int) string { return "" },
	} {
		t.Run(name, func(t *testing.T) {
			net := netns.New(t, hosts)
			var sent []func() float64
			for rail := range rails {
				name := fmt.Sprint("eth", rail)
				net.BareRail(name)
				for i, host := range net.Hosts {
					// Or else a host would answer for all its addresses on any rail.
					host.Run("sh", "-c", "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce; echo 0 >rp_filter; echo 0 >../"+name+"/rp_filter")
					host.AddAddr(name, fmt.Sprintf("10.0.%d.%d/16", rail, i+1))
				}
				sent = append(sent, sentBy(net.Hosts[1], name))
			}
			master := net.Hosts[0].Addr("eth0")
			testrank.Each(hosts*rails, func(rank int) {
				env := append(testrank.Env(rank, hosts*rails, master, 29500), "WEFT_TOPO_FILE="+file, "WEFT_DEVICE="+device(rank))
				if out, err := net.Hosts[rank/rails].Exec(testrank.Argv(t, "every call", env...)...).CombinedOutput(); err != nil || len(out) > 0 {
					t.Errorf("rank %d: %v\n%s", rank, err, out)
				}
			})
			if a, b := sent[0](), sent[1](); min(a, b) < (a+b)/4 {
				t.Errorf("the rails sent %.1f and %.1f messages' worth", a, b)
			}
		})
	}
}
