package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/fpmode"
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/host/cacheline"
)

// The limit of an allreduce in shared memory is a loop with nothing but the sums, and the
// transfers between cores that private buffers need. It checks no tags and handles no
// failure. It runs in a few variants, and the fastest counts.

const (
	barePart     = 128 << 10 // of a tile, for each thread
	bareExchange = 4 << 10   // the most that is tried in one step
	line         = 64
)

// A variant is how a bare allreduce moves its data.
type variant struct {
	exchange bool // each thread publishes all, and sums all; otherwise they form a ring
	hint     bool // an exchange claims its next slot; a ring reads its sums with CopyOnce
	stream   bool // the output bypasses the cache
}

type bare struct {
	variant
	size    int
	rewrite bool
	threads []*bareThread
	shared  [2][]byte // tiles take turns
}

type bareThread struct {
	*bare
	rank    int
	in, out []byte
	tiles   uint64
	sum     reduce.Kernel
	mode    fpmode.Early
	sources []unsafe.Pointer
	_       [2 * line]byte
	flag    atomic.Uint64
	_       [2 * line]byte
}

// bareAllReduce returns the microseconds of a call. Each rank is a thread, and needs a core.
func bareAllReduce(ranks, size int, rewrite bool, loop time.Duration) (fastest float64, err error) {
	b := &bare{size: size, rewrite: rewrite}
	for i := range b.shared {
		b.shared[i] = aligned(ranks * barePart)
	}
	for rank := range ranks {
		t := &bareThread{bare: b, rank: rank, in: aligned(size), out: aligned(size)}
		t.sources = make([]unsafe.Pointer, ranks, ranks+32) // the capacity keeps threads off one cache line
		t.sum, _ = reduce.For(reduce.Float32, reduce.Sum).Using(&t.mode)
		b.threads = append(b.threads, t)
	}
	variants := []variant{{}, {hint: true}, {stream: true}}
	switch {
	case size <= bareExchange:
		variants = []variant{{exchange: true}, {exchange: true, hint: true}}
	case size >= int(16*mib):
		variants = variants[2:]
	}
	fastest = math.Inf(1)
	for _, b.variant = range variants {
		fastest = min(fastest, b.time(loop/time.Duration(len(variants))))
		for _, t := range b.threads {
			if want := floats(float32(ranks)); bytes.Count(t.out, want[:4]) != size/4 {
				return 0, fmt.Errorf("the bare allreduce of %d bytes got a wrong sum with %+v", size, b.variant)
			}
			clear(t.out)
		}
	}
	return fastest, nil
}

func aligned(size int) []byte { return make([]byte, size+32<<10)[:size] } // Go gives so much whole pages

// floats returns a page that repeats value.
func floats(value float32) []byte {
	return bytes.Repeat(binary.NativeEndian.AppendUint32(nil, math.Float32bits(value)), 1024)
}

// time returns the slowest thread's microseconds a call.
func (b *bare) time(loop time.Duration) float64 {
	took := make([]time.Duration, len(b.threads))
	for calls := 1; ; calls *= 2 {
		var threads sync.WaitGroup
		for _, t := range b.threads {
			threads.Go(func() { took[t.rank] = t.repeat(calls) })
		}
		threads.Wait()
		if slowest := slices.Max(took); slowest >= loop/2 || b.rewrite && calls >= 1024 {
			return slowest.Seconds() * 1e6 / float64(calls)
		}
	}
}

func (t *bareThread) repeat(calls int) (took time.Duration) {
	ones, batch := floats(1), calls
	if t.rewrite {
		batch = 1
	}
	for done := -batch; done < calls; done += batch { // the first batch warms up
		for at := 0; at < t.size && (t.rewrite || done < 0); {
			at += copy(t.in[at:], ones)
		}
		t.tiles++
		t.post(0)
		for rank := range t.threads {
			t.await(rank, 0)
		}
		start := time.Now()
		for range batch {
			t.allReduce()
		}
		if done >= 0 {
			took += time.Since(start)
		}
	}
	return took
}

func (t *bareThread) post(step int) { cacheline.Publish(&t.flag, t.tiles<<16+uint64(step)) }

func (t *bareThread) await(rank, step int) { spin(&t.threads[rank].flag, t.tiles<<16+uint64(step)) }

func spin(word *atomic.Uint64, level uint64) {
	for !cacheline.Spin(word, level, 10_000) {
		runtime.Gosched() // assembly cannot be preempted
	}
	word.Load() // the race detector cannot see the assembly's
}

func (t *bareThread) allReduce() {
	if t.exchange {
		t.tiles++
		t.exchangeAll()
		return
	}
	for at, tile := 0, len(t.threads)*barePart; at < t.size; at += tile {
		t.tiles++
		t.ring(at, min(tile, t.size-at))
	}
}

// exchangeAll keeps each flag in the line that its data starts in.
func (t *bareThread) exchangeAll() {
	const stride, flagBytes = bareExchange + 2*line, 8
	slot := func(tile uint64, rank int) unsafe.Pointer {
		return unsafe.Pointer(&t.shared[0][(3*rank+int(tile%3))*stride])
	}
	own := slot(t.tiles, t.rank)
	copy(unsafe.Slice((*byte)(unsafe.Add(own, flagBytes)), t.size), t.in)
	cacheline.Publish((*atomic.Uint64)(own), t.tiles)
	t.mode.Begin()
	for rank := range t.threads {
		t.sources[rank] = unsafe.Pointer(&t.in[0])
		if rank != t.rank {
			spin((*atomic.Uint64)(slot(t.tiles, rank)), t.tiles)
			t.sources[rank] = unsafe.Add(slot(t.tiles, rank), flagBytes)
		}
	}
	if t.hint {
		cacheline.Claim(slot(t.tiles+1, t.rank), flagBytes+t.size)
	}
	t.sum.Fold(unsafe.Pointer(&t.out[0]), nil, t.sources, t.size, false)
}

func (t *bareThread) ring(at, tile int) {
	n := len(t.threads)
	part := ((tile+n-1)/n + line - 1) &^ (line - 1)
	for step := range 2*n - 1 {
		owner := (t.rank + 2*n - 1 - step) % n
		from := min(owner*part, tile-1)
		bytes := max(0, min(part, tile-owner*part))
		block := unsafe.Pointer(&t.shared[t.tiles%2][from])
		in, out := unsafe.Pointer(&t.in[at+from]), unsafe.Pointer(&t.out[at+from])
		if step >= n {
			t.await(owner, n)
		} else if step > 0 {
			t.await((t.rank+n-1)%n, step)
		}
		switch {
		case step == 0:
			copy(unsafe.Slice((*byte)(block), bytes), unsafe.Slice((*byte)(in), bytes))
		case step < n-1:
			t.sum.Pair(block, block, in, bytes)
		case step == n-1:
			t.sum.Tee(block, out, block, in, bytes, t.stream)
		case t.hint:
			reduce.CopyOnce(out, block, bytes)
		default:
			reduce.CopyTee(out, nil, block, bytes, t.stream)
		}
		if step < n {
			t.post(step + 1)
		}
	}
}
