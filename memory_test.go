package weft_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

func TestAlloc(t *testing.T) {
	const count = 300_001
	onEveryPath(t, 3, func(ctx context.Context, c *weft.Comm) error {
		for round := range 4 {
			mem, free, err := weft.Alloc[int32](c, 2*count+3)
			if err != nil {
				return err
			}
			dst, src := mem[3:][:count], mem[count+3:]
			if round == 1 {
				dst = src
			} else if round == 2 && c.Rank() == 1 {
				src = make([]int32, count) // so that no rank can work in place
			}
			tr := trial{c: c, salt: int32(round)}
			copy(src, filled(count, func(i int) int32 { return tr.input(c.Rank(), i) }))
			err = weft.AllReduce(ctx, c, dst, src, weft.Sum)
			if round == 3 {
				err = errors.Join(err, c.Close())
			}
			if err := expect(fmt.Sprint("round ", round), err, dst, tr.sum); err != nil {
				return err
			}
			if err := closeTwice(free); err != nil {
				return err
			}
			clear(mem) // a slice kept too long is harmless
		}
		want := uint64(0)
		if c.Transport((c.Rank()+1)%3) == "shm" && c.Transport((c.Rank()+2)%3) == "shm" {
			want = 3
		}
		if ran := c.Stats().Algorithms["AllReduce"]; ran["mapped"] != want {
			return fmt.Errorf("AllReduce ran %v, want %d mapped", ran, want)
		}
		return nil
	})
}

// Two ranks have a way of their own, which streams from this size.
func TestAllocWithTwoRanks(t *testing.T) {
	const count = 2<<20 + 5
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		mem, free, err := weft.Alloc[int32](c, 2*count+1)
		if err != nil {
			return err
		}
		tr := trial{c: c}
		for _, skew := range []int{0, c.Rank()} {
			dst, src := mem[skew:][:count], mem[count+1:]
			tr.salt++
			copy(src, filled(count, func(i int) int32 { return tr.input(c.Rank(), i) }))
			err = errors.Join(err, expect("AllReduce", weft.AllReduce(ctx, c, dst, src, weft.Sum), dst, tr.sum))
		}
		return errors.Join(err, ranOnly(c, "mapped"), free.Close())
	})
}

func closeTwice(c io.Closer) error { return errors.Join(c.Close(), c.Close()) }

// adapter is a transport that counts its open registrations.
type adapter struct {
	transport.Transport
	transport.Endpoint
	open *atomic.Int32
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func (a adapter) Open(ctx context.Context, env transport.Env) (_ transport.Endpoint, err error) {
	a.Endpoint, err = a.Transport.Open(ctx, env)
	return a, err
}

func (a adapter) Register([]byte) (io.Closer, error) {
	a.open.Add(1)
	return closerFunc(func() error { a.open.Add(-1); return nil }), nil
}

func TestNoRegistrationOutlivesItsPages(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux shares memory")
	}
	var open atomic.Int32
	plugins := []transport.Transport{adapter{Transport: faultconn.New(faultconn.Options{}), open: &open}}
	otherJob, err := weft.Join(t.Context(), weft.Config{Plugins: plugins})
	if err != nil {
		t.Fatal(err)
	}
	defer otherJob.Close()
	failed := make(chan struct{})
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		if c.Rank() == 1 {
			<-failed
			return nil
		}
		defer close(failed)
		buf, free, err := weft.Alloc[byte](c, 4<<20)
		if err != nil {
			return err
		}
		used, spare := buf[:1<<20], buf[2<<20:]
		for _, part := range [][]byte{used[100:200], spare} {
			_, here := weft.Register(c, part)
			_, there := weft.Register(otherJob, part)
			err = errors.Join(err, here, there)
		}
		request := weft.StartAllReduce(ctx, c, used, used, weft.Sum)
		before := open.Load()
		err = errors.Join(err, wait.Until(ctx, func() (bool, error) { return c.Stats().Calls == 1, nil }))
		c.Abort(nil)
		err = errors.Join(err, refused(request.Wait(), "aborted"))
		afterFailure := open.Load()
		err = errors.Join(err, free.Close())
		return expect("open registrations", err, []int32{before, afterFailure, open.Load()}, func(i int) int32 { return []int32{5, 2, 0}[i] })
	}, func(c *weft.Config) { c.Plugins = plugins })
}
