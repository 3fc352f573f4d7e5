//go:build linux && !nodlopen

package ib_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport/ib"
)

func TestGuestFrozenRankIsNamed(t *testing.T) {
	ib.Guest(t, 3)
	run(t, "frozen", 3, 3, "rxe0 rxe1 rxe2", "WEFT_PEER_TIMEOUT=6s")
}

// frozenJob stops rank 1 in the midst of the traffic. Its adapter still answers,
// and when it wakes it holds grants for buffers that the others have taken back.
func frozenJob(ctx context.Context, c *weft.Comm) error {
	dst, src := make([]int64, 30_000), make([]int64, 30_000)
	pin, err := weft.Register(c, dst)
	if err != nil {
		return err
	}
	defer pin.Close()
	pid := []int64{int64(os.Getpid())}
	if err := errors.Join(weft.Broadcast(ctx, c, pid, 1), checkedAllReduce(ctx, c, dst, src)); err != nil {
		return err
	}
	frozenPID := int(pid[0])
	if c.Rank() == 1 {
		time.AfterFunc(100*time.Millisecond, func() { _ = syscall.Kill(frozenPID, syscall.SIGSTOP) })
	}
	for err == nil {
		err = checkedAllReduce(ctx, c, dst, src)
	}
	if frozen, ok := errors.AsType[*weft.RankError](err); !ok || frozen.Rank != 1 {
		return fmt.Errorf("rank 1 froze, but: %w", err)
	}
	if c.Rank() == 1 {
		return nil
	}
	clear(dst)
	survivors, err := c.Shrink(ctx)
	if err != nil {
		return err
	}
	defer survivors.Close()
	for syscall.Kill(frozenPID, syscall.SIGCONT) == nil && ctx.Err() == nil { // until it has exited
		time.Sleep(50 * time.Millisecond)
	}
	if slices.ContainsFunc(dst, func(v int64) bool { return v != 0 }) {
		return errors.New("the buffer was written after its call had returned")
	}
	return checkedAllReduce(ctx, survivors, dst, src)
}

const rendezvousHost = "10.77.0.1" // rail0's address

func TestGuestJobOutlivesItsRendezvousRail(t *testing.T) {
	ib.Guest(t, 4)
	ib.RestoreRail(t, 0)
	// Where a handshake takes longer than an address's head start, any may win the dial.
	for range 12 {
		stdout, warnings, err := testrank.Spawn(t, 2, "rendezvous", "WEFT_TEST_PORTS=rxe0,rxe1 rxe2,rxe3", "WEFT_TEST_ADDR="+rendezvousHost+":29500")
		if strings.Contains(stdout, errOtherRail.Error()) {
			continue
		}
		if strings.Count(stdout, "outcome: <nil>") != 2 || !strings.Contains(warnings, `using="rxe1 to rxe3"`) {
			t.Errorf("%v, or no move to the other rail in:\n%s%s", err, stdout, warnings)
		}
		return
	}
	t.Error(errOtherRail)
}

var errOtherRail = errors.New("the control connection is not on the rendezvous rail")

// rendezvousJob takes away the rail that carries both data and the side stream
// over which a new path is agreed. The guest delivers TCP to its own addresses
// even on a link that is down, so the address goes too.
func rendezvousJob(ctx context.Context, c *weft.Comm) error {
	dst, src := make([]int64, 30_000), make([]int64, 30_000)
	if err := checkedAllReduce(ctx, c, dst, src); err != nil {
		return err
	}
	if c.Rank() == 0 {
		if connections, err := ib.Script("ss -Htn state established dst " + rendezvousHost); connections == "" {
			return cmp.Or(err, errOtherRail)
		}
		if _, err := ib.Script("ip address flush dev rail0; ip link set rail0 down"); err != nil {
			return err
		}
	}
	before := sentOverRDMA(c.Stats())
	for range 5 {
		if err := checkedAllReduce(ctx, c, dst, src); err != nil {
			return err
		}
	}
	if sent := sentOverRDMA(c.Stats()) - before; sent < uint64(4*8*len(src)) {
		return fmt.Errorf("only %d bytes went over RDMA after the loss", sent)
	}
	return nil
}
