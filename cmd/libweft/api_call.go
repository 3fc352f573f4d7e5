package main

// #include "api.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/weftccl/weft"
)

// A call is one transfer, as C described it.
type call struct {
	verb     C.enum_weft_verb
	dst, src unsafe.Pointer
	count    C.size_t
	op       weft.Op
	peer     int // or root
	mode     C.weft_mode
}

var (
	ops = [...]weft.Op{C.WEFT_SUM: weft.Sum, C.WEFT_PROD: weft.Prod, C.WEFT_MIN: weft.Min, C.WEFT_MAX: weft.Max, C.WEFT_AVG: weft.Avg}

	callers = [...]func(context.Context, *weft.Comm, call) (*weft.Request, error){
		C.WEFT_INT8: issue[int8], C.WEFT_UINT8: issue[uint8],
		C.WEFT_INT16: issue[int16], C.WEFT_UINT16: issue[uint16],
		C.WEFT_INT32: issue[int32], C.WEFT_UINT32: issue[uint32],
		C.WEFT_INT64: issue[int64], C.WEFT_UINT64: issue[uint64],
		C.WEFT_FLOAT16: issue[weft.Float16], C.WEFT_BFLOAT16: issue[weft.BFloat16],
		C.WEFT_FLOAT32: issue[float32], C.WEFT_FLOAT64: issue[float64],
	}
)

//export weftCall
func weftCall(handle C.weft_comm, verb C.enum_weft_verb, dst, src unsafe.Pointer, count C.size_t,
	elem C.weft_type, op C.weft_op, peer C.int, mode C.weft_mode,
) C.weft_result {
	c, err := lookUp[*comm](handle, "communicator")
	switch {
	case err != nil:
	case int(elem) >= len(callers):
		err = badArgument("%d is not a weft_type", int32(elem))
	case int(op) >= len(ops):
		err = badArgument("%d is not a weft_op", int32(op))
	default:
		err = checkMode(mode)
	}
	if err == nil && verb != C.VERB_SEND && verb != C.VERB_RECV {
		err = c.checkOrder()
	}
	if err != nil {
		return outcome(err)
	}
	started, err := callers[elem](context.Background(), c.Comm, call{verb, dst, src, count, ops[op], int(peer), mode})
	if started == nil {
		return outcome(err)
	}
	return newHandle(&request{done: started.Done(), wait: started.Wait, cancel: func() { c.Abort(errCancelled) }})
}

// issue makes a call. It returns a request unless the call is over.
func issue[T weft.Elem](ctx context.Context, c *weft.Comm, k call) (*weft.Request, error) {
	if k.verb == C.VERB_ALL_TO_ALL_V {
		return issueAllToAllV[T](ctx, c, k)
	}
	var args buffers[T]
	dstBlocks, srcBlocks := k.blocks(c)
	dst, src := args.slice("the output", k.dst, k.count, dstBlocks), args.slice("the input", k.src, k.count, srcBlocks)
	if args.err != nil {
		return nil, args.err
	}
	start := k.mode == C.WEFT_START
	switch k.verb {
	case C.VERB_ALL_REDUCE:
		if start {
			return weft.StartAllReduce(ctx, c, dst, src, k.op), nil
		}
		return nil, weft.AllReduce(ctx, c, dst, src, k.op)
	case C.VERB_REDUCE_SCATTER:
		if start {
			return weft.StartReduceScatter(ctx, c, dst, src, k.op), nil
		}
		return nil, weft.ReduceScatter(ctx, c, dst, src, k.op)
	case C.VERB_REDUCE:
		if start {
			return weft.StartReduce(ctx, c, dst, src, k.op, k.peer), nil
		}
		return nil, weft.Reduce(ctx, c, dst, src, k.op, k.peer)
	case C.VERB_ALL_GATHER:
		if start {
			return weft.StartAllGather(ctx, c, dst, src), nil
		}
		return nil, weft.AllGather(ctx, c, dst, src)
	case C.VERB_ALL_TO_ALL:
		if start {
			return weft.StartAllToAll(ctx, c, dst, src), nil
		}
		return nil, weft.AllToAll(ctx, c, dst, src)
	case C.VERB_GATHER:
		if start {
			return weft.StartGather(ctx, c, dst, src, k.peer), nil
		}
		return nil, weft.Gather(ctx, c, dst, src, k.peer)
	case C.VERB_SCATTER:
		if start {
			return weft.StartScatter(ctx, c, dst, src, k.peer), nil
		}
		return nil, weft.Scatter(ctx, c, dst, src, k.peer)
	case C.VERB_BROADCAST:
		if start {
			return weft.StartBroadcast(ctx, c, dst, k.peer), nil
		}
		return nil, weft.Broadcast(ctx, c, dst, k.peer)
	case C.VERB_SEND:
		if start {
			return weft.StartSend(ctx, c, src, k.peer), nil
		}
		return nil, weft.Send(ctx, c, src, k.peer)
	case C.VERB_RECV:
		if start {
			return weft.StartRecv(ctx, c, dst, k.peer), nil
		}
		return nil, weft.Recv(ctx, c, dst, k.peer)
	}
	if start {
		return weft.StartBarrier(ctx, c), nil
	}
	return nil, c.Barrier(ctx)
}

