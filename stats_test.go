package weft_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/trace"
)

func TestStatsByPeerAndDevice(t *testing.T) {
	const length = 1 << 20
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		buf, move := make([]byte, length), weft.Send[byte]
		if c.Rank() == 1 {
			move = weft.Recv[byte]
		}
		err := errors.Join(move(ctx, c, buf, 1-c.Rank()), weft.AllReduce(ctx, c, buf[:100], buf[:100], weft.Sum))
		stats := c.Stats()
		if err != nil || stats.Calls != 1 || stats.Bytes != 100 || len(stats.Peers) != 1 || len(stats.Peers[0].Devices) != 1 {
			return fmt.Errorf("%+v; error: %w", stats, err)
		}
		if ran := stats.Algorithms; len(ran) != 1 || len(ran["AllReduce"]) != 1 {
			return fmt.Errorf("algorithms: %v", ran)
		}
		peer := stats.Peers[0]
		device := peer.Devices[0]
		moved := []uint64{device.Sent, device.Received}[c.Rank()]
		if peer.Rank != 1-c.Rank() || peer.Calls != 1 || peer.Bytes != length || moved < length || moved > length+4096 ||
			device.Transport != c.Transport(peer.Rank) || device.Device == "" || device.Reconnects != 0 {
			return fmt.Errorf("%+v", peer)
		}
		return nil
	})
}

func TestStatsAndTraceShowTheLateRank(t *testing.T) {
	const late, delay = 1, 100 * time.Millisecond
	for _, path := range paths {
		dir := t.TempDir()
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			for i := range 5 {
				if c.Rank() == late && i > 0 {
					time.Sleep(delay)
				}
				if err := weft.AllReduce(ctx, c, make([]int32, 8), make([]int32, 8), weft.Sum); err != nil {
					return err
				}
			}
			if peers := c.Stats().Peers; c.Rank() != late && (len(peers) != 1 || peers[0].Waited < delay) {
				return fmt.Errorf("waits: %+v", peers)
			}
			return nil
		}, path.set, func(cfg *weft.Config) { cfg.TraceDir = dir })
		if traced, err := trace.Load(dir); err != nil || traced.Compared != 5 || traced.Straggler == nil || *traced.Straggler != late {
			t.Errorf("%s: %+v; error: %v", path.name, traced, err)
		}
	}
}
