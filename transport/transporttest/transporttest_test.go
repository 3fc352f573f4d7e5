package transporttest

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// flawedConn is a sound connection with one flaw.
type flawedConn struct {
	transport.Conn
	link       func(*transport.Link)
	send, recv func(*transport.Request) *transport.Request
	poll       func(bool, error) (bool, error)
	closing    func(transport.Conn)
}

func (c flawedConn) connect(ctx context.Context, e transport.Endpoint, link transport.Link) (_ transport.Conn, err error) {
	if c.link != nil {
		c.link(&link)
	}
	c.Conn, err = e.Connect(ctx, link)
	return c, err
}

func (c flawedConn) Send(r *transport.Request) {
	if c.send != nil {
		r = c.send(r)
	}
	c.Conn.Send(r)
}

func (c flawedConn) Recv(r *transport.Request) {
	if c.recv != nil {
		r = c.recv(r)
	}
	c.Conn.Recv(r)
}

func (c flawedConn) Poll() (bool, error) {
	if c.poll != nil {
		return c.poll(c.Conn.Poll())
	}
	return c.Conn.Poll()
}

func (c flawedConn) Close(ctx context.Context) error {
	if c.closing != nil {
		c.closing(c.Conn)
	}
	return c.Conn.Close(ctx)
}

// verdict records a failure in place of failing the test.
type verdict struct {
	testing.TB
	failed atomic.Bool
}

func (v *verdict) Error(...any)          { v.failed.Store(true) }
func (v *verdict) Errorf(string, ...any) { v.Error() }
func (v *verdict) Fatal(...any)          { v.Error(); runtime.Goexit() }
func (v *verdict) Fatalf(string, ...any) { v.Fatal() }

var escaped []byte

func TestSuiteCatchesFlaws(t *testing.T) {
	type request = *transport.Request
	for name, c := range map[string]struct {
		check func(*fixture)
		flaw  flawedConn
	}{
		"a 32-bit tag": {checkLengths, flawedConn{send: func(r request) request { r.Tag &= 1<<32 - 1; return r }}},
		"an overrun":   {checkTruncation, flawedConn{recv: func(r request) request { r.Buf = r.Buf[:min(cap(r.Buf), len(r.Buf)+1)]; return r }}},
		"Done too soon": {checkNoCallAfterDone, flawedConn{send: func(r request) request {
			r.Done = true
			return &transport.Request{Buf: r.Buf, Tag: r.Tag}
		}}},
		"an allocation":     {checkAllocations, flawedConn{send: func(r request) request { escaped = make([]byte, 64); return r }}},
		"always moving":     {checkMoved, flawedConn{poll: func(_ bool, err error) (bool, error) { return true, err }}},
		"never sleeping":    {checkSleeping, flawedConn{poll: func(_ bool, err error) (bool, error) { return true, err }}},
		"a swallowed error": {checkPeerClosed, flawedConn{poll: func(moved bool, _ error) (bool, error) { return moved, nil }}},
		"a reset on Close":  {checkCloseDelivers, flawedConn{closing: func(c transport.Conn) { c.(*faultconn.Conn).Break(context.Canceled) }}},
		"an ignored key":    {checkKey, flawedConn{link: func(l *transport.Link) { l.Key = [32]byte{} }}},
		"a leak":            {checkLeaks, flawedConn{closing: func(transport.Conn) { go func() { <-t.Context().Done() }() }}},
	} {
		t.Run(name, func(t *testing.T) {
			if raceDetector && name == "an allocation" {
				t.Skip("not checked under the race detector")
			}
			v := &verdict{TB: t}
			tr := intercepted{Transport: faultconn.New(faultconn.Options{}), connect: c.flaw.connect}
			var wg sync.WaitGroup
			wg.Go(func() {
				c.check(newFixture(v, tr, Options{Large: 1 << 18, Messages: 20, Timeout: time.Second, Settle: 100 * time.Millisecond}))
			})
			wg.Wait()
			if !v.failed.Load() {
				t.Error("the check passed")
			}
		})
	}
}
