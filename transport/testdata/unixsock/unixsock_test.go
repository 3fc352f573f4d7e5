package unixsock

import (
	"os"
	"sync"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/transport/transporttest"
)

func TestConformance(t *testing.T) {
	transporttest.Run(t, Transport{}, transporttest.Options{Large: 1 << 20, Messages: 200})
}

func TestCarriesAnAllReduce(t *testing.T) {
	addr := os.Getenv("UNIXSOCK_TEST_ADDR")
	if addr == "" {
		t.Skip("set UNIXSOCK_TEST_ADDR to 127.0.0.1 and a free port")
	}
	var wg sync.WaitGroup
	for rank := range 2 {
		wg.Go(func() {
			c, err := weft.Join(t.Context(), weft.Config{Rank: rank, Size: 2, Addr: addr, Transports: []string{"unixsock"}})
			if err != nil {
				t.Error(err)
				return
			}
			defer c.Close()
			values := make([]int32, 1<<20)
			values[len(values)-1] = int32(rank + 1)
			err = weft.AllReduce(t.Context(), c, values, values, weft.Sum)
			if sum := values[len(values)-1]; err != nil || sum != 3 || c.Transport(1-rank) != "unixsock" {
				t.Errorf("sum %d over %q; error: %v", sum, c.Transport(1-rank), err)
			}
		})
	}
	wg.Wait()
}
