package exec

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine/link"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

// sound is a group in which nothing fails.
type sound struct{ Group }

func (sound) Fault() error          { return nil }
func (sound) Stalled(control.Stall) {}

// connected is a dialer that has its one connection already.
type connected struct{ conn transport.Conn }

func (connected) Side(int, link.Kind) io.ReadWriteCloser { return nil }

func (c connected) Connect(context.Context, int, link.Kind, io.ReadWriter) (transport.Conn, transport.Choice, error) {
	return c.conn, transport.Choice{}, nil
}

func TestAPipelineOfSeveralTiles(t *testing.T) {
	const count = 3<<20 + 5
	a, b := faultconn.SeededPipe(1)
	planner := plan.New([]plan.RankInfo{{Host: 1, Network: true}, {Host: 2, Network: true}}, plan.Options{Algo: "ring"})
	testrank.Each(2, func(rank int) {
		x := New(&Env{
			Rank: rank, Size: 2, Group: sound{}, Links: link.NewTable(rank, connected{[]transport.Conn{a, b}[rank]}),
			Timeout: time.Hour, Log: slog.New(slog.DiscardHandler), SharesRuntime: true, PreferredCPU: wait.NoCPU,
		})
		defer x.Close()
		x.Attach(planner, nil)
		buf, want := make([]int32, count), make([]int32, count)
		for i := range int32(count) {
			buf[i], want[i] = i<<rank, 3*i
		}
		at := unsafe.Pointer(&buf[0])
		err := x.Run(t.Context(), &Call{Signature: Sign(Kind(sched.AllReduce), reduce.Int32, reduce.Sum, 0, count), Dst: at, Src: at, InPlace: true})
		if err != nil || !slices.Equal(buf, want) || x.current.Frames < 2 || x.current.tiles <= x.current.Frames {
			t.Errorf("rank %d: %v, or a wrong sum, with %d tiles in %d frames", rank, err, x.current.tiles, x.current.Frames)
		}
	})
}
