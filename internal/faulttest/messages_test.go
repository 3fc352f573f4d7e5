package faulttest

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/weftccl/weft"
)

// serveMessages has each rank take the previous one's messages last first, and then
// wait for any. Rank 1 dies instead.
func serveMessages(ctx context.Context, c *weft.Comm) error {
	lengths := []int{0, 3, 5000, 100_000, weft.BufferedBytes, 3 << 20}
	var sends []*weft.Request
	for tag, length := range lengths {
		sends = append(sends, weft.StartSendTagged(ctx, c, slices.Repeat([]byte{byte(tag)}, length), (c.Rank()+1)%c.Size(), tag))
	}
	buf := make([]byte, 4<<20)
	for tag, length := range slices.Backward(lengths) {
		status, err := weft.RecvTagged(ctx, c, buf, weft.AnyRank, tag)
		if err = errors.Join(err, sends[tag].Wait()); err != nil {
			return err
		}
		if status != (weft.Status{Rank: (c.Rank() + c.Size() - 1) % c.Size(), Tag: tag, Count: length}) || !slices.Equal(buf[:length], slices.Repeat([]byte{byte(tag)}, length)) {
			return errWrong
		}
	}
	if err := c.Barrier(ctx); err != nil {
		return err
	}
	if c.Rank() == 1 {
		return syscall.Kill(syscall.Getpid(), syscall.SIGKILL)
	}
	_, err := weft.RecvTagged(ctx, c, buf, weft.AnyRank, weft.AnyTag)
	return err
}

func TestAReceiveFromAnyRankNamesTheDeadOne(t *testing.T) {
	t.Parallel()
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		j := Start(t, Options{Size: 4, Program: "messages", RankEnv: p})
		wantFailure(t, j, j.Except(1), 1, "ended without closing")
	})
}
