//go:build linux && !nodlopen

package ib

import (
	"bytes"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport"
)

// stream sends messages from a to b, with depth of them open. One goroutine
// drives both ends and never sleeps.
type stream struct {
	a, b         *rank
	src, dst     []byte
	sends, recvs []transport.Request
}

func newStream(tb testing.TB, ends setup, size, depth int, registered bool) *stream {
	s := &stream{
		src: bytes.Clone(content(0, size)), dst: make([]byte, size),
		sends: make([]transport.Request, depth), recvs: make([]transport.Request, depth),
	}
	s.a, s.b = ends.connect(tb)
	if registered {
		s.a.register(tb, s.src)
		s.b.register(tb, s.dst)
	}
	return s
}

func (s *stream) run(tb testing.TB, messages int) {
	clear(s.dst)
	depth := len(s.sends)
	for posted, done := 0, 0; done < messages; {
		for ; posted < messages && posted-done < depth; posted++ {
			i := posted % depth
			s.sends[i], s.recvs[i] = transport.Request{Buf: s.src, Tag: uint64(posted)}, transport.Request{Buf: s.dst}
			s.b.Recv(&s.recvs[i])
			s.a.Send(&s.sends[i])
		}
		for i := done % depth; done < posted && s.sends[i].Done && s.recvs[i].Done; i = done % depth {
			if s.recvs[i].Tag != uint64(done) {
				tb.Fatalf("message %d came in place of %d", s.recvs[i].Tag, done)
			}
			done++
		}
		if done < posted {
			s.poll(tb)
		}
	}
	if !bytes.Equal(s.src, s.dst) {
		tb.Fatal("wrong data")
	}
}

func (s *stream) poll(tb testing.TB) {
	for _, end := range [...]*rank{s.b, s.a} {
		if _, err := end.Poll(); err != nil {
			tb.Fatal(err)
		}
	}
}

// BenchmarkHostCost gives the processor time and the verbs calls that a message
// costs its two ends together. The fake library completes a write at once, and
// the time includes its copy, which a real adapter would make.
func BenchmarkHostCost(b *testing.B) {
	for _, c := range []struct {
		size       int
		registered bool
	}{{8, false}, {4096, false}, {64 << 10, false}, {64 << 10, true}, {1 << 20, false}, {1 << 20, true}} {
		b.Run(fmt.Sprintf("bytes=%d/registered=%v", c.size, c.registered), func(b *testing.B) {
			f := newFabric(b, "NEW", 0)
			s := newStream(b, f.rails(Options{AdaptiveRouting: new(false)}, 1), c.size, 1, c.registered)
			before := f.counts()
			b.SetBytes(int64(c.size))
			b.ReportAllocs()
			b.ResetTimer()
			s.run(b, b.N)
			b.StopTimer()
			after := f.counts()
			each := func(n int) float64 { return float64(n) / float64(b.N) }
			b.ReportMetric(each(after.sends-before.sends), "post_send/op")
			b.ReportMetric(each(after.polls-before.polls), "poll_cq/op")
			b.ReportMetric(each(after.otherCalls-before.otherCalls), "post_recv/op")
			b.ReportMetric(each(after.writes-before.writes), "writes/op")
		})
	}
}

// BenchmarkAdapterBandwidth runs ib_write_bw and weft in turn, on the same two
// ports with messages of 1 MiB, and reports the medians of the rounds. The peer
// gets the better of a short and a long send queue.
func BenchmarkAdapterBandwidth(b *testing.B) {
	const size, depth = 1 << 20, 8
	messages := 5000
	if InGuest() {
		messages = 24
	}
	ends, devices := livePair(b)
	streams := map[string]*stream{"registered": newStream(b, ends, size, depth, true), "staged": newStream(b, ends, size, depth, false)}
	figures := map[string][]float64{}
	for b.Loop() {
		peer := max(perftest(b, devices, size, messages, 2), perftest(b, devices, size, messages, 128))
		figures["ib_write_bw-MB/s"] = append(figures["ib_write_bw-MB/s"], peer)
		for name, s := range streams {
			start := time.Now()
			s.run(b, messages)
			rate := float64(size*messages) / 1e6 / time.Since(start).Seconds()
			figures[name+"-MB/s"] = append(figures[name+"-MB/s"], rate)
			figures[name+"-ratio"] = append(figures[name+"-ratio"], rate/peer)
		}
	}
	for unit, rounds := range figures {
		b.Logf("%s: %.2f", unit, rounds)
		b.ReportMetric(slices.Sorted(slices.Values(rounds))[len(rounds)/2], unit)
	}
}

// perftest returns the average bandwidth of ib_write_bw in MB/s.
func perftest(b *testing.B, devices [2]transport.Device, size, messages, depth int) float64 {
	port := testrank.Port(b)
	command := func(d transport.Device, server ...string) *exec.Cmd {
		args := []string{"-F", "-d", d.Name}
		for flag, value := range map[string]any{"-i": d.Port, "-x": d.Details["gid_index"], "-s": size, "-n": messages, "-t": depth, "-p": port} {
			args = append(args, flag, fmt.Sprint(value))
		}
		return exec.CommandContext(b.Context(), testenv.Program(b, "ib_write_bw"), append(args, server...)...)
	}
	server := command(devices[1])
	must(b, server.Start())
	var out []byte
	var err error
	for range 50 { // until the server listens
		time.Sleep(200 * time.Millisecond)
		if out, err = command(devices[0], "127.0.0.1").CombinedOutput(); err == nil {
			break
		}
	}
	// The row is: bytes, iterations, peak, average in MiB/s, rate.
	row := regexp.MustCompile(fmt.Sprintf(`(?m)^ *%d\s+\d+\s+\S+\s+(\S+)`, size)).FindSubmatch(out)
	if row == nil {
		b.Fatalf("ib_write_bw: %v\n%s", err, out)
	}
	must(b, server.Wait())
	rate, err := strconv.ParseFloat(string(row[1]), 64)
	must(b, err)
	return rate * (1 << 20) / 1e6
}
