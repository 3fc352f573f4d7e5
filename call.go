package weft

import (
	"context"
	"slices"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/engine/exec"
	"github.com/weftccl/weft/internal/sched"
)

// Call describes any call, for a runtime that knows its types only at run time.
// [AllReduce] and the other typed functions fill one in, and document each kind.
// A field that a kind has no use for is ignored.
type Call struct {
	_ struct{} // more fields will come, so literals must name theirs

	Kind Kind
	Type Type
	Op   Op
	Root int // or the peer of a send or a receive
	Tag  int // of a SendTagged or RecvTagged

	// Status, unless it is nil, is written when a RecvTagged succeeds, in a batch too.
	Status *Status

	// Dst is written and Src is read. A Broadcast has only Dst, on the root too.
	Dst, Src []byte

	// In the kinds whose names end in V, DstBlocks or SrcBlocks takes the place of a
	// buffer that has a block for each rank.
	DstBlocks, SrcBlocks [][]byte

	// Scale, from [ScaleBy], multiplies this rank's Src before a Sum of floats or
	// complex numbers. Src is left as it was, and ranks may have different factors.
	Scale Scale

	// Timeout, unless it is 0, takes the place of [Config.Timeout] for this call. It
	// may be longer, as for a barrier behind a checkpoint.
	Timeout time.Duration

	// Stream, from [CUDAStream], says that the buffers are a GPU's, from [DeviceBuffer].
	// The call is then enqueued on that stream, and later work on it sees the result.
	Stream Stream
}

// Scale is a factor for a [Call]'s input. The zero value is none.
type Scale struct {
	factor float64
	set    bool
}

// ScaleBy returns a Scale. The factor may be 0, as for a rank that had no samples.
func ScaleBy(factor float64) Scale { return Scale{factor, true} }

// Kind is a kind of call.
type Kind uint8

// The kinds of call.
const (
	KindAllReduce      = Kind(sched.AllReduce)
	KindReduce         = Kind(sched.Reduce)
	KindReduceScatter  = Kind(sched.ReduceScatter)
	KindAllGather      = Kind(sched.AllGather)
	KindAllToAll       = Kind(sched.AllToAll)
	KindBroadcast      = Kind(sched.Broadcast)
	KindGather         = Kind(sched.Gather)
	KindScatter        = Kind(sched.Scatter)
	KindBarrier        = Kind(sched.Barrier)
	KindAllToAllV      = Kind(exec.AllToAllV)
	KindAllGatherV     = Kind(exec.AllGatherV)
	KindReduceScatterV = Kind(exec.ReduceScatterV)
	KindGatherV        = Kind(exec.GatherV)
	KindScatterV       = Kind(exec.ScatterV)
	KindSend           = Kind(exec.Send)
	KindRecv           = Kind(exec.Recv)
	KindSendTagged     = Kind(exec.SendTagged)
	KindRecvTagged     = Kind(exec.RecvTagged)
)

func (k Kind) String() string { return exec.Kind(k).String() }

// Blocks returns how many blocks of equal length Dst and Src hold in a
// communicator of a size, on the root or on another rank. 0 means unused.
func (k Kind) Blocks(size int, atRoot bool) (dst, src int) {
	if k > KindRecvTagged {
		return 0, 0
	}
	shape := &shapes[k]
	return shape.dst.count(size, atRoot), shape.src.count(size, atRoot)
}

// Lists reports whether DstBlocks and SrcBlocks are used, on the root or on another rank.
func (k Kind) Lists(atRoot bool) (dst, src bool) {
	if int(k) >= len(shapes) {
		return false, false
	}
	return shapes[k].dst.isList(atRoot), shapes[k].src.isList(atRoot)
}

// shapes says which of a Call's fields each kind uses.
var shapes = [...]struct {
	dst, src       blocks
	elem, op, root bool
}{
	KindAllReduce:      {dst: one, src: one, elem: true, op: true},
	KindReduce:         {dst: one | rootOnly, src: one, elem: true, op: true, root: true},
	KindReduceScatter:  {dst: one, src: perRank, elem: true, op: true},
	KindAllGather:      {dst: perRank, src: one, elem: true},
	KindAllToAll:       {dst: perRank, src: perRank, elem: true},
	KindBroadcast:      {dst: one, elem: true, root: true},
	KindGather:         {dst: perRank | rootOnly, src: one, elem: true, root: true},
	KindScatter:        {dst: one, src: perRank | rootOnly, elem: true, root: true},
	KindBarrier:        {},
	KindAllToAllV:      {dst: listed, src: listed, elem: true},
	KindAllGatherV:     {dst: listed, src: one, elem: true},
	KindReduceScatterV: {dst: one, src: listed, elem: true, op: true},
	KindGatherV:        {dst: listed | rootOnly, src: one, elem: true, root: true},
	KindScatterV:       {dst: one, src: listed | rootOnly, elem: true, root: true},
	KindSend:           {src: one, elem: true, root: true},
	KindRecv:           {dst: one, elem: true, root: true},
	KindSendTagged:     {src: one, elem: true, root: true},
	KindRecvTagged:     {dst: one, elem: true, root: true},
}

// blocks says how many blocks a buffer holds.
type blocks uint8

const (
	one blocks = 1 << iota
	perRank
	listed // in the Call's list, and none in its buffer
	rootOnly
)

func (b blocks) isList(atRoot bool) bool { return b&listed != 0 && (atRoot || b&rootOnly == 0) }

func (b blocks) count(size int, atRoot bool) int {
	switch {
	case b&rootOnly != 0 && !atRoot:
		return 0
	case b&perRank != 0:
		return size
	}
	return int(b & one)
}

// Bytes returns the memory of s, for a [Call].
func Bytes[T Value](s []T) []byte {
	return unsafe.Slice((*byte)(address(s)), len(s)*int(unsafe.Sizeof(s[0])))
}

// Do runs a call, and returns when it has ended. One with a Stream returns when it is
// enqueued: ctx bears on it no longer, and [Comm.Err] tells of its failure.
func (c *Comm) Do(ctx context.Context, call *Call) error {
	var checked exec.Call
	if err := c.check(ctx, call, &checked); err != nil {
		return refusal(call, err)
	}
	if call.Stream.set {
		return c.enqueue(ctx, call.Stream, &checked)
	}
	return c.engine.Do(ctx, &checked)
}

// Start begins a call in the background. The Call and its lists of blocks may be
// reused at once, but not the memory that they point to. One with a Stream is enqueued
// when Start returns, and its request ends when the stream has done it.
func (c *Comm) Start(ctx context.Context, call *Call) *Request {
	var checked exec.Call
	if err := c.check(ctx, call, &checked); err != nil {
		return &Request{engine.Failed(refusal(call, err))}
	}
	if call.Stream.set {
		return &Request{c.engine.StartOnStream(ctx, call.Stream.handle, []exec.Call{checked})}
	}
	call.detach(&checked, c.Rank())
	return &Request{c.engine.Start(ctx, &checked)}
}

// detach gives checked its own copy of the call's lists.
func (call *Call) detach(checked *exec.Call, rank int) {
	dst, src := call.Kind.Lists(rank == call.Root)
	if dst {
		checked.Dst = address(slices.Clone(call.DstBlocks))
	}
	if src {
		checked.Src = address(slices.Clone(call.SrcBlocks))
	}
}

func address[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }
