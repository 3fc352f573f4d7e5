package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/simnet"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// start runs Meet in the background. The node lives until the test ends.
func start(t *testing.T, cfg Config) (wait func() error) {
	t.Helper()
	cfg.Log = new(testenv.Log).Logger()
	cfg.Timeout = cmp.Or(cfg.Timeout, time.Minute)
	if err := cfg.Complete(); err != nil {
		t.Fatal(err)
	}
	var job Job
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		job, err = Meet(t.Context(), cfg)
	}()
	t.Cleanup(func() {
		<-done
		if job.Node != nil {
			job.Node.Close(0)
		}
	})
	return func() error {
		<-done
		return err
	}
}

func want(t *testing.T, err error, parts ...string) {
	t.Helper()
	if (err == nil) != (len(parts) == 0) || errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want an early error with %q", err, parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want %q in it", err, part)
		}
	}
}

// simulate gives f the config of a rank of two on any host, and a fake clock.
func simulate(t *testing.T, f func(t *testing.T, on func(host, rank int) Config)) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.New(1)
		hosts := []*simnet.Host{network.Host(0), network.Host(1), network.Host(2)}
		f(t, func(host, rank int) Config {
			return Config{Rank: rank, Size: 2, Addr: netip.AddrPortFrom(simnet.Addr(0, 0), 29500).String(), Network: hosts[host]}
		})
	})
}

func withID(cfg Config, id string) Config {
	cfg.JobID = id
	return cfg
}

func withToken(cfg Config, token, source string) Config {
	cfg.Token, cfg.TokenSource = token, source
	return cfg
}

func TestAnotherJobIsToldAndThisOneGoesOn(t *testing.T) {
	simulate(t, func(t *testing.T, on func(host, rank int) Config) {
		root := start(t, withID(on(0, 0), "new"))
		want(t, start(t, withID(on(2, 1), "old"))(), `"new"`, `"old"`, "WEFT_JOB_ID")
		want(t, start(t, withID(on(0, 0), "old"))(), "another job", "MASTER_PORT")
		want(t, start(t, withToken(on(0, 0), "other", tokenSetting))(), "another job's rank 0")
		time.Sleep(30 * time.Second)
		want(t, start(t, on(1, 1))())
		want(t, root())
	})
}

func TestTwoJobsDoNotMeetThroughARankWithoutAnID(t *testing.T) {
	simulate(t, func(t *testing.T, on func(host, rank int) Config) {
		ofThree := func(rank int, id string) Config {
			cfg := withID(on(rank, rank), id)
			cfg.Size = 3
			return cfg
		}
		root, first := start(t, ofThree(0, "")), start(t, ofThree(1, "a"))
		time.Sleep(time.Second)
		want(t, start(t, ofThree(2, "b"))(), "another job")
		want(t, errors.Join(start(t, ofThree(2, "a"))(), first(), root()))
	})
}

func TestNoSecretInCommon(t *testing.T) {
	const file = "/home/u/.weft/token"
	for name, tc := range map[string]struct {
		source, id string
		rankComes  time.Duration
		fails      bool
	}{
		"another home":                {file, "", 20 * time.Second, true},
		"another user, then the rank": {file, "", time.Second, false},
		"another job":                 {file, "other", 20 * time.Second, false},
		"a token that was set":        {tokenSetting, "", 20 * time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, on func(host, rank int) Config) {
				root := start(t, withToken(on(0, 0), "ours", tc.source))
				want(t, start(t, withID(withToken(on(1, 1), "theirs", file), tc.id))(), "no secret in common", file, "same WEFT_TOKEN")
				if tc.fails {
					want(t, root(), "rank 1", "no secret in common", file, "same WEFT_TOKEN")
					return
				}
				time.Sleep(tc.rankComes)
				want(t, errors.Join(start(t, withToken(on(1, 1), "ours", tc.source))(), root()))
			})
		})
	}
}

// earlierHello is the start of a check-in of protocol version 1, which had no TLS.
var earlierHello = wire.Message{}.Int(1).Int(2).Int(1).Text("old").Text("nonce")

func TestARankOfAnEarlierReleaseIsTold(t *testing.T) {
	for theirs, source := range map[string]string{"ours": tokenSetting, "": "a file"} {
		simulate(t, func(t *testing.T, on func(host, rank int) Config) {
			root := start(t, withToken(on(0, 0), "ours", source))
			synctest.Wait()
			conn, err := on(1, 1).Network.Dial(t.Context(), netip.MustParseAddrPort(on(1, 1).Addr))
			want(t, err)
			defer conn.Close()
			want(t, secure.Prove(t.Context(), conn, ticket{}.key(theirs), ticket{}.name()))
			answer, err := mesh.RoundTrip(t.Context(), conn, earlierHello)
			want(t, errors.Join(err, wire.WriteFrame(conn, nil)))
			w, err := parseWelcome(answer)
			if err != nil || w.failure == nil {
				t.Fatalf("got %+v, %v", w, err)
			}
			want(t, w.failure, "protocol version", "one release")
			want(t, root(), "protocol version", "one release")
		})
	}
}

