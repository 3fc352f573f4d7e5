package main

// #include "api.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/weftccl/weft"
)

// weftCall makes any transfer. C's kinds, types and ops have the values of Go's.
//
//export weftCall
func weftCall(handle C.weft_comm, kind C.enum_weft_kind, dst, src unsafe.Pointer, count C.size_t,
	elem C.weft_type, op C.weft_op, root C.int, mode C.weft_mode,
) C.weft_result {
	call := weft.Call{Kind: weft.Kind(kind), Type: weft.Type(elem), Op: weft.Op(op), Root: int(root)}
	c, err := lookUp[*comm](handle, "communicator")
	switch {
	case err != nil:
	case elem > C.WEFT_FLOAT64:
		err = badArgument("%d is not a weft_type", int32(elem))
	case op > C.WEFT_AVG:
		err = badArgument("%d is not a weft_op", int32(op))
	default:
		err = checkMode(mode)
	}
	if err == nil && kind != C.KIND_SEND && kind != C.KIND_RECV {
		err = c.checkOrder()
	}
	if err != nil {
		return outcome(err)
	}

	args := buffers{elemSize: call.Type.Size()}
	if kind == C.KIND_ALL_TO_ALL_V {
		call.DstBlocks, call.SrcBlocks = args.list("the output", dst, c.Size()), args.list("the input", src, c.Size())
	} else {
		dstBlocks, srcBlocks := call.Kind.Blocks(c.Size(), call.Root == c.Rank())
		call.Dst, call.Src = args.bytes("the output", dst, count, dstBlocks), args.bytes("the input", src, count, srcBlocks)
	}
	switch {
	case args.err != nil:
		return outcome(args.err)
	case mode == C.WEFT_BLOCK:
		return outcome(c.Do(context.Background(), &call))
	}
	started := c.Start(context.Background(), &call)
	return newHandle(&request{done: started.Done(), wait: started.Wait, cancel: func() { c.Abort(errCancelled) }})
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
		if block := &blocks[i]; block.count > 0 { // otherwise data may be no address; see for_go
			list[i] = b.bytes(name, block.data, block.count, 1)
		}
	}
	return list
}
