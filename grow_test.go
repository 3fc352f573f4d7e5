package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

// elastic is a job of goroutines whose ranks come and go.
type elastic struct {
	*testing.T
	ctx   context.Context
	cfg   weft.Config
	comms []*weft.Comm
}

func startElastic(t *testing.T, size int, cfg weft.Config) *elastic {
	ctx, cancel := context.WithTimeout(t.Context(), testrank.Timeout)
	t.Cleanup(cancel)
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	e := &elastic{T: t, ctx: ctx, cfg: cfg, comms: make([]*weft.Comm, size)}
	t.Cleanup(e.closeAll)
	e.each(func(rank int, _ *weft.Comm) (err error) {
		own := cfg
		own.Rank, own.Size = rank, size
		e.comms[rank], err = weft.Join(ctx, own)
		return err
	})
	return e
}

func (e *elastic) closeAll() {
	testrank.Each(len(e.comms), func(rank int) { _ = e.comms[rank].Close() })
}

func (e *elastic) each(f func(rank int, c *weft.Comm) error) {
	e.Helper()
	errs := make([]error, len(e.comms))
	testrank.Each(len(errs), func(rank int) { errs[rank] = f(rank, e.comms[rank]) })
	if err := errors.Join(errs...); err != nil {
		e.Fatal(err)
	}
}

// apply starts a newcomer, and returns the wait for it.
func (e *elastic) apply(ctx context.Context, edit func(*weft.Config)) func() (*weft.Comm, error) {
	cfg := e.cfg
	cfg.Rank, cfg.Size = 77, -3 // they are ignored
	if edit != nil {
		edit(&cfg)
	}
	wait := sync.OnceValues(func() (*weft.Comm, error) { return weft.JoinRunning(ctx, cfg) })
	go func() { _, _ = wait() }()
	return wait
}

