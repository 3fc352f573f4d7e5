package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/transport"
)

type connectFunc func(context.Context, transport.Link) (transport.Conn, error)

// scripted is a transport that does as a test says.
type scripted struct {
	name    string
	openErr error
	connect connectFunc
	closes  int
}

func (s *scripted) Name() string                { return s.name }
func (s *scripted) Devices() []transport.Device { return nil }
func (s *scripted) Close() error                { s.closes++; return nil }

func (s *scripted) Open(context.Context, transport.Env) (transport.Endpoint, error) {
	return s, s.openErr
}

func (s *scripted) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	return s.connect(ctx, link)
}

func mem(name string) transport.Transport { return faultconn.New(faultconn.Options{Name: name}) }

func failing(err error) connectFunc {
	return func(context.Context, transport.Link) (transport.Conn, error) { return nil, err }
}

type rank struct {
	*transport.Registry
	log    testenv.Log
	conn   transport.Conn
	choice transport.Choice
	err    error
}

func open(t *testing.T, candidates ...transport.Transport) *rank {
	t.Helper()
	r := &rank{}
	r.Registry, r.err = transport.Open(t.Context(), transport.Env{Log: r.log.Logger()}, candidates, nil)
	if r.err != nil {
		t.Fatal(r.err)
	}
	return r
}

func connect(t *testing.T, a, b *rank) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	x, y := net.Pipe()
	t.Cleanup(func() { _ = x.Close() })
	var wg sync.WaitGroup
	wg.Go(func() { a.conn, a.choice, a.err = a.Connect(ctx, transport.Link{Side: x, First: true, Peer: "rank 1"}) })
	wg.Go(func() { b.conn, b.choice, b.err = b.Connect(ctx, transport.Link{Side: y, Peer: "rank 0"}) })
	wg.Wait()
	if ctx.Err() != nil {
		t.Fatalf("Connect hung: %v; %v", a.err, b.err)
	}
}

func wantChoice(t *testing.T, name string, ranks ...*rank) {
	t.Helper()
	for _, r := range ranks {
		if r.err != nil || r.choice.Transport != name {
			t.Fatalf("chose %q, error %v; want %q", r.choice.Transport, r.err, name)
		}
	}
}

func wantText(t *testing.T, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			t.Errorf("%q does not mention %q", fmt.Sprint(got), part)
		}
	}
}

func TestOpenReportsEveryCandidate(t *testing.T) {
	down := &transport.NoDeviceError{Err: errors.New("no active port"), Devices: []transport.Device{{Name: "mlx5_0"}}}
	candidates := []transport.Transport{&scripted{name: "ib", openErr: down}, mem("shm"), mem("socket"), mem("socket")}
	r, err := transport.Open(t.Context(), transport.Env{Log: slog.New(slog.DiscardHandler)}, candidates, []string{" Socket", "ib", ""})
	if err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(r.Names(), []string{"socket"}) || r.Endpoint("ib") != nil || r.Endpoint("socket") == nil {
		t.Errorf("usable: %v", r.Names())
	}
	report := r.Report()
	if len(report) != 3 || report[0].Used || report[1].Used || !report[2].Used {
		t.Fatalf("report: %+v", report)
	}
	wantText(t, report[0], "no active port", "mlx5_0")
	wantText(t, report[1].Reason, "WEFT_TRANSPORT")
}

func TestOpenTakesTheUsualSpellings(t *testing.T) {
	for _, c := range []struct{ have, only, want string }{
		{"shm,socket", "TCP", "socket"},
		{"shm,socket", " All", "shm,socket"},
		{"shm,socket", "shm,all", "shm,socket"},
		{"tcp,socket", "tcp", "tcp"},
	} {
		var candidates []transport.Transport
		for name := range strings.SplitSeq(c.have, ",") {
			candidates = append(candidates, mem(name))
		}
		r, err := transport.Open(t.Context(), transport.Env{}, candidates, strings.Split(c.only, ","))
		if err != nil || strings.Join(r.Names(), ",") != c.want {
			t.Errorf("%+v: got %v, error %v", c, r, err)
		}
	}
}

