package main

// #include "api.h"
import "C"

import (
	"io"
	"math"
	"unsafe"

	"github.com/weftccl/weft"
)

// memory is what a weft_memory stands for.
type memory struct {
	io.Closer
	data []byte
}

//export weftAlloc
func weftAlloc(handle C.weft_comm, bytes C.size_t, data *C.uintptr_t, out *C.weft_memory) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		if data == nil || out == nil {
			return outcome(badArgument("the place for the address or for the handle is NULL"))
		}
		buf, free, err := weft.Alloc[byte](c.Comm, int(min(bytes, math.MaxInt)))
		if err == nil {
			*data, *out = C.uintptr_t(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))), newHandle(&memory{free, buf})
		}
		return outcome(err)
	})
}

//export weftRegister
func weftRegister(handle C.weft_comm, data unsafe.Pointer, bytes C.size_t, out *C.weft_memory) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		args := buffers{elemSize: 1}
		buf := args.bytes("the memory", data, bytes, 1)
		if out == nil {
			args.err = badArgument("the place for the handle is NULL")
		}
		if args.err != nil {
			return outcome(args.err)
		}
		registration, err := weft.Register(c.Comm, buf)
		if err == nil {
			*out = newHandle(&memory{registration, buf})
		}
		return outcome(err)
	})
}

//export weftRelease
func weftRelease(handle C.weft_memory) C.weft_result {
	m, err := lookUp[*memory](handle, "allocation or registration")
	if err != nil {
		return outcome(err)
	}
	handles.Delete(handle)
	return outcome(m.Close())
}