func issueAllToAllV[T weft.Elem](ctx context.Context, c *weft.Comm, k call) (*weft.Request, error) {
	var args buffers[T]
	dst, src := args.list("the output", k.dst, c.Size()), args.list("the input", k.src, c.Size())
	switch {
	case args.err != nil:
		return nil, args.err
	case k.mode == C.WEFT_BLOCK:
		return nil, weft.AllToAllV(ctx, c, dst, src)
	}
	return weft.StartAllToAllV(ctx, c, dst, src), nil
}

// blocks returns how many times count each buffer holds on this rank.
func (k call) blocks(c *weft.Comm) (dst, src int) {
	all, atRoot := c.Size(), 0
	if k.peer == c.Rank() {
		atRoot = 1
	}
	switch k.verb {
	case C.VERB_ALL_REDUCE:
		return 1, 1
	case C.VERB_REDUCE_SCATTER:
		return 1, all
	case C.VERB_REDUCE:
		return atRoot, 1
	case C.VERB_ALL_GATHER:
		return all, 1
	case C.VERB_ALL_TO_ALL:
		return all, all
	case C.VERB_GATHER:
		return atRoot * all, 1
	case C.VERB_SCATTER:
		return 1, atRoot * all
	case C.VERB_BROADCAST, C.VERB_RECV:
		return 1, 0
	case C.VERB_SEND:
		return 0, 1
	}
	return 0, 0
}

// buffers turns C's pointers into slices, and keeps an error if one is bad.
type buffers[T any] struct{ err error }

// maxBuffer is more bytes than an address space holds.
const maxBuffer = 1 << 48

func (b *buffers[T]) slice(name string, p unsafe.Pointer, count C.size_t, blocks int) []T {
	var zero T
	switch {
	case count == 0 || blocks == 0:
	case uintptr(count) > maxBuffer/unsafe.Sizeof(zero)/uintptr(blocks):
		b.err = badArgument("%s cannot hold %d elements; is the count negative?", name, count)
	case p == nil:
		b.err = badArgument("%s is NULL, but the count is %d", name, count)
	default:
		return unsafe.Slice((*T)(p), int(count)*blocks)
	}
	return nil
}

// list converts an array of weft_block.
func (b *buffers[T]) list(name string, p unsafe.Pointer, ranks int) [][]T {
	if p == nil {
		b.err = badArgument("%s list is NULL", name)
		return nil
	}
	blocks, list := unsafe.Slice((*C.weft_block)(p), ranks), make([][]T, ranks)
	for i := range blocks {
		if block := &blocks[i]; block.count > 0 { // otherwise data may be no address; see for_go
			list[i] = b.slice(name, block.data, block.count, 1)
		}
	}
	return list
}
