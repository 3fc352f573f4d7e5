package weft_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
)

func TestSubgroupNeedsOnlyItsMembers(t *testing.T) {
	onEveryPath(t, 4, func(ctx context.Context, c *weft.Comm) error {
		for _, ranks := range [][]int{{2, 0}, {1, 2, 3}, {2, 0}, {3}, {0, 2}} {
			if !slices.Contains(ranks, c.Rank()) {
				continue
			}
			sub, err := c.Subgroup(ctx, ranks...)
			if err != nil {
				return err
			}
			defer sub.Close()
			members := make([]int, sub.Size())
			err = weft.AllGather(ctx, sub, members, []int{c.Rank()})
			if err := expect("members", err, members, func(i int) int { return ranks[i] }); err != nil {
				return err
			}
		}
		_, absent := c.Subgroup(ctx, (c.Rank()+1)%4)
		_, twice := c.Subgroup(ctx, c.Rank(), c.Rank())
		_, unknown := c.Subgroup(ctx, c.Rank(), 4)
		return errors.Join(refused(absent, "not listed"), refused(twice, "each once"), refused(unknown, "rank 4"), c.Barrier(ctx))
	})
}

// The ranks differ in an opaque type, which breaks the parent.
func TestSubgroupOfABrokenCommunicator(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) error {
		call := weft.Call{Kind: weft.KindAllGather, Type: weft.TypeOpaque + 7, Dst: make([]byte, 2), Src: []byte{byte(c.Rank())}}
		if err := expect("bytes", c.Do(ctx, &call), call.Dst, func(i int) byte { return byte(i) }); err != nil {
			return err
		}
		if err := refused(c.Do(ctx, &weft.Call{Type: weft.TypeOpaque}), "cannot be reduced"); err != nil {
			return err
		}
		call.Type += weft.Type(c.Rank())
		if err := c.Do(ctx, &call); !errors.As(err, new(*weft.MismatchError)) || !strings.Contains(err.Error(), "opaque(8)") {
			return fmt.Errorf("two opaque types gave %w", err)
		}
		sub, err := c.Subgroup(ctx, 0, 1)
		if err != nil {
			return err
		}
		return errors.Join(sub.Barrier(ctx), sub.Close())
	})
}
