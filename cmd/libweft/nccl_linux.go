package main

/*
#include <stdlib.h>
#include "nccl_queue.h"
*/
import "C"

import (
	"log/slog"
	"math"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/ncclexport"
	"github.com/weftccl/weft/transport"
)

// These fail to compile if C and Go disagree on the shared memory.
var (
	_ [unsafe.Sizeof(ncclexport.Queue{})]byte            = [C.sizeof_struct_weft_queue]byte{}
	_ [unsafe.Offsetof(ncclexport.Queue{}.Order)]byte    = [unsafe.Offsetof(C.struct_weft_queue{}.order)]byte{}
	_ [unsafe.Offsetof(ncclexport.Request{}.Result)]byte = [unsafe.Offsetof(C.struct_weft_request{}.result)]byte{}
	_ [unsafe.Offsetof(ncclexport.Request{}.GPU)]byte    = [unsafe.Offsetof(C.struct_weft_request{}.gpu)]byte{}
	_ [ncclexport.GPURegion]byte                         = [C.WEFT_GPU_REGION]byte{}
	_ [ncclexport.InProgress]byte                        = [C.WEFT_IN_PROGRESS]byte{}
)

var (
	// NCCL_DEBUG chooses what NCCL shows of the log.
	netLog    = ncclexport.NewLogger(logToNCCL)
	netPlugin = ncclexport.Plugin{Configure: netOptions}
)

func logToNCCL(level slog.Level, line string) {
	ncclLevel := C.NET_LOG_INFO
	if level >= slog.LevelWarn {
		ncclLevel = C.NET_LOG_WARN
	}
	text := C.CString(line)
	defer C.free(unsafe.Pointer(text))
	C.weft_net_log(C.int(ncclLevel), text)
}

func answerNCCL(name string, call func() error) C.int {
	return C.int(ncclexport.Answer(netLog, name, call))
}

var lastingStrings sync.Map

// lastingString returns a C string that is never freed, or NULL for "".
func lastingString(s string) *C.char {
	if s == "" {
		return nil
	}
	lasting, ok := lastingStrings.Load(s)
	if !ok {
		lasting, _ = lastingStrings.LoadOrStore(s, C.CString(s))
	}
	return lasting.(*C.char)
}

//export weftNetInit
func weftNetInit(context *C.uintptr_t) C.int {
	return answerNCCL("init", func() error {
		id, err := netPlugin.Init()
		*context = C.uintptr_t(id)
		return asSpelled(err)
	})
}

//export weftNetFinalize
func weftNetFinalize(context C.uintptr_t) C.int {
	return answerNCCL("finalize", func() error { return netPlugin.Finalize(uintptr(context)) })
}

//export weftNetDevices
func weftNetDevices(count *C.int) C.int {
	return answerNCCL("devices", func() error {
		_, n, err := netPlugin.Device(0)
		*count = C.int(n)
		return err
	})
}

//export weftNetDevice
func weftNetDevice(number C.int, out *C.struct_weft_device) C.int {
	return answerNCCL("getProperties", func() error {
		d, _, err := netPlugin.Device(int(number))
		*out = C.struct_weft_device{
			name: lastingString(d.Name), pci_path: lastingString(d.PCIPath),
			mbps: C.int(math.Round(d.GBs * 8000)), port: C.int(d.Port), memory_kinds: C.NET_HOST_MEMORY,
		}
		if d.GPU&transport.PeerMemory != 0 {
			out.memory_kinds |= C.NET_GPU_MEMORY
		}
		if d.GPU&transport.DMABuf != 0 {
			out.memory_kinds |= C.NET_DMABUF
		}
		return err
	})
}

//export weftNetListen
func weftNetListen(device C.int, handle unsafe.Pointer, listener *C.uintptr_t) C.int {
	return answerNCCL("listen", func() error {
		id, encoded, err := netPlugin.Listen(int(device))
		*listener = C.uintptr_t(id)
		*(*[ncclexport.HandleSize]byte)(handle) = encoded
		return err
	})
}

//export weftNetConnect
func weftNetConnect(device C.int, handle unsafe.Pointer, comm *C.uintptr_t) C.int {
	return answerNCCL("connect", func() error {
		q, err := netPlugin.Connect(int(device), *(*[ncclexport.HandleSize]byte)(handle))
		*comm = C.uintptr_t(uintptr(unsafe.Pointer(q)))
		return err
	})
}

//export weftNetAccept
func weftNetAccept(listener C.uintptr_t, comm *C.uintptr_t) C.int {
	return answerNCCL("accept", func() error {
		q, err := netPlugin.Accept(uintptr(listener))
		*comm = C.uintptr_t(uintptr(unsafe.Pointer(q)))
		return err
	})
}

//export weftNetRegister
func weftNetRegister(comm, data unsafe.Pointer, size C.size_t, region *C.uintptr_t) C.int {
	return answerNCCL("regMr", func() error {
		id, err := netPlugin.Register((*ncclexport.Queue)(comm), unsafe.Slice((*byte)(data), size))
		*region = C.uintptr_t(id)
		return err
	})
}

//export weftNetRegisterGPU
func weftNetRegisterGPU(comm, data unsafe.Pointer, size C.size_t, offset C.uint64_t, fd C.int, region *C.uintptr_t) C.int {
	return answerNCCL("regMr", func() error {
		m := transport.GPUMemory{Buf: unsafe.Slice((*byte)(data), size), Exported: fd >= 0, FD: int(fd), Offset: uint64(offset)}
		id, err := netPlugin.RegisterGPU((*ncclexport.Queue)(comm), m)
		*region = C.uintptr_t(id)
		return err
	})
}

//export weftNetDeregister
func weftNetDeregister(comm unsafe.Pointer, region C.uintptr_t) C.int {
	return answerNCCL("deregMr", func() error { return netPlugin.Deregister((*ncclexport.Queue)(comm), uintptr(region)) })
}

//export weftNetClose
func weftNetClose(comm unsafe.Pointer) C.int {
	return answerNCCL("close", func() error { return netPlugin.Close((*ncclexport.Queue)(comm)) })
}

//export weftNetCloseListen
func weftNetCloseListen(listener C.uintptr_t) C.int {
	return answerNCCL("closeListen", func() error { return netPlugin.CloseListen(uintptr(listener)) })
}