func (e *elastic) awaitWaiting(n int) {
	e.Helper()
	for slices.ContainsFunc(e.comms, func(c *weft.Comm) bool { return c.Waiting() != n }) {
		if e.ctx.Err() != nil {
			e.Fatalf("not all ranks see %d waiting; rank 0 sees %d", n, e.comms[0].Waiting())
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// replace gives every rank its next communicator.
func (e *elastic) replace(next func(*weft.Comm) (*weft.Comm, error)) {
	e.Helper()
	e.each(func(rank int, c *weft.Comm) (err error) {
		defer c.Close()
		e.comms[rank], err = next(c)
		return err
	})
}

func (e *elastic) grow(newcomers ...func() (*weft.Comm, error)) {
	e.Helper()
	e.replace(func(c *weft.Comm) (*weft.Comm, error) { return c.Grow(e.ctx, len(newcomers)) })
	for _, wait := range newcomers {
		c, err := wait()
		if err != nil {
			e.Fatal(err)
		}
		e.comms = append(e.comms, c)
	}
	slices.SortFunc(e.comms, func(a, b *weft.Comm) int { return a.Rank() - b.Rank() })
}

// drop has a rank break the communicator and go.
func (e *elastic) drop(rank int) {
	e.comms[rank].Abort(errors.New("it is going"))
	_ = e.comms[rank].Close()
	e.comms = slices.Delete(e.comms, rank, rank+1)
}

// wantMembers checks who the ranks are, and that they can sum.
func (e *elastic) wantMembers(ids ...int) {
	e.Helper()
	e.each(func(rank int, c *weft.Comm) error {
		got := filled(c.Size(), func(r int) int { return c.Member(r).ID })
		if c.Rank() != rank || !slices.Equal(got, ids) || c.Stats().ID != ids[rank] {
			return fmt.Errorf("rank %d is rank %d of the members %v, want %v", rank, c.Rank(), got, ids)
		}
		var total int
		for _, id := range ids {
			total += id
		}
		sum := filled(50000, func(i int) int { return i + ids[rank] })
		return expect("AllReduce", weft.AllReduce(e.ctx, c, sum, sum, weft.Sum), sum, func(i int) int { return i*len(ids) + total })
	})
}

func TestGrowOutlivesEveryFirstRank(t *testing.T) {
	byMember := func(e *elastic, cfg *weft.Config) { cfg.Addr = e.comms[len(e.comms)-1].Addr(len(e.comms) - 1) }
	for name, c := range map[string]struct {
		cfg  weft.Config
		edit func(*elastic, *weft.Config)
	}{
		"the store":              {cfg: weft.Config{Addr: "127.0.0.1:1", Store: new(testrank.Store)}},
		"the rendezvous address": {cfg: weft.Config{Addr: testrank.Addr(t), Transports: []string{"socket"}}},
		"a member's address":     {weft.Config{Addr: testrank.Addr(t)}, byMember},
	} {
		t.Run(name, func(t *testing.T) {
			e := startElastic(t, 2, c.cfg)
			newcomer := func() func() (*weft.Comm, error) {
				return e.apply(e.ctx, func(cfg *weft.Config) {
					if c.edit != nil {
						c.edit(e, cfg)
					}
				})
			}
			first, second := newcomer(), newcomer()
			e.awaitWaiting(2)
			e.grow(first, second)
			e.wantMembers(0, 1, 2, 3)
			for next := 4; next < 7; next++ {
				e.drop(0)
				e.grow(newcomer()) // on a broken communicator
				e.wantMembers(next-3, next-2, next-1, next)
				if n := e.comms[0].Waiting(); n != 0 {
					t.Errorf("%d are still waiting", n)
				}
			}
			want := "shm"
			if c.cfg.Transports != nil {
				want = "socket"
			}
			if used := e.comms[3].Transport(0) + e.comms[3].Transport(1) + e.comms[3].Transport(2); !strings.HasPrefix(used, want) {
				t.Errorf("the newcomer uses %q, want %s", used, want)
			}
		})
	}
}

func TestIDsAreNeverReused(t *testing.T) {
	e := startElastic(t, 3, weft.Config{Addr: testrank.Addr(t)})
	e.drop(2)
	e.replace(func(c *weft.Comm) (*weft.Comm, error) { return c.Shrink(e.ctx) })
	e.grow()
	e.grow(e.apply(e.ctx, nil))
	e.wantMembers(0, 1, 3)
	e.replace(func(c *weft.Comm) (*weft.Comm, error) { return c.Split(e.ctx, 0, -c.Rank()) })
	slices.Reverse(e.comms)
	e.grow(e.apply(e.ctx, func(cfg *weft.Config) { cfg.HostID = "another" }))
	e.wantMembers(3, 1, 0, 4)
	c := e.comms[0]
	if near, far := c.Member(2), c.Member(3); near.LocalRank != 2 || far.LocalRank != 0 || !strings.Contains(far.Host, "another") || c.Member(4).ID != -1 {
		t.Errorf("got %+v, %+v and %+v", near, far, c.Member(4))
	}
}

func TestNewcomersThatDoNotFitLeaveTheJobSound(t *testing.T) {
	e := startElastic(t, 2, weft.Config{Addr: testrank.Addr(t), Token: "right", JobID: "ours", Transports: []string{"shm"}})
	for want, edit := range map[string]func(*weft.Config){
		"no secret in common":     func(cfg *weft.Config) { cfg.Token = "wrong" },
		"another job":             func(cfg *weft.Config) { cfg.JobID = "theirs" },
		"differ in WEFT_ALGO":     func(cfg *weft.Config) { cfg.Algo = "ring" },
		"needs the job's Config.": func(cfg *weft.Config) { cfg.Addr = "" },
	} {
		if _, err := e.apply(e.ctx, edit)(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}

	leaving, leave := context.WithCancel(e.ctx)
	left := e.apply(leaving, nil)
	e.awaitWaiting(1)
	leave()
	if _, err := left(); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	e.awaitWaiting(0)

	// This one shows only once it is planned for. Then one rank gives up, and all do.
	elsewhere := e.apply(e.ctx, func(cfg *weft.Config) { cfg.HostID = "another" })
	wanted, giveUp := context.WithCancel(e.ctx)
	go func() {
		_, _ = elsewhere()
		giveUp()
	}()
	e.each(func(rank int, c *weft.Comm) error {
		if _, err := c.Grow([]context.Context{e.ctx, wanted}[rank], 1); !errors.Is(err, context.Canceled) {
			return fmt.Errorf("Grow returned %w", err)
		}
		return nil
	})
	if _, err := elsewhere(); err == nil || !strings.Contains(err.Error(), "no transport besides shm") {
		t.Errorf("got %v", err)
	}
	e.wantMembers(0, 1)
	e.grow(e.apply(e.ctx, nil))
	e.wantMembers(0, 1, 2)
}

func TestGrowReturnsTheSurvivors(t *testing.T) {
	e := startElastic(t, 4, weft.Config{Addr: testrank.Addr(t)})
	e.drop(1)
	e.replace(func(c *weft.Comm) (*weft.Comm, error) {
		if c.Rank() == 2 {
			return c.Shrink(e.ctx)
		}
		return c.Grow(e.ctx, 1)
	})
	e.wantMembers(0, 2, 3)

	e.drop(0)
	e.replace(func(c *weft.Comm) (*weft.Comm, error) {
		brief, cancel := context.WithTimeout(e.ctx, time.Second)
		defer cancel()
		return c.Grow(brief, 1)
	})
	e.wantMembers(2, 3)
}

func TestGrowChecksItsArguments(t *testing.T) {
	e := startElastic(t, 2, weft.Config{Addr: testrank.Addr(t)})
	refused := func(c *weft.Comm, n int) error {
		if _, err := c.Grow(e.ctx, n); !errors.As(err, new(*weft.ArgumentError)) {
			return fmt.Errorf("Grow(%d) returned %w", n, err)
		}
		return nil
	}
	e.replace(func(c *weft.Comm) (*weft.Comm, error) {
		next, err := c.Grow(e.ctx, 0)
		return next, errors.Join(err, refused(c, 0), refused(next, -1), refused(nil, 1), c.Barrier(e.ctx))
	})
	e.each(func(rank int, c *weft.Comm) error {
		if _, err := c.Grow(e.ctx, 1+rank); !errors.As(err, new(*weft.MismatchError)) || !strings.Contains(err.Error(), "Grow(2)") {
			return fmt.Errorf("got %w", err)
		}
		return nil
	})
	for _, cfg := range []weft.Config{{Rank: 2, Size: 2, Addr: "127.0.0.1:1"}, {Size: -1}, {Size: 2}, {Size: 2, Addr: "127.0.0.1"}} {
		_, err := weft.Join(e.ctx, cfg)
		if wrong, ok := errors.AsType[*weft.ArgumentError](err); !ok || wrong.Call != "Join" {
			t.Errorf("%+v: got %v", cfg, err)
		}
	}
}

func TestReplacementTakesItsRankDuringStartUp(t *testing.T) {
	cfg := weft.Config{Size: 2, Addr: testrank.Addr(t)}
	testrank.Each(2, func(rank int) {
		own := cfg
		own.Rank, own.Replacement = rank, rank == 1
		c, err := weft.Join(t.Context(), own)
		if err := errors.Join(err, c.Close()); err != nil || c.Rank() != rank {
			t.Errorf("rank %d is rank %d: %v", rank, c.Rank(), err)
		}
	})
	cfg.Replacement, cfg.PeerTimeout = true, 100*time.Millisecond
	if _, err := weft.Join(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), "the job has ended") {
		t.Errorf("got %v", err)
	}
}

func TestErrorsLogsTracesAndStatsGiveTheMember(t *testing.T) {
	var log testenv.Log
	dir := t.TempDir()
	e := startElastic(t, 2, weft.Config{Addr: testrank.Addr(t), TraceDir: dir, Log: log.Logger()})
	e.drop(0)
	e.grow(e.apply(e.ctx, nil))
	e.wantMembers(1, 2)
	e.each(func(rank int, c *weft.Comm) error {
		if rank == 0 {
			return weft.Send(e.ctx, c, []int{1}, 1)
		}
		return weft.Recv(e.ctx, c, []int{0}, 0)
	})
	if peers := e.comms[0].Stats().Peers; len(peers) != 1 || peers[0].Rank != 1 || peers[0].ID != 2 {
		t.Errorf("the peers are %+v", peers)
	}
	e.each(func(rank int, c *weft.Comm) error {
		part, err := c.Split(e.ctx, 0, 0)
		if err != nil {
			return err
		}
		defer part.Close()
		err = weft.AllReduce(e.ctx, part, make([]int, 1+rank), make([]int, 1+rank), weft.Sum)
		if mismatch, ok := errors.AsType[*weft.MismatchError](err); !ok || mismatch.IDs != [2]int{1, 2} || !strings.Contains(err.Error(), "rank 1 (member 2) called") {
			return fmt.Errorf("got %w", err)
		}
		return nil
	})
	e.comms[1].Abort(errors.New("out of tea"))
	err := e.comms[0].Barrier(e.ctx)
	if lost, ok := errors.AsType[*weft.RankError](err); !ok || lost.Rank != 1 || lost.ID != 2 || !strings.Contains(err.Error(), "(member 2): out of tea") {
		t.Errorf("got %v", err)
	}
	e.closeAll()
	if text, err := os.ReadFile(filepath.Join(dir, "rank-2.json")); err != nil || !strings.Contains(string(text), `"peer":0,"peer_member":1`) {
		t.Errorf("%v: %s", err, text)
	}
	if !strings.Contains(log.String(), `running job" rank=2`) {
		t.Errorf("the newcomer's log lacks its ID:\n%s", &log)
	}
}

func TestAJobOfOneRankGrows(t *testing.T) {
	for name, cfg := range map[string]weft.Config{
		"the store":   {Addr: "127.0.0.1:1", Store: new(testrank.Store)},
		"the address": {Addr: testrank.Addr(t)},
	} {
		t.Run(name, func(t *testing.T) {
			e := startElastic(t, 1, cfg)
			newcomer := e.apply(e.ctx, nil)
			e.awaitWaiting(1)
			e.grow(newcomer)
			e.wantMembers(0, 1)
			e.drop(0)
			e.grow(e.apply(e.ctx, nil))
			e.wantMembers(1, 2)
		})
	}
}

// mortalStore fails once it is gone, as one on a lost host does.
type mortalStore struct {
	testrank.Store
	gone, missed atomic.Bool
}

func (s *mortalStore) Set(ctx context.Context, key string, value []byte) error {
	if s.gone.Load() {
		return net.ErrClosed
	}
	return s.Store.Set(ctx, key, value)
}

func (s *mortalStore) Get(ctx context.Context, key string) ([]byte, error) {
	if s.gone.Load() {
		s.missed.Store(true)
		return nil, net.ErrClosed
	}
	return s.Store.Get(ctx, key)
}

func TestAJobOfOneRankStartsEvenIfItCannotListen(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	addr := taken.Addr().String()
	_, port, _ := net.SplitHostPort(addr)
	plugin := faultconn.New(faultconn.Options{}) // sockets would need a port too
	gone := new(mortalStore)
	gone.gone.Store(true)
	t.Setenv("WEFT_TOKEN", "")
	t.Setenv("HOME", os.DevNull)
	t.Setenv("TMPDIR", os.DevNull)
	for name, c := range map[string]struct {
		cfg     weft.Config
		listens bool
	}{
		"no address":       {weft.Config{}, false},
		"no secret":        {weft.Config{Addr: addr}, false},
		"no port in range": {weft.Config{Addr: addr, Token: "ours", PortRange: port + "-" + port, Plugins: []transport.Transport{plugin}, Transports: []string{plugin.Name()}}, false},
		"a taken port":     {weft.Config{Addr: addr, Token: "ours"}, true},
		"a failing store":  {weft.Config{Addr: addr, Store: gone}, true},
	} {
		t.Run(name, func(t *testing.T) {
			var log testenv.Log
			c.cfg.Log = log.Logger()
			e := startElastic(t, 1, c.cfg)
			e.wantMembers(0)
			next, err := e.comms[0].Grow(e.ctx, 0)
			_ = next.Close()
			if (err == nil) != c.listens || strings.Contains(log.String(), "WARN") {
				t.Errorf("Grow returned %v, and the log is:\n%s", err, &log)
			}
		})
	}
}

func TestAWaitingNewcomerOutlivesTheStore(t *testing.T) {
	store := new(mortalStore)
	e := startElastic(t, 1, weft.Config{Addr: "127.0.0.1:1", Store: store, PeerTimeout: 3 * time.Second})
	e.grow(e.apply(e.ctx, func(cfg *weft.Config) { cfg.Store = readOnlyStore{store} })) // so only rank 0 is listed
	newcomer := e.apply(e.ctx, nil)
	e.awaitWaiting(1)
	store.gone.Store(true)
	e.drop(0)
	e.replace(func(c *weft.Comm) (*weft.Comm, error) { return c.Shrink(e.ctx) })
	for !store.missed.Load() && e.ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	e.grow(newcomer)
	e.wantMembers(1, 2)
}

type readOnlyStore struct{ weft.Store }

func (readOnlyStore) Set(context.Context, string, []byte) error { return errors.ErrUnsupported }

// countedOpens counts how often its transport is opened.
type countedOpens struct {
	transport.Transport
	opens *atomic.Int32
}

func (c countedOpens) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	c.opens.Add(1)
	return c.Transport.Open(ctx, env)
}

func TestGrowReusesTransportsAndRegistrations(t *testing.T) {
	var opens, registered atomic.Int32
	plugin := countedOpens{adapter{Transport: faultconn.New(faultconn.Options{}), open: &registered}, &opens}
	e := startElastic(t, 2, weft.Config{Addr: testrank.Addr(t), Plugins: []transport.Transport{plugin}, Transports: []string{plugin.Name()}})
	e.each(func(_ int, c *weft.Comm) error {
		_, err := weft.Register(c, make([]byte, 64))
		return err
	})
	e.grow(e.apply(e.ctx, nil)) // which closes the old communicators
	e.wantMembers(0, 1, 2)
	if opens.Load() != 3 || registered.Load() != 2 {
		t.Errorf("3 ranks opened the transport %d times, and %d of 2 registrations are open", opens.Load(), registered.Load())
	}
	e.closeAll()
	if n := registered.Load(); n != 0 {
		t.Errorf("%d registrations outlive the job", n)
	}
}
