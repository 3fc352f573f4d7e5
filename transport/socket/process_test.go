package socket

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

// endConfig describes one end of a connection, in a process of its own. It
// exchanges checked messages until its standard input ends.
type endConfig struct {
	Options Options
	First   bool
	Size    int
	Near    map[string]float64 // GB/s of the near devices; nil leaves them as found

	// With Last, the dialler only sends so many messages and the listener receives
	// them, each when its standard input ends. The dialler then exits, or closes.
	Last  int
	Exits bool

	Free [2]int // if not 0, one more than the descriptors that each end has left
}

// PlayEnd is the role "end".
var PlayEnd = testrank.WithParam(endConfig.run)

func (p endConfig) place(devices []transport.Device) {
	for i := range devices {
		if d := &devices[i]; p.Near != nil {
			d.PathGBs, d.Near = p.Near[d.Name]
		}
	}
}

func (p endConfig) run() error {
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
	if err := p.useUpDescriptors(); err != nil {
		return err
	}
	c, err := e.Connect(ctx, transport.Link{Side: side, First: p.First, Key: [32]byte{1}, Peer: "the peer"})
	if err != nil {
		return err
	}
	if p.Last > 0 {
		return p.moveLast(c)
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

func (p endConfig) moveLast(c transport.Conn) error {
	fmt.Print(roundMark)
	_, _ = io.Copy(io.Discard, os.Stdin)
	for i := range uint64(p.Last) {
		want := pattern(i, p.Size)
		r := &transport.Request{Buf: want}
		if p.First {
			c.Send(r)
		} else {
			r.Buf = make([]byte, p.Size)
			c.Recv(r)
		}
		if err := finish(c, r); err != nil || !bytes.Equal(r.Buf, want) {
			return fmt.Errorf("message %d is wrong or lost: %w", i, err)
		}
	}
	fmt.Print(roundMark)
	if p.Exits {
		return nil
	}
	return c.Close(context.Background())
}

func (p endConfig) useUpDescriptors() error {
	free := p.Free[1]
	if p.First {
		free = p.Free[0]
	}
	if free == 0 {
		return nil
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}); err != nil {
		return err
	}
	var taken []int
	for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
		taken = append(taken, fd)
	}
	for _, fd := range taken[:free-1] {
		closeFD(fd)
	}
	return nil
}

const roundMark = "\x01"

// process is the test's handle on such a process.
type process struct {
	t     *testing.T
	stdin io.Closer
	wait  func() error
	out   testenv.Log
}

// startEnds starts the two ends. The first dials.
func startEnds(t *testing.T, hosts []*netns.Host, cfg endConfig) (a, b *process) {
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
	var processes [2]*process
	for i := range processes {
		cfg.First = i == 0
		cfg.Size = cmp.Or(cfg.Size, 256<<10)
		cmd := hosts[i].Exec(testrank.Argv(t, "end", testrank.Param(t, cfg))...)
		p := &process{t: t, wait: sync.OnceValue(cmd.Wait)}
		cmd.Stdout, cmd.Stderr = &p.out, &p.out
		cmd.ExtraFiles = []*os.File{reads[i], writes[1-i]}
		var err error
		if p.stdin, err = cmd.StdinPipe(); err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			_ = p.wait()
			if t.Failed() {
				t.Logf("end %d said:\n%s", i, strings.ReplaceAll(p.out.String(), roundMark, ""))
			}
		})
		processes[i] = p
	}
	return processes[0], processes[1]
}

func (p *process) count(text string) int { return strings.Count(p.out.String(), text) }

// await waits until the process has said text so many times in all.
func (p *process) await(text string, times int) {
	p.t.Helper()
	for start := time.Now(); p.count(text) < times; time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > hung || p.count("failed:") > 0 {
			p.t.Fatalf("waiting for %q", text)
		}
	}
}

// rounds waits for n more exchanges.
func (p *process) rounds(n int) {
	p.t.Helper()
	p.await(roundMark, p.count(roundMark)+n)
}

// stopEnds stops the two processes, and checks that both succeeded.
func stopEnds(a, b *process) {
	a.t.Helper()
	a.stdin.Close()
	if err := errors.Join(a.wait(), b.wait()); err != nil {
		a.t.Fatal(err)
	}
}

// fails checks that the process gives up, and says each of the things.
func (p *process) fails(things ...string) {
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
