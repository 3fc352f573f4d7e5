package socket

import (
	"context"
	"io"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/shmem"
)

// closeFlags makes vmsplice safe. The receiver reads a spliced piece from the
// sender's own pages, which the caller may reuse once Close returns, and nothing
// can take the piece back. A packet that said so could be late or lost. So each
// end has a word of shared memory, which it sets before Close returns, and which
// the peer reads after each spliced segment.
//
// A connection without these words, nil, copies everything.
type closeFlags struct {
	segment      *shmem.Segment
	mine, theirs *atomic.Uint32
}

const (
	endUnmapped = iota // that end does not read the words, so splice nothing to it
	endOpen
	endClosed
)

const closeFlagsSize = int(unsafe.Sizeof([2]atomic.Uint32{}))

func (c *conn) closeFlagsKey() secure.Key { return secure.Derive(c.key, "close flags") }

// offerCloseFlags runs on the end that listens. The offer stands until it is closed.
func (c *conn) offerCloseFlags() (io.Closer, error) {
	segment, err := shmem.Create(closeFlagsSize)
	if err != nil {
		return nil, err
	}
	c.useCloseFlags(segment)
	return shmem.Offer(c.closeFlagsKey(), segment)
}

func (c *conn) fetchCloseFlags(ctx context.Context) error {
	segment, err := shmem.Fetch(ctx, c.closeFlagsKey(), closeFlagsSize)
	if err == nil {
		c.useCloseFlags(segment)
	}
	return err
}

func (c *conn) useCloseFlags(segment *shmem.Segment) {
	words := (*[2]atomic.Uint32)(unsafe.Pointer(&segment.Mem[0]))
	f := &closeFlags{segment, &words[0], &words[1]}
	if c.dials {
		f.mine, f.theirs = f.theirs, f.mine
	}
	f.mine.Store(endOpen)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flags = f
}

func (f *closeFlags) maySplice() bool { return f != nil && f.theirs.Load() == endOpen }

// peerOpen reports whether what has been read so far is as the peer sent it.
// Add, unlike Load, is also ordered after the kernel's earlier reads.
func (f *closeFlags) peerOpen() bool { return f != nil && f.theirs.Add(0) == endOpen }

func (f *closeFlags) close() {
	if f != nil {
		f.mine.Swap(endClosed) // unlike Store, it is also ordered before later writes
		_ = f.segment.Close()
	}
}
