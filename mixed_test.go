package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// mixer is one rank's state in a random series of calls.
type mixer struct {
	c       *weft.Comm
	common  *rand.Rand // draws what all the ranks must agree on
	own     *rand.Rand
	step    int
	pending []func() error // each waits for a call and checks it
}

// mixedShape is what all the ranks agree on in one call.
type mixedShape struct{ kind, count, root, elem int }

func (m *mixer) draw() mixedShape {
	limit := []int{2, 40, 40, 700, 700, 20_000, 20_000, 330_000}[m.common.IntN(8)]
	return mixedShape{m.common.IntN(12), m.common.IntN(limit), m.common.IntN(m.c.Size()), m.common.IntN(3)}
}

func (m *mixer) settle() error {
	m.own.Shuffle(len(m.pending), func(i, j int) { m.pending[i], m.pending[j] = m.pending[j], m.pending[i] })
	var err error
	for _, check := range m.pending {
		err = errors.Join(err, check())
	}
	m.pending = nil
	return err
}

func mixedCall[T uint8 | float32 | int64](ctx context.Context, m *mixer, s mixedShape) error {
	c, step := m.c, m.step
	n, rank := c.Size(), c.Rank()
	count, root := s.count, s.root
	inPlace, background := m.own.IntN(2) == 0, m.own.IntN(3) == 0
	shared := m.common.IntN(2) == 0
	if s.kind > 3 {
		count /= n
	}
	value := func(rank, i int) T { return T((rank*31 + i*7 + i>>9 + step) % 251) }
	sum := func(i int) (total T) {
		for r := range n {
			total += value(r, i)
		}
		return total
	}
	var failed error
	var frees []func() error
	input := func(length int) []T {
		buf := make([]T, length)
		if shared {
			mem, free, err := weft.Alloc[T](c, length+1)
			failed = errors.Join(failed, err)
			if err == nil {
				buf, frees = mem[1:], append(frees, free.Close)
			}
		}
		for i := range buf {
			buf[i] = value(rank, i)
		}
		return buf
	}
	// buffers returns a dst and a src of so many blocks.
	buffers := func(dstBlocks, srcBlocks int) (dst, src []T) {
		dst, src = input(dstBlocks*count), input(srcBlocks*count)
		switch {
		case inPlace && dstBlocks > srcBlocks:
			copy(dst[rank*count:], src)
			return dst, dst[rank*count:][:count]
		case inPlace && dstBlocks < srcBlocks:
			return src[rank*count:][:count], src
		case inPlace:
			return src, src
		}
		clear(dst)
		return dst, src
	}

	var (
		dst, src []T
		want     func(i int) T
		do       func() error
		start    func() *weft.Request
	)
	switch s.kind {
	case 0, 1:
		dst, src = buffers(1, 1)
		want = sum
		do = func() error { return weft.AllReduce(ctx, c, dst, src, weft.Sum) }
		start = func() *weft.Request { return weft.StartAllReduce(ctx, c, dst, src, weft.Sum) }
	case 2:
		dst, src = buffers(1, 1)
		want = sum
		if rank != root {
			dst = nil
		}
		do = func() error { return weft.Reduce(ctx, c, dst, src, weft.Sum, root) }
		start = func() *weft.Request { return weft.StartReduce(ctx, c, dst, src, weft.Sum, root) }
	case 3:
		dst, want = input(count), func(i int) T { return value(root, i) }
		do = func() error { return weft.Broadcast(ctx, c, dst, root) }
		start = func() *weft.Request { return weft.StartBroadcast(ctx, c, dst, root) }
	case 4:
		dst, src = buffers(1, n)
		want = func(i int) T { return sum(rank*count + i) }
		do = func() error { return weft.ReduceScatter(ctx, c, dst, src, weft.Sum) }
		start = func() *weft.Request { return weft.StartReduceScatter(ctx, c, dst, src, weft.Sum) }
	case 5:
		dst, src = buffers(n, 1)
		want = func(i int) T { return value(i/count, i%count) }
		do = func() error { return weft.AllGather(ctx, c, dst, src) }
		start = func() *weft.Request { return weft.StartAllGather(ctx, c, dst, src) }
	case 6:
		dst, src = buffers(n, 1)
		want = func(i int) T { return value(i/count, i%count) }
		if rank != root {
			dst = nil
		}
		do = func() error { return weft.Gather(ctx, c, dst, src, root) }
		start = func() *weft.Request { return weft.StartGather(ctx, c, dst, src, root) }
	case 7:
		dst, src = buffers(1, n)
		want = func(i int) T { return value(root, rank*count+i) }
		do = func() error { return weft.Scatter(ctx, c, dst, src, root) }
		start = func() *weft.Request { return weft.StartScatter(ctx, c, dst, src, root) }
	case 8:
		dst, src = buffers(n, n)
		want = func(i int) T { return value(i/count, rank*count+i%count) }
		do = func() error { return weft.AllToAll(ctx, c, dst, src) }
		start = func() *weft.Request { return weft.StartAllToAll(ctx, c, dst, src) }
	case 9:
		count++
		dst, src = buffers(n, n)
		to, from := slices.Collect(slices.Chunk(dst, count)), slices.Collect(slices.Chunk(src, count))
		want = func(i int) T { return value(i/count, rank*count+i%count) }
		do = func() error { return weft.AllToAllV(ctx, c, to, from) }
		start = func() *weft.Request { return weft.StartAllToAllV(ctx, c, to, from) }
	case 10:
		dst, want = input(count), func(i int) T { return value((rank+n-root)%n, i) }
		sent := filled(count, func(i int) T { return value(rank, i) })
		m.pending = append(m.pending, weft.StartSend(ctx, c, sent, (rank+root)%n).Wait)
		do = func() error { return weft.Recv(ctx, c, dst, (rank+n-root)%n) }
		start = func() *weft.Request { return weft.StartRecv(ctx, c, dst, (rank+n-root)%n) }
	default:
		do = func() error { return c.Barrier(ctx) }
		start = func() *weft.Request { return weft.StartBarrier(ctx, c) }
	}

	what := fmt.Sprintf("step %d, %+v, in place %v, background %v, shared %v", step, s, inPlace, background, shared)
	check := func(err error) error {
		err = expect(what, errors.Join(failed, err), dst, want)
		if err == nil && !inPlace {
			err = expect(what+", src", nil, src, func(i int) T { return value(rank, i) })
		}
		for _, free := range frees {
			err = errors.Join(err, free())
		}
		return err
	}
	if !background {
		return check(do())
	}
	request := start()
	m.pending = append(m.pending, func() error { return check(request.Wait()) })
	return nil
}

