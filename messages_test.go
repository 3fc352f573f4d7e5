package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

const unbuffered = weft.BufferedBytes + 1

// letter is a message of the model. Its bytes follow from its id.
type letter struct{ from, tag, length, id int }

func (l letter) at(i int) byte { return byte(l.id*31 + i + i>>8) }

const plain = -7 // as a letter's tag

// letters returns what each rank sends to one, in order.
func letters(seed uint64, ranks, to int) (all []letter) {
	rng := rand.New(rand.NewPCG(seed, uint64(to)))
	lengths := []int{0, 1, 40, 1 << 10, 1<<10 + 1, 5000, 32 << 10, 32<<10 + 1, 300_000, weft.BufferedBytes, unbuffered}
	for id := range 36 {
		all = append(all, letter{rng.IntN(ranks), []int{0, 1, weft.MaxTag, plain}[rng.IntN(4)], lengths[rng.IntN(len(lengths))], id})
	}
	return all
}

func (l letter) start(ctx context.Context, c *weft.Comm, to int) *weft.Request {
	if l.tag == plain {
		return weft.StartSend(ctx, c, filled(l.length, l.at), to)
	}
	return weft.StartSendTagged(ctx, c, filled(l.length, l.at), to, l.tag)
}

// The model: receives, in the order of posting, each take their sender's oldest letter that suits them.
func receiveAsModelled(ctx context.Context, c *weft.Comm, rng *rand.Rand, left []letter) error {
	var checks []func() error
	for len(left) > 0 {
		pick := left[rng.IntN(len(left))]
		from, tag := pick.from, pick.tag
		if tag != plain && rng.IntN(3) == 0 {
			tag = weft.AnyTag
		}
		take := func(from int) (letter, error) {
			i := slices.IndexFunc(left, func(l letter) bool { return l.from == from && (l.tag == tag || tag == weft.AnyTag && l.tag != plain) })
			if i < 0 {
				return letter{}, fmt.Errorf("rank %d has no letter left for tag %d", from, tag)
			}
			l := left[i]
			left = slices.Delete(left, i, i+1)
			return l, nil
		}
		check := func(l letter, buf []byte, status weft.Status, err error) error {
			if want := (weft.Status{Rank: l.from, Tag: l.tag, Count: l.length}); err == nil && l.tag != plain && status != want {
				return fmt.Errorf("got %+v, want %+v", status, want)
			}
			if slices.ContainsFunc(buf[l.length:min(len(buf), l.length+64)], func(b byte) bool { return b != 0 }) {
				return fmt.Errorf("%+v was written past its end", l)
			}
			return expect(fmt.Sprintf("%+v", l), err, buf[:l.length], l.at)
		}
		if tag != plain && rng.IntN(4) == 0 { // only the status tells whose letter it is
			buf := make([]byte, unbuffered)
			status, err := weft.RecvTagged(ctx, c, buf, weft.AnyRank, tag)
			l, missing := take(status.Rank)
			if err := errors.Join(missing, check(l, buf, status, err)); err != nil {
				return err
			}
			continue
		}
		l, _ := take(from)
		var r *weft.Request
		buf := make([]byte, l.length, l.length+100)
		if tag == plain {
			r = weft.StartRecv(ctx, c, buf, from)
		} else {
			buf = buf[:l.length+rng.IntN(2)*100]
			r = weft.StartRecvTagged(ctx, c, buf, from, tag)
		}
		checks = append(checks, func() error { err := r.Wait(); return check(l, buf, r.Status(), err) })
		if rng.IntN(3) == 0 {
			_ = r.Wait() // its check reports the error
		}
	}
	var err error
	for _, check := range checks {
		err = errors.Join(err, check())
	}
	return err
}

