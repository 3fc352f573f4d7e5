package main

// #include "api.h"
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"unsafe"

	"github.com/weftccl/weft"
)

// weftBatch makes every transfer.
//
//export weftBatch
func weftBatch(handle C.weft_comm, list unsafe.Pointer, count C.size_t, mode C.weft_mode) C.weft_result {
	c, err := lookUp[*comm](handle, "communicator")
	if err == nil {
		args := buffers{elemSize: C.sizeof_weft_call}
		args.bytes("the list of calls", list, count, 1)
		err = cmp.Or(args.err, checkMode(mode))
	}
	if err != nil {
		return outcome(err)
	}
	given := unsafe.Slice((*C.weft_call)(list), count)
	ctx := context.Background()
	if count == 1 {
		var call weft.Call
		if err := c.convert(&call, &given[0]); err != nil {
			return outcome(err)
		}
		if mode == C.WEFT_BLOCK {
			return outcome(c.Do(ctx, &call))
		}
		ctx, cancel := c.cancellable(given)
		return started(c.Start(ctx, &call), cancel, given)
	}
	calls := make([]weft.Call, count)
	for i := range calls {
		if err := c.convert(&calls[i], &given[i]); err != nil {
			return outcome(fmt.Errorf("call %d of the batch: %w", i, err))
		}
	}
	if mode == C.WEFT_BLOCK {
		return outcome(c.DoBatch(ctx, calls))
	}
	ctx, cancel := c.cancellable(given)
	return started(c.StartBatch(ctx, calls), cancel, given)
}

// cancellable returns the context to start calls in, and what weft_cancel does to them.
func (c *comm) cancellable(calls []C.weft_call) (context.Context, func()) {
	for i := range calls {
		if kind := calls[i].kind; kind != C.WEFT_RECV && kind != C.WEFT_RECV_TAGGED {
			return context.Background(), func() { c.Abort(errCancelled) }
		}
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	return ctx, func() { cancel(errCancelled) }
}

func started(r *weft.Request, cancel func(), calls []C.weft_call) C.weft_result {
	collective := len(calls) > 0 && calls[0].kind < C.WEFT_SEND && calls[0].memory == C.WEFT_HOST_MEMORY
	return newHandle(&request{done: r.Done(), wait: r.Wait, transfer: r, cancel: cancel, collective: collective})
}

// convert fills in a call from C's, whose kinds, types and ops have the values of Go's.
func (c *comm) convert(call *weft.Call, from *C.weft_call) error {
	switch {
	case from.kind > C.WEFT_RECV_TAGGED:
		return badArgument("%d is not a weft_kind", int32(from.kind))
	case from._type > math.MaxUint8 || weft.Type(from._type).Size() == 0:
		return badArgument("%d is not a weft_type", int32(from._type))
	case from.op > C.WEFT_XOR:
		return badArgument("%d is not a weft_op", int32(from.op))
	case !(from.timeout >= 0): // or NaN
		return badArgument("the timeout is %v; pass a positive one, or 0 for the communicator's", from.timeout)
	case from.memory != C.WEFT_HOST_MEMORY && from.memory != C.WEFT_CUDA_MEMORY:
		return badArgument("%d is not a weft_memory_kind", from.memory)
	case from.memory == C.WEFT_HOST_MEMORY && streamOf(from) != 0:
		return badArgument("a call on host memory has a stream; set its memory to WEFT_CUDA_MEMORY, or its stream to NULL")
	case from.reserved != C.weft_call{}.reserved:
		return badArgument("a call's reserved fields are not 0; clear the struct first, or use a later library")
	case from.kind < C.WEFT_SEND:
		if err := c.checkOrder(); err != nil {
			return err
		}
	}
	*call = weft.Call{
		Kind: weft.Kind(from.kind), Type: weft.Type(from._type), Op: weft.Op(from.op), Root: int(from.root),
		Timeout: duration(float64(from.timeout)), Tag: int(from.tag),
		Status: (*weft.Status)(address((*unsafe.Pointer)(unsafe.Pointer(&from.status)))), // the two have one layout
	}
	if from.memory == C.WEFT_CUDA_MEMORY {
		call.Stream = weft.CUDAStream(streamOf(from))
	}
	if from.scale != nil {
		call.Scale = weft.ScaleBy(float64(*from.scale))
	}
	args := buffers{elemSize: call.Type.Size()}
	dst, src := address(&from.dst), address(&from.src)
	dstBlocks, srcBlocks := call.Kind.Blocks(c.Size(), call.Root == c.Rank())
	call.Dst, call.Src = args.bytes("the output", dst, from.count, dstBlocks), args.bytes("the input", src, from.count, srcBlocks)
	dstList, srcList := call.Kind.Lists(call.Root == c.Rank())
	if dstList {
		call.DstBlocks = args.list("the output", dst, c.Size())
	}
	if srcList {
		call.SrcBlocks = args.list("the input", src, c.Size())
	}
	return args.err
}

// streamOf reads a handle as a number, since those of the default streams are no valid pointers.
func streamOf(call *C.weft_call) uintptr { return *(*uintptr)(unsafe.Pointer(&call.stream)) }

//export weftError
func weftError(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result { return outcome(c.Err()) })
}

// address reads a pointer of C's, as nil if it lies in the first page. Go ends the
// process if it moves a stack that holds such a one, and Rust gives one to every
// empty slice.
func address(field *unsafe.Pointer) unsafe.Pointer {
	if *(*uintptr)(unsafe.Pointer(field)) < 4096 {
		return nil
	}
	return *field
}

// buffers turns C's pointers into slices, and keeps an error if one is bad.
type buffers struct {
	elemSize int
	err      error
}

// maxBuffer is more bytes than an address space holds.
const maxBuffer = 1 << 48

func (b *buffers) bytes(name string, p unsafe.Pointer, count C.size_t, blocks int) []byte {
	switch {
	case count == 0 || blocks == 0:
	case float64(count)*float64(b.elemSize*blocks) > maxBuffer: // integers could overflow
		b.err = badArgument("%s cannot hold %d elements; is the count negative?", name, count)
	case p == nil:
		b.err = badArgument("%s is NULL, but the count is %d", name, count)
	default:
		return unsafe.Slice((*byte)(p), int(count)*b.elemSize*blocks)
	}
	return nil
}

// list converts an array of weft_block.
func (b *buffers) list(name string, p unsafe.Pointer, ranks int) [][]byte {
	if p == nil {
		b.err = badArgument("%s list is NULL", name)
		return nil
	}
	blocks, list := unsafe.Slice((*C.weft_block)(p), ranks), make([][]byte, ranks)
	for i := range blocks {
		list[i] = b.bytes(name, address(&blocks[i].data), blocks[i].count, 1)
	}
	return list
}