func TestARank0OfAnEarlierReleaseIsNamed(t *testing.T) {
	simulate(t, func(t *testing.T, on func(host, rank int) Config) {
		l, err := on(0, 0).Network.Listen(t.Context(), netip.MustParseAddrPort(on(0, 0).Addr))
		want(t, err)
		defer l.Close()
		answers := make(chan []byte, 2)
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				_, _ = conn.Write([]byte("weft0123456789abcdef"))
				answer := make([]byte, 4)
				n, _ := conn.Read(answer)
				answers <- answer[:n]
				_ = conn.Close()
			}
		}()
		want(t, start(t, on(1, 1))(), "protocol version", "one release")
		if first, second := <-answers, <-answers; len(first) > 0 || string(second) != "weft" {
			t.Errorf("rank 0 heard %q and then %q, want a check-in without TLS last", first, second)
		}
	})
}

// fullHost cannot accept at the rendezvous port.
type fullHost struct{ mesh.Network }

type fullListener struct{ net.Listener }

func (h fullHost) Listen(ctx context.Context, addr netip.AddrPort) (net.Listener, error) {
	l, err := h.Network.Listen(ctx, addr)
	if addr.Port() != 0 {
		return fullListener{l}, err
	}
	return l, err
}

func (fullListener) Accept() (net.Conn, error) { return nil, syscall.EMFILE }

func TestRank0OutOfDescriptorsSaysSo(t *testing.T) {
	simulate(t, func(t *testing.T, on func(host, rank int) Config) {
		cfg := on(0, 0)
		cfg.Network = fullHost{cfg.Network}
		want(t, start(t, cfg)(), "rank 0", "too many open files", "ulimit -n")
	})
}

// places are the two ways to meet over TCP.
func places(t *testing.T) map[string]Config {
	return map[string]Config{"address": {Addr: testrank.Addr(t)}, "store": {Addr: testrank.Addr(t), Store: new(testrank.Store)}}
}

// asNewProcess forgets that this process has been a rank.
func asNewProcess(cfg Config, rank, size int) Config {
	cfg.Rank, cfg.Size = rank, size
	attended.Delete(attendance{cfg.Addr, rank})
	return cfg
}

func TestATakenRankIsToldAfterTheJobHasStarted(t *testing.T) {
	t.Parallel()
	for name, place := range places(t) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			place.JobID = "ours"
			root := start(t, asNewProcess(place, 0, 3))
			second := start(t, asNewProcess(place, 2, 3))
			want(t, errors.Join(start(t, asNewProcess(place, 1, 3))(), second(), root()))

			patient := place
			patient.Timeout = 2 * lateAfter
			again := asNewProcess(patient, 2, 3)
			attended.Store(attendance{place.Addr, 2}, true)
			waiting := []func() error{start(t, again), start(t, withID(asNewProcess(patient, 1, 3), "next"))}
			surplus := start(t, asNewProcess(place, 3, 4))
			want(t, start(t, asNewProcess(place, 1, 3))(), "rank is taken", "rank 1", "RANK")
			want(t, surplus(), "world size of 3")
			if slices.ContainsFunc(waiting, func(wait func() error) bool { return !errors.Is(wait(), context.DeadlineExceeded) }) {
				t.Errorf("a second Join got %v and the next job %v, want both to wait", waiting[0](), waiting[1]())
			}
			if place.Store == nil {
				want(t, start(t, asNewProcess(place, 0, 3))(), "rank is taken", "rank 0")
			}
		})
	}
}

// Only a process's latest failure is kept, so these run one at a time.
func TestALatecomerHearsThatStartUpFailed(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for seconds")
	}
	for name, place := range places(t) {
		t.Run(name, func(t *testing.T) {
			defer forgetFailure()
			broken := asNewProcess(place, 0, 2)
			broken.LocalErr = errors.New("no adapter")
			want(t, start(t, broken)(), "no adapter")
			want(t, start(t, asNewProcess(place, 1, 2))(), "failed before this rank came", "rank 0", "no adapter")

			retry := start(t, asNewProcess(place, 1, 2))
			want(t, errors.Join(start(t, asNewProcess(place, 0, 2))(), retry()))
		})
	}
}

func TestEachRankIsToldOfAFailureOnce(t *testing.T) {
	judge := tellOnce(failuref("no"), map[int]bool{1: true})
	for i, tc := range []struct {
		hello
		told bool
	}{{hello{rank: 1, nonce: "a"}, true}, {hello{rank: 1, nonce: "a"}, true}, {hello{rank: 1, nonce: "b"}, false}, {hello{rank: 2}, false}} {
		if f := judge(t.Context(), &tc.hello); (f != nil) != tc.told {
			t.Errorf("check-in %d: %v", i, f)
		}
	}
}