func TestMessagesMatchAsInTheModel(t *testing.T) {
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		for seed := range uint64(4) {
			rng := rand.New(rand.NewPCG(seed, uint64(100+c.Rank())))
			sent := make(chan error, 1)
			send := func() {
				var requests []*weft.Request
				for to := range c.Size() {
					for _, l := range letters(seed, c.Size(), to) {
						if l.from == c.Rank() {
							requests = append(requests, l.start(ctx, c, to))
						}
					}
				}
				go func() { sent <- waitAll(requests) }()
			}
			if seed%2 == 0 {
				send()
			} else {
				go send()
			}
			if err := receiveAsModelled(ctx, c, rng, letters(seed, c.Size(), c.Rank())); err != nil {
				return fmt.Errorf("seed %d: %w", seed, err)
			}
			if err := errors.Join(<-sent, c.Barrier(ctx)); err != nil {
				return err
			}
		}
		return nil
	})
}

func waitAll(requests []*weft.Request) (err error) {
	for _, r := range requests {
		err = errors.Join(err, r.Wait())
	}
	return err
}

func hasEnded(r *weft.Request) bool {
	select {
	case <-r.Done():
		return true
	default:
		return false
	}
}

func TestTaggedCallsInABatch(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		var status weft.Status
		peer, got := 1-c.Rank(), make([]int16, unbuffered+5)
		err := c.DoBatch(ctx, []weft.Call{
			{Kind: weft.KindSendTagged, Type: weft.TypeInt16, Root: peer, Tag: 3 + peer, Src: weft.Bytes(slices.Repeat([]int16{9}, unbuffered))},
			{Kind: weft.KindRecvTagged, Type: weft.TypeInt16, Root: weft.AnyRank, Tag: weft.AnyTag, Dst: weft.Bytes(got), Status: &status},
		})
		if status != (weft.Status{Rank: peer, Tag: 3 + c.Rank(), Count: unbuffered}) {
			return errors.Join(err, fmt.Errorf("the status is %+v", status))
		}
		return errors.Join(expect("message", err, got[:unbuffered], func(int) int16 { return 9 }),
			refused(weft.SendTagged(ctx, c, got, peer, weft.AnyTag), "the tag is -1"),
			refused(weft.SendTagged(ctx, c, got, weft.AnyRank, 0), "peer -1 is no rank"),
			refused(weft.StartRecvTagged(ctx, c, got, peer, weft.MaxTag+1).Wait(), "the tag is 2147483648"),
			refused(weft.Recv(ctx, c, got, weft.AnyRank), "peer -1 is no rank"))
	})
}

func TestALongerMessageOrAnotherTypeIsAMismatch(t *testing.T) {
	for want, send := range map[string]testjob.Body{
		"SendTagged(5 x int32, to rank 1, tag 2)": func(ctx context.Context, c *weft.Comm) error { return weft.SendTagged(ctx, c, make([]int32, 5), 1, 2) },
		"SendTagged(1048576 x int32": func(ctx context.Context, c *weft.Comm) error {
			return weft.SendTagged(ctx, c, make([]int32, 1<<20), 1, 2)
		},
		"SendTagged(1 x float32": func(ctx context.Context, c *weft.Comm) error { return weft.SendTagged(ctx, c, []float32{1}, 1, 2) },
	} {
		onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) (err error) {
			if c.Rank() == 0 {
				err = errors.Join(send(ctx, c), c.Barrier(ctx))
			} else {
				_, err = weft.RecvTagged(ctx, c, make([]int32, 4), weft.AnyRank, 2)
			}
			if !errors.As(err, new(*weft.MismatchError)) {
				return fmt.Errorf("got %q", fmt.Sprint(err))
			}
			return errors.Join(refused(err, want), refused(err, "RecvTagged(4 x int32, from any rank, tag 2)"))
		})
	}
}

