package weft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine"
	"github.com/weftccl/weft/internal/sched"
)

const (
	allReduce     = engine.Kind(sched.AllReduce)
	reduceTo      = engine.Kind(sched.Reduce)
	reduceScatter = engine.Kind(sched.ReduceScatter)
	allGather     = engine.Kind(sched.AllGather)
	allToAll      = engine.Kind(sched.AllToAll)
	broadcast     = engine.Kind(sched.Broadcast)
	gather        = engine.Kind(sched.Gather)
	scatter       = engine.Kind(sched.Scatter)
	barrier       = engine.Kind(sched.Barrier)
	allToAllV     = engine.AllToAllV
	send          = engine.Send
	recv          = engine.Recv
)

// args is a call's arguments, with generic code left behind.
type args struct {
	dst, src buffer
	root     int
	elem     elem
	kind     engine.Kind
	op       Op
}

type elem struct {
	kind reduce.Type
	size uint8
}

func elemOf[T Elem]() elem { return elem{typeOf[T](), uint8(unsafe.Sizeof(*new(T)))} }

type buffer struct {
	data unsafe.Pointer
	len  int
}

func bufferOf[T any](s []T) buffer { return buffer{unsafe.Pointer(unsafe.SliceData(s)), len(s)} }

func (c *Comm) do(ctx context.Context, a *args) error {
	var call engine.Call
	if err := c.check(ctx, a, &call); err != nil {
		return fmt.Errorf("weft: %v: %w", a.kind, err)
	}
	if err := c.engine.Do(ctx, &call); err != nil {
		return err
	}
	return nil
}

func (c *Comm) start(ctx context.Context, a *args) *Request {
	var call engine.Call
	if err := c.check(ctx, a, &call); err != nil {
		return &Request{engine.Failed(fmt.Errorf("weft: %v: %w", a.kind, err))}
	}
	return &Request{c.engine.Start(ctx, &call)}
}

var (
	errNoComm    = errors.New("the communicator is nil; get one from Join")
	errNoContext = errors.New("the context is nil; pass context.Background() for none")
)

// usable checks the two arguments that every call has.
func (c *Comm) usable(ctx context.Context) error {
	switch {
	case c.isNil():
		return errNoComm
	case ctx == nil:
		return errNoContext
	}
	return nil
}

// check turns arguments into a call, or says what is wrong with them.
func (c *Comm) check(ctx context.Context, a *args, call *engine.Call) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	rank, n := c.engine.Rank(), c.engine.Size()
	if uint(a.root) >= uint(n) {
		return badRoot(a, n)
	}
	if a.op >= Avg && (a.op > Avg || !a.elem.kind.IsFloat()) {
		return badOp(a)
	}
	call.Signature = engine.Sign(a.kind, a.elem.kind, reduce.Op(a.op), a.root, 0)
	call.Dst, call.Src = a.dst.data, a.src.data

	long, short, blocks := a.dst, a.src, 1
	switch atRoot := rank == a.root; a.kind {
	case allReduce:
	case reduceTo, gather:
		if !atRoot {
			call.Count, call.Dst = a.src.len, nil
			return nil
		}
		if a.kind == gather {
			blocks = n
		}
	case allGather:
		blocks = n
	case scatter, reduceScatter:
		if a.kind == scatter && !atRoot {
			call.Count, call.Src = a.dst.len, nil
			return nil
		}
		long, short, blocks = a.src, a.dst, n
	case allToAll:
		if a.src.len%n != 0 {
			return fmt.Errorf("src has %d elements, which %d ranks cannot share equally", a.src.len, n)
		}
	case allToAllV:
		return checkVectors(a, rank, n)
	default:
		call.Count = a.dst.len
		return nil
	}

	if long.len != short.len*blocks {
		return badLengths(a, blocks)
	}
	if call.Count = short.len; a.kind == allToAll {
		call.Count /= n
	}
	size := uintptr(a.elem.size)
	shortBytes, ahead := uintptr(short.len)*size, uintptr(short.data)-uintptr(long.data)
	if short.len > 0 && (ahead < uintptr(long.len)*size || -ahead < shortBytes) {
		if ahead != uintptr(min(rank, blocks-1))*shortBytes {
			return badOverlap(blocks)
		}
		call.InPlace = true
	}
	return nil
}

func badRoot(a *args, n int) error {
	role := "root"
	if a.kind >= send {
		role = "peer"
	}
	return fmt.Errorf("%s %d is no rank of this communicator; use 0 to %d", role, a.root, n-1)
}

func badOp(a *args) error {
	if a.op == Avg {
		return fmt.Errorf("op Avg needs floats, not %v; use Sum and divide", a.elem.kind)
	}
	return fmt.Errorf("%v is no op; use Sum, Prod, Min, Max or Avg", a.op)
}

func badLengths(a *args, blocks int) error {
	rule := "they must be equally long"
	switch {
	case blocks > 1 && (a.kind == scatter || a.kind == reduceScatter):
		rule = fmt.Sprintf("src must be %d times as long as dst, a block for each rank", blocks)
	case blocks > 1:
		rule = fmt.Sprintf("dst must be %d times as long as src, a block for each rank", blocks)
	}
	return fmt.Errorf("dst has %d elements and src has %d; %s", a.dst.len, a.src.len, rule)
}

func badOverlap(blocks int) error {
	if blocks > 1 {
		return errors.New("dst and src overlap; keep them apart, or make the shorter this rank's own block of the longer")
	}
	return errors.New("dst and src overlap in part; keep them apart, or pass the same slice twice")
}

// extent is the memory of one vector.
type extent struct {
	start, end uintptr
	written    bool
}

var extentPool = sync.Pool{New: func() any { return new([]extent) }}

// checkVectors checks an AllToAllV: nothing may overlap a buffer that is written,
// but for the same rank's source, exactly.
func checkVectors(a *args, rank, n int) error {
	if a.dst.len != n || a.src.len != n {
		return fmt.Errorf("dst has %d slices and src has %d; each must have %d, one for each rank", a.dst.len, a.src.len, n)
	}
	dst, src := unsafe.Slice((*engine.Vector)(a.dst.data), n), unsafe.Slice((*engine.Vector)(a.src.data), n)
	if len(dst[rank]) != len(src[rank]) {
		return fmt.Errorf("this rank sends itself %d elements but expects %d; dst[%d] and src[%d] must be equally long",
			len(src[rank]), len(dst[rank]), rank, rank)
	}
	pooled, _ := extentPool.Get().(*[]extent)
	defer extentPool.Put(pooled)
	extents := (*pooled)[:0]
	extentOf := func(v engine.Vector) extent {
		start := uintptr(unsafe.Pointer(unsafe.SliceData(v)))
		return extent{start: start, end: start + uintptr(len(v))*uintptr(a.elem.size)}
	}
	for i := range n {
		to, from := extentOf(dst[i]), extentOf(src[i])
		if len(src[i]) > 0 && from != to {
			extents = append(extents, from)
		}
		if to.written = true; len(dst[i]) > 0 {
			extents = append(extents, to)
		}
	}
	*pooled = extents
	slices.SortFunc(extents, func(x, y extent) int { return cmp.Compare(x.start, y.start) })
	var usedTo, writtenTo uintptr
	for _, e := range extents {
		if e.start < writtenTo || e.written && e.start < usedTo {
			return errors.New("a slice of dst overlaps another slice; keep them apart, or make dst[i] the same slice as src[i]")
		}
		if usedTo = max(usedTo, e.end); e.written {
			writtenTo = e.end
		}
	}
	return nil
}