func TestOpenRefusesSettingsThatCannotBeMet(t *testing.T) {
	badSetting := &transport.SettingError{Name: "WEFT_IB_HCA", Value: "x", Err: errors.New("bad")}
	for _, c := range []struct {
		only    []string
		openErr error
		want    []string
	}{
		{[]string{"all", "udp"}, nil, []string{`WEFT_TRANSPORT="all,udp"`, "shm, ib"}},
		{[]string{"ib"}, errors.New("no libibverbs"), []string{`WEFT_TRANSPORT="ib"`, "no libibverbs"}},
		{nil, badSetting, []string{`WEFT_IB_HCA="x"`}},
	} {
		shm := &scripted{name: "shm"}
		_, err := transport.Open(t.Context(), transport.Env{}, []transport.Transport{shm, &scripted{name: "ib", openErr: c.openErr}}, c.only)
		if _, ok := errors.AsType[*transport.SettingError](err); !ok {
			t.Errorf("%v: got %v, want a SettingError", c.only, err)
		}
		wantText(t, err, c.want...)
		if c.only == nil && shm.closes != 1 {
			t.Errorf("the transport that had opened was closed %d times", shm.closes)
		}
	}
}

func TestFirstEndsOrderStands(t *testing.T) {
	a, b := open(t, mem("x"), mem("y")), open(t, mem("y"), mem("x"))
	connect(t, a, b)
	wantChoice(t, "x", a, b)
}

func TestOneHostWithoutRDMAIsADowngradeWarnedOfOnce(t *testing.T) {
	a := open(t, mem("ib"), mem("socket"))
	b := open(t, &scripted{name: "ib", openErr: errors.New("no libibverbs")}, mem("socket"))
	connect(t, a, b)
	connect(t, a, b)
	wantChoice(t, "socket", a, b)
	wantText(t, a.choice.PassedOver["ib"], "rank 1", "no libibverbs")
	for _, r := range []*rank{a, b} {
		if n := strings.Count(r.log.String(), "WARN"); n != 1 || !strings.Contains(r.log.String(), "no libibverbs") {
			t.Errorf("%d warnings, want 1: %s", n, &r.log)
		}
	}
}

func TestNotApplicableIsNoDowngrade(t *testing.T) {
	shm := &scripted{name: "shm", connect: failing(fmt.Errorf("%w between hosts", transport.ErrNotApplicable))}
	absent := &scripted{name: "ib", openErr: errors.New("no device")}
	a, b := open(t, shm, absent, mem("socket")), open(t, shm, absent, mem("socket"))
	connect(t, a, b)
	wantChoice(t, "socket", a, b)
	if got := a.log.String() + b.log.String(); got != "" {
		t.Errorf("warned: %s", got)
	}
}

func TestFailedAttemptLeavesTheEndsInStep(t *testing.T) {
	orphan, orphanPeer := faultconn.Pipe()
	for name, other := range map[string]connectFunc{
		"reading": func(_ context.Context, link transport.Link) (transport.Conn, error) {
			_, err := io.ReadAll(link.Side)
			return nil, err
		},
		"waiting elsewhere": func(ctx context.Context, _ transport.Link) (transport.Conn, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		},
		"connected": func(_ context.Context, link transport.Link) (transport.Conn, error) {
			_, err := link.Side.Write([]byte("unread"))
			return orphan, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			litter := func(_ context.Context, link transport.Link) (transport.Conn, error) {
				_, err := link.Side.Write(make([]byte, 200_000))
				return nil, errors.Join(err, errors.New("queue pair refused"))
			}
			a := open(t, &scripted{name: "ib", connect: litter}, mem("socket"))
			b := open(t, &scripted{name: "ib", connect: other}, mem("socket"))
			connect(t, a, b)
			wantChoice(t, "socket", a, b)
			wantText(t, &a.log, "queue pair refused")
			wantText(t, &b.log, "at rank 0: queue pair refused")
		})
	}
	if _, err := orphanPeer.Poll(); err == nil {
		t.Error("the connection that only one end made was not closed")
	}
}

func TestTheCauseSurvivesAPeerThatReportsFirst(t *testing.T) {
	slow := func(ctx context.Context, _ transport.Link) (transport.Conn, error) {
		<-ctx.Done()
		return nil, errors.New("no route")
	}
	a := open(t, &scripted{name: "ib", connect: slow})
	b := open(t, &scripted{name: "ib", connect: failing(errors.New("rank 0 hung up"))})
	connect(t, a, b)
	wantText(t, a.err, "no route", "rank 0 hung up")
}

func TestNoCommonTransportListsTheReasons(t *testing.T) {
	a := open(t, mem("x"), &scripted{name: "z", connect: failing(errors.New("unreachable"))})
	b := open(t, mem("y"), mem("z"))
	connect(t, a, b)
	wantText(t, a.err, "rank 1", "x: at rank 1: not built", "y: not built", "z: unreachable")
	wantText(t, b.err, "z: at rank 0: unreachable")
}

func TestSettingErrorIsNeverAFallBack(t *testing.T) {
	cause := &transport.SettingError{Name: "WEFT_NET_PLUGIN", Value: "efa", Err: errors.New("listen failed")}
	a := open(t, &scripted{name: "plugin", connect: failing(cause)}, mem("socket"))
	b := open(t, mem("plugin"), mem("socket"))
	connect(t, a, b)
	if !errors.Is(a.err, cause) {
		t.Errorf("got %v", a.err)
	}
	wantText(t, b.err, "a setting cannot be met at rank 0", "WEFT_NET_PLUGIN")
}

func TestFallbackWorksWhileSideIsInUse(t *testing.T) {
	var links [2]transport.Link
	keep := func(i int) transport.Transport {
		return &scripted{name: "ib", connect: func(_ context.Context, link transport.Link) (transport.Conn, error) {
			links[i] = link
			conn, _ := faultconn.Pipe()
			return conn, nil
		}}
	}
	a, b := open(t, keep(0), mem("socket")), open(t, keep(1), mem("socket"))
	connect(t, a, b)
	wantChoice(t, "ib", a, b)
	heard := make(chan string)
	go func() {
		text, _ := io.ReadAll(links[1].Side)
		heard <- string(text)
	}()
	for range 2 {
		var wg sync.WaitGroup
		wg.Go(func() { a.conn, a.err = links[0].Fallback(t.Context()) })
		wg.Go(func() { b.conn, b.err = links[1].Fallback(t.Context()) })
		wg.Wait()
		if a.err != nil || b.err != nil {
			t.Fatal(a.err, b.err)
		}
		recv := transport.Request{}
		a.conn.Send(&transport.Request{Tag: 7})
		b.conn.Recv(&recv)
		if !recv.Done || recv.Tag != 7 {
			t.Fatalf("the fallback delivered %+v", recv)
		}
	}
	_, err := io.WriteString(links[0].Side, "still open")
	if err = errors.Join(err, links[0].Side.(io.Closer).Close()); err != nil {
		t.Fatal(err)
	}
	if got := <-heard; got != "still open" {
		t.Errorf("the side stream carried %q", got)
	}

	connect(t, open(t, keep(0)), open(t, keep(1), mem("socket")))
	if links[0].Fallback != nil || links[1].Fallback != nil {
		t.Error("a fallback is offered though the ends share no other transport")
	}
}

func TestConnectHonoursItsContext(t *testing.T) {
	x, _ := net.Pipe()
	defer x.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, _, err := open(t, mem("x")).Connect(ctx, transport.Link{Side: x}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestRegister(t *testing.T) {
	name := fmt.Sprint("third", len(transport.Registered()))
	transport.Register(mem(name))
	if all := transport.Registered(); all[len(all)-1].Name() != name {
		t.Errorf("registered: %v", all)
	}
	defer func() { wantText(t, recover(), "twice", name) }()
	transport.Register(mem(name))
}

func FuzzConnect(f *testing.F) {
	// Record what a real peer says, as a seed.
	var said bytes.Buffer
	candidates := []transport.Transport{mem("x"), mem("y")}
	r, err := transport.Open(f.Context(), transport.Env{Log: slog.New(slog.DiscardHandler)}, candidates, nil)
	if err != nil {
		f.Fatal(err)
	}
	x, y := net.Pipe()
	var wg sync.WaitGroup
	wg.Go(func() { _, _, _ = r.Connect(f.Context(), transport.Link{Side: x}) })
	_, _, err = r.Connect(f.Context(), transport.Link{Side: side{io.TeeReader(y, &said), y}, First: true})
	wg.Wait()
	if err != nil {
		f.Fatal(err)
	}
	f.Add(said.Bytes())
	f.Fuzz(func(t *testing.T, input []byte) {
		conn, choice, err := r.Connect(t.Context(), transport.Link{Side: side{bytes.NewReader(input), io.Discard}, First: true})
		if (err == nil) != (conn != nil) || err == nil && r.Endpoint(choice.Transport) == nil {
			t.Errorf("conn %v, choice %v, error %v", conn, choice, err)
		}
	})
}

type side struct {
	io.Reader
	io.Writer
}