// mix runs a seeded series of calls, in which a shape often repeats or returns.
func mix(seed uint64, steps int) testjob.Body {
	return func(ctx context.Context, c *weft.Comm) error {
		m := &mixer{c: c, common: rand.New(rand.NewPCG(seed, 0)), own: rand.New(rand.NewPCG(seed, uint64(c.Rank()+1)))}
		calls := []func(context.Context, *mixer, mixedShape) error{mixedCall[uint8], mixedCall[float32], mixedCall[int64]}
		shape, before := m.draw(), m.draw()
		for m.step = range steps {
			switch m.common.IntN(4) {
			case 0:
				shape, before = before, shape
			case 1, 2:
				shape, before = m.draw(), shape
			}
			err := calls[shape.elem](ctx, m, shape)
			if err == nil && m.own.IntN(6) == 0 {
				err = m.settle()
			}
			if err != nil {
				return fmt.Errorf("seed %d: %w", seed, err)
			}
		}
		return m.settle()
	}
}

// No call may be upset by what earlier calls of other shapes left behind.
func TestMixedCalls(t *testing.T) {
	steps := 150
	if testing.Short() {
		steps = 30
	}
	for _, n := range []int{2, 5} {
		t.Run(fmt.Sprint(n), func(t *testing.T) { onEveryPath(t, n, mix(uint64(n), steps)) })
	}
}
