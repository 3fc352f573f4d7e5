package hostshm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// regions gives each local rank a view of its own, at another address.
func regions(t *testing.T, ranks int) []*Region {
	g := Geometry{Ranks: ranks, Slots: 11, SlotBytes: 48, Stagings: 5, LockstepStagings: 2, StagingBytes: 64 * ranks}
	key := secure.NewKey()
	first, err := shmem.Create(g.Size())
	if err != nil {
		t.Fatal(err)
	}
	defer first.Close()
	offer, err := shmem.Offer(key, first)
	if err != nil {
		t.Fatal(err)
	}
	defer offer.Close()
	var all []*Region
	for rank := range ranks {
		segment, err := shmem.Fetch(t.Context(), key, g.Size())
		waker, wakerErr := shmem.NewWaker(key, rank)
		if err := errors.Join(err, wakerErr); err != nil {
			t.Fatal(err)
		}
		all = append(all, New(g, rank, segment, waker))
		t.Cleanup(func() { _ = all[rank].Close() })
	}
	return all
}

// Ranks go through a seeded series of epochs, each at its own pace. In lockstep all
// write; otherwise a root does, and runs ahead. No reader may see another epoch's data.
func TestNothingIsReusedBeforeItIsRead(t *testing.T) {
	const ranks, epochs = 3, 20_000
	all := regions(t, ranks)
	testrank.Each(ranks, func(me int) {
		r := all[me]
		script, pace := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, uint64(me)))
		words := func(e *Epoch, rank int, staged bool) []uint64 {
			if staged {
				return unsafe.Slice((*uint64)(unsafe.Add(e.Staging, rank*r.ShareStride)), 8)
			}
			return unsafe.Slice((*uint64)(unsafe.Add(unsafe.Pointer(r.Slot(e, rank)), SlotHeader)), 6)
		}
		for i := range uint64(epochs) {
			lockstep, staged := script.IntN(40) == 0 || i/500%4 == 0, script.IntN(8) == 0
			root := int(i / 100 % ranks)
			var e Epoch
			if after := r.Begin(&e, lockstep, staged); after != 0 {
				for rank := range ranks {
					for r.Finished(rank).Load() < after {
						runtime.Gosched()
					}
				}
				r.AllFinished(after)
			}
			if lockstep || me == root {
				for k := range words(&e, me, staged) {
					words(&e, me, staged)[k] = i
				}
				r.Post(&e, 1, i)
				r.PrefetchSlot(lockstep, 48)
			}
			for rank := range ranks {
				if !lockstep && rank != root {
					continue
				}
				for r.Slot(&e, rank).Flag.Load() < e.FlagValue(1) || pace.IntN(16) == 0 {
					runtime.Gosched()
				}
				got := append([]uint64{r.Slot(&e, rank).Tag}, words(&e, rank, staged)...)
				if (slices.Min(got) != i || slices.Max(got) != i) && !t.Failed() {
					t.Errorf("epoch %d: rank %d read %v from rank %d", i, me, got, rank)
				}
			}
			r.End(&e, lockstep)
		}
	})
}

func TestOnlyTheAwaitedRankWakesASleeper(t *testing.T) {
	all := regions(t, 3)
	fd, sure := all[0].RequestWake(1)
	woken := func(poster int) bool {
		var e Epoch
		all[poster].Begin(&e, true, false)
		all[poster].Post(&e, 1, 0)
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n == 1
	}
	_, sureAgain := all[0].RequestWake(1)
	got := fmt.Sprint(sure, sureAgain, woken(2), woken(1))
	all[0].RequestWake(1)
	all[0].CancelWake()
	got += fmt.Sprint(" ", woken(1))
	if got != "false true false true false" {
		t.Errorf("sure at first, sure again, woken by another, by the awaited, after cancelling: %s", got)
	}
}

func TestArena(t *testing.T) {
	all := regions(t, 2)
	own, peer := all[0].Arena, all[1].Arena
	buffer, err := own.Alloc(100)
	if err != nil {
		t.Fatal(err)
	}
	defer buffer.Close()
	at := own.Locate(unsafe.Pointer(&buffer.Mem[10]), 90)
	mapped, err := peer.Map(at, 90)
	if err != nil {
		t.Fatal(err)
	}
	*(*byte)(mapped) = 1
	err = own.Detach(at, 90)
	*(*byte)(mapped) = 2
	if err != nil || buffer.Mem[10] != 1 {
		t.Errorf("after Detach: %v, and the peer's write of %d shows", err, buffer.Mem[10])
	}
	for _, bad := range []Location{{}, {at.Extent, -1}, {at.Extent, at.Bytes}, {Extent{at.Offset, 1 << 40}, 0}} {
		if _, err := peer.Map(bad, 1); err == nil {
			t.Errorf("%+v was mapped", bad)
		}
	}
}
