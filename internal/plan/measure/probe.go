package measure

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
)

// ping returns the shortest of several round trips, in microseconds. The other end runs echo.
func ping(stream io.ReadWriter) (int64, error) {
	const fewest, most, enough = 3, 8, 10 * time.Millisecond
	var trips []time.Duration
	for began := time.Now(); len(trips) < fewest || len(trips) < most && time.Since(began) < enough; {
		sent, more := time.Now(), []byte{1}
		if _, err := stream.Write(more); err != nil {
			return 0, err
		}
		if _, err := io.ReadFull(stream, more); err != nil {
			return 0, err
		}
		trips = append(trips, time.Since(sent))
	}
	_, err := stream.Write([]byte{0})
	return slices.Min(trips).Microseconds(), err
}

func echo(stream io.ReadWriter) error {
	for more := []byte{0}; ; {
		if _, err := io.ReadFull(stream, more); err != nil || more[0] == 0 {
			return err
		}
		if _, err := stream.Write(more); err != nil {
			return err
		}
	}
}

const (
	// window is how long a pair keeps its links busy.
	window = 14 * time.Millisecond

	// Messages grow until a swap takes this long, which outlasts a shaper's burst and most waits for a core.
	shortestSwap = 3 * time.Millisecond

	minMessage, maxMessage = 8 << 10, 2 << 20
)

// pump measures rates. The two ends swap messages, so the slower direction sets the pace.
type pump struct {
	out, in []byte
	parker  *wait.Parker
	watch   []transport.Watch
}

func newPump() (*pump, error) {
	parker, err := wait.New()
	if err != nil {
		return nil, err
	}
	return &pump{out: make([]byte, maxMessage), in: make([]byte, maxMessage), parker: parker}, nil
}

// lead returns the rate in kB/s each way: the median of the swaps that were long enough.
// The other end runs follow.
func (p *pump) lead(ctx context.Context, conn transport.Conn) (int64, error) {
	const fewest = 2
	swap := func(size int) error {
		return p.move(ctx, conn, []transport.Request{{Tag: uint64(size)}, {Buf: p.out[:size]}}, []transport.Request{{Buf: p.in[:size]}, {}})
	}
	if err := swap(1); err != nil { // the other end may come late
		return 0, err
	}
	var rates []int64
	size := 4 * minMessage
	for began := time.Now(); time.Since(began) < window || len(rates) < fewest; {
		sent := time.Now()
		if err := swap(size); err != nil {
			return 0, err
		}
		took := max(time.Since(sent), 1)
		if took < shortestSwap && size < maxMessage {
			size *= 2
			if time.Since(began) < window {
				rates = rates[:0] // those were stalls
			}
			continue
		}
		rates = append(rates, int64(size)*1e6/int64(took))
		if took > 4*shortestSwap {
			size = max(size/2, minMessage)
		}
	}
	return median(rates), p.move(ctx, conn, []transport.Request{{}}, nil)
}

func (p *pump) follow(ctx context.Context, conn transport.Conn) error {
	for {
		order := []transport.Request{{}}
		if err := p.move(ctx, conn, nil, order); err != nil {
			return err
		}
		size := order[0].Tag
		if size == 0 {
			return nil
		} else if size > maxMessage {
			return fmt.Errorf("it asked for %d bytes", size)
		}
		if err := p.move(ctx, conn, []transport.Request{{Buf: p.out[:size]}}, []transport.Request{{Buf: p.in[:size]}}); err != nil {
			return err
		}
		if err := p.move(ctx, conn, []transport.Request{{}}, nil); err != nil {
			return err
		}
	}
}

// move finishes some sends and receives. It never spins, since hosts may share processors.
func (p *pump) move(ctx context.Context, conn transport.Conn, sends, receives []transport.Request) error {
	const longestSleep = 20 * time.Millisecond // and so the time to see ctx end
	for i := range receives {
		conn.Recv(&receives[i])
	}
	for i := range sends {
		conn.Send(&sends[i])
	}
	open := func(r transport.Request) bool { return !r.Done }
	done := func() bool { return !slices.ContainsFunc(sends, open) && !slices.ContainsFunc(receives, open) }
	for sleep := time.Duration(0); !done(); {
		moved, err := conn.Poll()
		switch {
		case done():
		case err != nil || ctx.Err() != nil:
			return cmp.Or(err, ctx.Err())
		case moved:
			sleep = 0
		case sleep > 0:
			p.parker.Sleep(p.watch, sleep)
			sleep = 0
		default:
			var wakes bool
			p.watch, wakes = conn.Arm(p.watch[:0])
			sleep = wait.ShortestNap
			if wakes {
				sleep = longestSleep
			}
		}
	}
	return nil
}
