package weft_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/weftccl/weft"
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
