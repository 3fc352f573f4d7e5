package socket

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/transport"
)

// part is what a player, one end of a connection in a process of its own, does:
// it exchanges checked messages until its standard input ends.
type part struct {
	Options Options
	First   bool
	Size    int
	Near    map[string]float64 // GB/s of the near devices; nil leaves them as found
}

const partVariable = "SOCKET_TEST_PART"

func TestMain(m *testing.M) {
	text := os.Getenv(partVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	var p part
	err := json.Unmarshal([]byte(text), &p)
	if err == nil {
		err = p.play()
	}
	if err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
}

func (p *part) place(devices []transport.Device) {
	for i := range devices {
		if d := &devices[i]; p.Near != nil {
			d.PathGBs, d.Near = p.Near[d.Name]
		}
	}
}

func (p *part) play() error {
	ctx := context.Background()
	log := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{Level: slog.LevelDebug}))
	e, err := New(p.Options).Open(ctx, transport.Env{Log: log, Place: p.place})
	if err != nil {
		return err
	}
	side := struct {
		io.Reader
		io.Writer
	}{os.NewFile(3, "from the peer"), os.NewFile(4, "to the peer")}
	c, err := e.Connect(ctx, transport.Link{Side: side, First: p.First, Key: [32]byte{1}, Peer: "the peer"})
	if err != nil {
		return err
	}
	var stop atomic.Uint64
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop.Store(1)
	}()
	source, in := pattern(1, p.Size+1000), make([]byte, p.Size)
	for round := 0; ; round++ {
		send := &transport.Request{Buf: source[round%1000:][:p.Size], Tag: stop.Load()}
		recv := &transport.Request{Buf: in}
		c.Recv(recv)
		c.Send(send)
		if err := finish(c, recv, send); err != nil {
			return err
		}
		if !bytes.Equal(in, send.Buf) {
			return fmt.Errorf("wrong bytes in round %d", round)
		}
		if send.Tag+recv.Tag > 0 {
			return errors.Join(c.Close(ctx), e.Close())
		}
		fmt.Print(roundMark)
		time.Sleep(time.Millisecond)
	}
}

const roundMark = "\x01"

// player is the test's handle on such a process.
type player struct {
	t     *testing.T
	stdin io.Closer
	wait  func() error

	mu  sync.Mutex
	out bytes.Buffer
}

// play starts the two ends. The first dials.
func play(t *testing.T, hosts []*netns.Host, parts ...part) (a, b *player) {
	t.Helper()
	var reads, writes [2]*os.File
	for i := range 2 {
		var err error
		if reads[i], writes[i], err = os.Pipe(); err != nil {
			t.Fatal(err)
		}
		defer reads[i].Close()
		defer writes[i].Close()
	}
	var players [2]*player
	for i := range players {
		role := parts[i%len(parts)]
		role.First = i == 0
		if role.Size == 0 {
			role.Size = 256 << 10
		}
		text, err := json.Marshal(role)
		if err != nil {
			t.Fatal(err)
		}
		cmd := hosts[i].Self(partVariable + "=" + string(text))
		p := &player{t: t, wait: sync.OnceValue(cmd.Wait)}
		cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = p, p, []*os.File{reads[i], writes[1-i]}
		if p.stdin, err = cmd.StdinPipe(); err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if _ = p.wait(); t.Failed() {
				t.Logf("end %d said:\n%s", i, strings.ReplaceAll(p.out.String(), roundMark, ""))
			}
		})
		players[i] = p
	}
	return players[0], players[1]
}

func (p *player) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Write(b)
}

func (p *player) count(text string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return bytes.Count(p.out.Bytes(), []byte(text))
}

// await waits until the player has said text so many times in all.
func (p *player) await(text string, times int) {
	p.t.Helper()
	for start := time.Now(); p.count(text) < times; time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > hung || p.count("failed:") > 0 {
			p.t.Fatalf("waiting for %q", text)
		}
	}
}

// rounds waits for n more exchanges.
func (p *player) rounds(n int) {
	p.t.Helper()
	p.await(roundMark, p.count(roundMark)+n)
}

// end stops the two players, and checks that both were content.
func end(a, b *player) {
	a.t.Helper()
	a.stdin.Close()
	if err := errors.Join(a.wait(), b.wait()); err != nil {
		a.t.Fatal(err)
	}
}

// fails checks that the player gives up, and says each of the things.
func (p *player) fails(things ...string) {
	p.t.Helper()
	if p.wait() == nil {
		p.t.Fatal("it connected")
	}
	for _, thing := range things {
		if p.count(thing) == 0 {
			p.t.Errorf("the error lacks %q", thing)
		}
	}
}