func TestTheSameSizeIsBufferedEverywhere(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) (err error) {
		peer := 1 - c.Rank()
		for i, length := range []int{256 << 10, weft.BufferedBytes, weft.BufferedBytes, 5000, weft.BufferedBytes, weft.BufferedBytes} {
			got := make([]byte, length)
			err = errors.Join(err, weft.Send(ctx, c, filled(length, letter{id: c.Rank()}.at), peer))
			if i%2 == 0 { // so that the peer makes no call that could read the message
				err = errors.Join(err, c.Barrier(ctx))
			}
			err = errors.Join(err, expect("message", weft.Recv(ctx, c, got, peer), got, letter{id: peer}.at), c.Barrier(ctx))
		}
		return err
	})
}

func TestSendersWaitBeyondTheBound(t *testing.T) {
	const messages, length, bound = 200, 64 << 10, 4 << 20
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		buf := make([]byte, length)
		if c.Rank() == 1 {
			_, err := weft.RecvTagged(ctx, c, buf, 0, 2) // it passes them all
			err = errors.Join(err, c.Barrier(ctx), c.Barrier(ctx))
			for id := range messages {
				_, failed := weft.RecvTagged(ctx, c, buf, 0, 1)
				err = errors.Join(err, expect("message", failed, buf[:9], letter{id: id}.at))
			}
			return err
		}
		requests := filled(messages, func(id int) *weft.Request { return letter{tag: 1, length: length, id: id}.start(ctx, c, 1) })
		err := errors.Join(weft.SendTagged(ctx, c, buf, 1, 2), c.Barrier(ctx))
		if sent := len(slices.DeleteFunc(slices.Clone(requests), func(r *weft.Request) bool { return !hasEnded(r) })); sent == 0 || sent*length > bound {
			return fmt.Errorf("%d messages were sent before any was received", sent)
		}
		return errors.Join(err, c.Barrier(ctx), waitAll(requests))
	})
}

func TestAnyRankConnectsOnlyToSenders(t *testing.T) {
	received := make(chan struct{})
	job(t, 6, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 4 {
			return weft.SendTagged(ctx, c, []int{1}, 0, 0)
		}
		if c.Rank() != 0 {
			<-received
			return nil
		}
		defer close(received)
		connected := func() (ranks []int) {
			for rank := range c.Size() {
				if c.Transport(rank) != "" && rank != 4 {
					ranks = append(ranks, rank)
				}
			}
			return ranks
		}
		before := connected()
		status, err := weft.RecvTagged(ctx, c, []int{0}, weft.AnyRank, weft.AnyTag)
		if after := connected(); status.Rank != 4 || len(after) == c.Size()-2 || !slices.Equal(before, after) {
			return errors.Join(err, fmt.Errorf("got %+v, and connections to %v became %v", status, before, after))
		}
		return err
	}, transports("socket"))
}

func TestCancellingAnUnmatchedReceiveHarmsNothing(t *testing.T) {
	onEveryPath(t, 2, func(ctx context.Context, c *weft.Comm) error {
		peer := 1 - c.Rank()
		unused, got := []int{0}, []int{0, 0}
		brief, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
		defer cancel()
		started := weft.StartRecvTagged(brief, c, unused, weft.AnyRank, weft.AnyTag)
		err := errors.Join(is(weft.Recv(brief, c, unused, peer), context.DeadlineExceeded), is(weft.Recv(brief, c, unused, peer), context.DeadlineExceeded),
			c.Barrier(ctx), weft.SendTagged(ctx, c, []int{8}, peer, 0), weft.Send(ctx, c, []int{7}, peer), weft.Recv(ctx, c, got[:1], peer))
		_, failed := weft.RecvTagged(ctx, c, got[1:], peer, 0)
		return errors.Join(err, is(started.Wait(), context.DeadlineExceeded),
			expect("messages", failed, got, func(i int) int { return 7 + i }), expect("cancelled", nil, unused, func(int) int { return 0 }))
	})
}

