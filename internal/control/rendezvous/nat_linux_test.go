package rendezvous

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// fileStore holds one key.
type fileStore string

func (s fileStore) Set(_ context.Context, _ string, value []byte) error {
	if err := os.WriteFile(string(s)+".new", value, 0o600); err != nil {
		return err
	}
	return os.Rename(string(s)+".new", string(s))
}

func (s fileStore) Get(ctx context.Context, _ string) (value []byte, err error) {
	err = secure.Retry(ctx, secure.Backoff{Min: time.Millisecond, Max: 50 * time.Millisecond}, func() (bool, error) {
		value, err = os.ReadFile(string(s))
		return err == nil, err
	})
	return value, err
}

type storeRank struct {
	Rank       int
	Addr, File string
}

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"meet": testrank.WithParam(func(r storeRank) error {
		cfg := Config{Rank: r.Rank, Size: 2, Addr: r.Addr, Store: fileStore(r.File), Timeout: time.Minute}
		if err := cfg.Complete(); err != nil {
			return err
		}
		job, err := Meet(context.Background(), cfg)
		if err == nil {
			job.Node.Close(mesh.RequestTimeout)
		}
		return err
	})})
}

// Rank 0 puts an address in the store that the other host has too.
func TestAStoreBehindNAT(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
	t.Parallel()
	for hint, want := range map[string]string{"192.0.2.1": "", "": "same address as this host"} {
		t.Run("toward "+hint, func(t *testing.T) {
			t.Parallel()
			testenv.Program(t, "nft")
			net := netns.New(t, 2)
			net.BareRail("eth0")
			for i, h := range net.Hosts {
				own, other := fmt.Sprint("192.0.2.", i+1), fmt.Sprint("192.0.2.", 2-i)
				h.AddAddr("eth0", "172.17.0.2/16")
				h.IP(fmt.Sprintf("link set eth0 address 02:00:00:00:00:0%d", i+1), "route add default dev eth0",
					fmt.Sprintf("neigh add %s lladdr 02:00:00:00:00:0%d dev eth0", other, 2-i))
				h.Run("nft", fmt.Sprintf(`add table ip nat
add chain ip nat pre { type nat hook prerouting priority -100; }; add chain ip nat post { type nat hook postrouting priority 100; }
add rule ip nat pre ip daddr %[1]s dnat to 172.17.0.2; add rule ip nat post oifname eth0 snat to %[1]s`, own))
			}
			file := filepath.Join(t.TempDir(), "store")
			rank := func(r int) *netns.Cmd {
				return net.Hosts[r].Exec(testrank.Argv(t, "meet", testrank.Param(t, storeRank{r, hint, file}))...)
			}
			if err := rank(0).Start(); err != nil {
				t.Fatal(err)
			}
			if out, err := rank(1).CombinedOutput(); (err == nil) != (want == "") || !strings.Contains(string(out), want) {
				t.Errorf("got %v: %s, want %q", err, out, want)
			}
		})
	}
}
