package socket_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

// BenchmarkProtection times an allreduce of two ranks over loopback. "plain" copies
// its bytes, as a stream between hosts does; "spliced" is the default within a host.
func BenchmarkProtection(b *testing.B) {
	for _, size := range []human.Size{8, 1 << 10, 1 << 20, 64 << 20} {
		for _, mode := range []struct {
			name    string
			setting transport.Encryption
			prepare func(testing.TB)
		}{
			{"spliced", transport.EncryptAuto, func(testing.TB) {}},
			{"plain", transport.EncryptAuto, socket.NeverSplice},
			{"checksummed", transport.EncryptOff, socket.ProtectLoopback},
			{"encrypted", transport.EncryptAuto, socket.ProtectLoopback},
		} {
			b.Run(fmt.Sprintf("%d/%s", size, mode.name), func(b *testing.B) {
				mode.prepare(b)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				testjob.Run(b, 2, func(ctx context.Context, c *weft.Comm) error {
					if c.Rank() > 0 {
						return allReduces(ctx, c, int(size), b.N, func() {})
					}
					defer b.StopTimer()
					return allReduces(ctx, c, int(size), b.N, b.ResetTimer)
				}, func(cfg *weft.Config) {
					cfg.Transports = []string{"socket"}
					cfg.Encrypt = mode.setting
				})
			})
		}
	}
}

// allReduces calls start once the connections are warm.
func allReduces(ctx context.Context, c *weft.Comm, size, calls int, start func()) error {
	const warmUp = 3
	buf := make([]float32, size/4)
	for i := range warmUp + calls {
		if i == warmUp {
			start()
		}
		if err := weft.AllReduce(ctx, c, buf, buf, weft.Sum); err != nil {
			return err
		}
	}
	return nil
}

const shapedSize = 16 << 20

// timedCalls prints the seconds that so many allreduces take.
func timedCalls(calls int) error {
	return testjob.Role(func(ctx context.Context, c *weft.Comm) error {
		var start time.Time
		err := allReduces(ctx, c, shapedSize, calls, func() { start = time.Now() })
		fmt.Println(resultMark, time.Since(start).Seconds())
		return err
	})()
}

// BenchmarkShapedLink reports how much of a link of 1 Gbit/s an allreduce of two hosts fills.
func BenchmarkShapedLink(b *testing.B) {
	const mbit = 1000
	for _, mode := range []string{"auto", "off"} {
		b.Run(mode, func(b *testing.B) {
			n := newHosts(b, 2)
			n.Rail("eth0").Shape(mbit)
			each := startJob(b, n, "timed calls", testrank.Param(b, b.N), "WEFT_ENCRYPT="+mode).finish() / 2 / float64(b.N)
			b.ReportMetric(each*1e9, "ns/op")
			b.ReportMetric(100*8*shapedSize/each/(mbit*1e6), "%full")
		})
	}
}