func TestOnlyAMessageThatIsWaitedForTimesOut(t *testing.T) {
	t.Parallel()
	for _, call := range []weft.Call{{Kind: weft.KindRecv}, {Kind: weft.KindSend, Src: make([]byte, 2<<20)}} {
		t.Run(call.Kind.String(), func(t *testing.T) {
			t.Parallel()
			failed := make(chan struct{})
			job(t, 2, func(ctx context.Context, c *weft.Comm) error {
				if c.Rank() == 1 {
					<-failed
					c.Abort(nil)
					return nil
				}
				defer close(failed)
				call.Root, call.Timeout = 1, 100*time.Millisecond
				r := c.StartBatch(ctx, []weft.Call{call, call})
				time.Sleep(2500 * time.Millisecond)
				if hasEnded(r) {
					return fmt.Errorf("it ended with %w", r.Wait())
				}
				return refused(r.Wait(), "100ms (the call's timeout)")
			})
		})
	}
}

func TestASendThatNobodyWaitsForEndsWhenItsPeerLeaves(t *testing.T) {
	t.Parallel()
	for _, connected := range []bool{false, true} {
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 1 {
				if connected {
					time.Sleep(300 * time.Millisecond)
				}
				_ = c.Close() // it may report the message
				return nil
			}
			if !connected {
				time.Sleep(300 * time.Millisecond)
			}
			r := weft.StartSend(ctx, c, make([]byte, 2<<20), 1)
			<-r.Done()
			return refused(r.Wait(), "rank 1 on")
		})
	}
}

func TestAStandingReceiveEndsAlone(t *testing.T) {
	t.Parallel()
	job(t, 3, func(ctx context.Context, c *weft.Comm) error {
		switch c.Rank() {
		case 0:
			fromAny, fromOne := weft.StartRecvTagged(ctx, c, []int{0}, weft.AnyRank, 0), weft.StartRecv(ctx, c, []int{0}, 2)
			<-fromOne.Done()
			return errors.Join(refused(fromOne.Wait(), "rank 2 on"), weft.Send(ctx, c, []int{1}, 1), c.Close(), is(fromAny.Wait(), weft.ErrClosed))
		case 1:
			return weft.Recv(ctx, c, []int{0}, 0)
		}
		return nil
	})
}

// No test here is parallel: another's goroutines would count as a way out.
func TestDeadlocksAreReported(t *testing.T) {
	next := func(c *weft.Comm) int { return (c.Rank() + 1) % c.Size() }
	long := make([]byte, unbuffered)
	cases := map[string]testjob.Body{
		"rank 2 is in Send(1048577 x uint8, to rank 0)": func(ctx context.Context, c *weft.Comm) error { return weft.Send(ctx, c, long, next(c)) },
		"rank 1 is in Recv(1 x int32, from rank 2)": func(ctx context.Context, c *weft.Comm) error {
			return weft.StartRecv(ctx, c, []int32{0}, next(c)).Wait()
		},
		"from any rank, tag 1)": func(ctx context.Context, c *weft.Comm) error {
			_, err := weft.RecvTagged(ctx, c, []int{0}, weft.AnyRank, 1)
			return err
		},
		"is in Barrier": func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() == 1 {
				return weft.Send(ctx, c, long, 2)
			}
			return c.Barrier(ctx)
		},
		"it has closed the communicator": func(ctx context.Context, c *weft.Comm) error {
			if c.Rank() > 0 {
				return errors.Join(c.Close(), errNoPart)
			}
			_, err := weft.RecvTagged(ctx, c, []int{0}, weft.AnyRank, 1)
			return err
		},
	}
	var jobs sync.WaitGroup
	for want, body := range cases {
		for _, path := range paths[:2] {
			jobs.Go(func() {
				job(t, 3, func(ctx context.Context, c *weft.Comm) error {
					err := body(ctx, c)
					if errors.Is(err, errNoPart) {
						return nil
					}
					if !errors.As(err, new(*weft.RankError)) {
						return fmt.Errorf("%s: got %q", want, fmt.Sprint(err))
					}
					return errors.Join(refused(err, "deadlock of rank"), refused(err, want))
				}, path.set)
			})
		}
	}
	jobs.Wait()
}

