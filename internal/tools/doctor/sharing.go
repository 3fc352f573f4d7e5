package doctor

import (
	"context"
	"errors"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/shmem"
)

func (r *Report) checkSharedMemory(ctx context.Context, onlyTransport bool) {
	const check = "shared memory"
	const remedy = "on Linux, let the sandbox call memfd_create and use Unix sockets"
	switch err := tryToShare(ctx); {
	case err != nil && onlyTransport:
		r.add(check, Problem, remedy, "WEFT_TRANSPORT allows nothing else: %v", err)
	case err != nil:
		r.add(check, Warning, remedy, "ranks on this host will use the network: %v", err)
	default:
		r.ok(check, "a segment can be made and shared; the size of /dev/shm does not matter")
	}
}

func tryToShare(ctx context.Context) error {
	const size = 8 << 20
	segment, err := shmem.Create(size)
	if err != nil {
		return err
	}
	defer segment.Close()
	key := secure.NewKey()
	offer, err := shmem.Offer(key, segment)
	if err != nil {
		return err
	}
	defer offer.Close()
	view, err := shmem.Fetch(ctx, key, size)
	if err != nil {
		return err
	}
	defer view.Close()
	segment.Mem[size-1] = 1
	if view.Mem[size-1] != 1 {
		return errors.New("a write to one mapping does not show in the other")
	}
	return nil
}