var errNoPart = errors.New("this rank takes no part")

// deadlockWarnings counts them in a log.
type deadlockWarnings struct{ atomic.Int32 }

func (w *deadlockWarnings) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "deadlock of ranks") {
		w.Add(1)
	}
	return len(line), nil
}

func TestACycleThatAnotherGoroutineEndsIsOnlyWarnedOf(t *testing.T) {
	t.Parallel()
	var warnings deadlockWarnings
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		received := make(chan error, 1)
		go func() { received <- weft.Recv(ctx, c, []int{0}, 1-c.Rank()) }()
		for warnings.Load() == 0 && ctx.Err() == nil && len(received) == 0 {
			time.Sleep(50 * time.Millisecond)
		}
		return errors.Join(weft.Send(ctx, c, []int{1}, 1-c.Rank()), <-received)
	}, func(c *weft.Config) { c.Log = slog.New(slog.NewTextHandler(&warnings, nil)) })
}

// Every goroutine here is blocked, so only the search itself can tell that there is a way out.
func TestWaitsWithAWayOutAreNoDeadlock(t *testing.T) {
	const long = 3500 * time.Millisecond
	var jobs sync.WaitGroup
	for _, body := range []testjob.Body{
		func(ctx context.Context, c *weft.Comm) error { // rank 2 is late
			if c.Rank() == 2 {
				<-time.After(long)
				return errors.Join(weft.SendTagged(ctx, c, []int{1}, 0, 0), weft.SendTagged(ctx, c, []int{1}, 1, 0))
			}
			_, err := weft.RecvTagged(ctx, c, []int{0}, weft.AnyRank, 0)
			return err
		},
		func(ctx context.Context, c *weft.Comm) error { // nobody waits
			r := weft.StartRecv(ctx, c, []int{0}, (c.Rank()+1)%3)
			<-time.After(long)
			return errors.Join(weft.Send(ctx, c, []int{1}, (c.Rank()+2)%3), r.Wait())
		},
		func(ctx context.Context, c *weft.Comm) error { // the waits end by themselves
			brief, cancel := context.WithTimeout(ctx, long)
			defer cancel()
			return errors.Join(is(weft.Recv(brief, c, []int{0}, (c.Rank()+1)%3), context.DeadlineExceeded), c.Barrier(ctx))
		},
	} {
		jobs.Go(func() { job(t, 3, body) })
	}
	jobs.Go(func() { // the data is on its way
		var outage outage
		time.AfterFunc(long, func() { outage.over.Store(true) })
		job(t, 2, func(ctx context.Context, c *weft.Comm) error {
			return errors.Join(weft.Send(ctx, c, []int{1}, 1-c.Rank()), weft.Recv(ctx, c, []int{0}, 1-c.Rank()))
		}, outage.plug)
	})
	jobs.Wait()
}

// outage is the socket transport, but receives nothing until it is over.
type outage struct {
	over atomic.Bool
}

type outageEndpoint struct {
	transport.Endpoint
	over *atomic.Bool
}

type outageConn struct {
	transport.Conn
	over *atomic.Bool
}

func (o *outage) plug(c *weft.Config) {
	c.Plugins, c.Transports = []transport.Transport{o}, []string{o.Name()}
}
func (*outage) Name() string { return "outage" }

func (o *outage) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	e, err := socket.New(socket.Options{}).Open(ctx, env)
	return outageEndpoint{e, &o.over}, err
}

func (e outageEndpoint) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	c, err := e.Endpoint.Connect(ctx, link)
	return outageConn{c, e.over}, err
}

func (c outageConn) Poll() (bool, error) {
	if !c.over.Load() {
		return false, nil
	}
	return c.Conn.Poll()
}

func (c outageConn) Arm(watch []transport.Watch) ([]transport.Watch, bool) { return watch, false }
