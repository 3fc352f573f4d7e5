package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
)

// function is an entry point of the driver.
type function struct {
	name    string
	address uintptr
}

// library holds the entry points. Each takes stream 0 for the legacy default stream.
type library struct {
	init, errorString                                        function
	deviceCount, device, deviceName, deviceBusID, deviceUUID function
	deviceBytes, deviceAttribute, canAccessPeer              function
	retainContext, pushContext, popContext, contextDevice    function
	enablePeer, pointerAttributes                            function
	loadModule, moduleFunction, launch                       function
	alloc, free, register, unregister, registeredAddress     function
	ipcHandle, ipcOpen, ipcClose, rangeHandle                function
	newStream, synchronize, destroyStream, streamContext     function
	newEvent, record, waitEvent, queryEvent, destroyEvent    function
	copy, copy2D, memoryOperations                           function
	captureMode, isCapturing, captureInfo                    function
	newObject, retainObject                                  function

	loadFunction function // from CUDA 12.4
	semPost      uintptr
}

func (l *library) bind(lib dl.Library) error {
	for name, f := range map[string]*function{
		"cuInit": &l.init, "cuGetErrorString": &l.errorString,

		"cuDeviceGetCount": &l.deviceCount, "cuDeviceGet": &l.device, "cuDeviceGetName": &l.deviceName,
		"cuDeviceGetPCIBusId": &l.deviceBusID, "cuDeviceGetUuid_v2": &l.deviceUUID, "cuDeviceTotalMem_v2": &l.deviceBytes,
		"cuDeviceGetAttribute": &l.deviceAttribute, "cuDeviceCanAccessPeer": &l.canAccessPeer,

		"cuDevicePrimaryCtxRetain": &l.retainContext, "cuCtxPushCurrent_v2": &l.pushContext, "cuCtxPopCurrent_v2": &l.popContext,
		"cuCtxGetDevice": &l.contextDevice, "cuCtxEnablePeerAccess": &l.enablePeer, "cuPointerGetAttributes": &l.pointerAttributes,

		"cuModuleLoadDataEx": &l.loadModule, "cuModuleGetFunction": &l.moduleFunction, "cuLaunchKernel": &l.launch,

		"cuMemAlloc_v2": &l.alloc, "cuMemFree_v2": &l.free, "cuMemHostRegister_v2": &l.register,
		"cuMemHostUnregister": &l.unregister, "cuMemHostGetDevicePointer_v2": &l.registeredAddress,
		"cuIpcGetMemHandle": &l.ipcHandle, "cuIpcOpenMemHandle_v2": &l.ipcOpen, "cuIpcCloseMemHandle": &l.ipcClose,
		"cuMemGetHandleForAddressRange": &l.rangeHandle,

		"cuStreamCreate": &l.newStream, "cuStreamSynchronize": &l.synchronize, "cuStreamDestroy_v2": &l.destroyStream,
		"cuStreamGetCtx": &l.streamContext, "cuEventCreate": &l.newEvent, "cuEventRecordWithFlags": &l.record,
		"cuStreamWaitEvent": &l.waitEvent, "cuEventQuery": &l.queryEvent, "cuEventDestroy_v2": &l.destroyEvent,
		"cuMemcpyAsync": &l.copy, "cuMemcpy2DAsync_v2": &l.copy2D, "cuStreamBatchMemOp_v2": &l.memoryOperations,

		"cuThreadExchangeStreamCaptureMode": &l.captureMode, "cuStreamIsCapturing": &l.isCapturing,
		"cuStreamGetCaptureInfo_v2": &l.captureInfo, "cuUserObjectCreate": &l.newObject,
		"cuGraphRetainUserObject": &l.retainObject,
	} {
		*f = function{name, lib.Symbol(name)}
		if f.address == 0 {
			return fmt.Errorf("it has no %s", name)
		}
	}
	l.loadFunction = function{"cuFuncLoad", lib.Symbol("cuFuncLoad")}
	l.semPost = cmp.Or(dl.Process.Symbol("sem_post"), lib.Symbol("sem_post"))
	if l.semPost == 0 {
		return errors.New("the C library has no sem_post")
	}
	return nil
}

// The values of a CUresult that weft tells apart.
const (
	invalidValue       = 1
	outOfMemory        = 2
	stubLibrary        = 34
	noDevice           = 100
	notReady           = 600
	peerAlreadyEnabled = 704
)

// failure is a CUresult other than success.
type failure struct {
	function string
	code     int32
	text     string
}

func (f *failure) Error() string {
	return fmt.Sprintf("%s: %s (CUDA error %d)", f.function, f.text, f.code)
}

func failedWith(err error, code int32) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && f.code == code
}

// caller calls the driver without allocating. It lives on the heap, where nothing
// moves, and one goroutine uses it at a time.
type caller struct {
	*library
	args [14]uintptr
	out  uintptr
}

func (c *caller) try(f function, args ...uintptr) int32 {
	return int32(dl.Call(f.address, c.args[:copy(c.args[:], args)]...))
}

func (c *caller) call(f function, args ...uintptr) error { return c.check(f, c.try(f, args...)) }

// get calls a function that stores a result of up to 64 bits through its first argument.
func (c *caller) get(f function, args ...uintptr) (uintptr, error) {
	c.args[0] = c.result()
	code := int32(dl.Call(f.address, c.args[:1+copy(c.args[1:], args)]...))
	return c.out, c.check(f, code)
}

// result clears out, and returns its address.
func (c *caller) result() uintptr {
	c.out = 0
	return addressOf(&c.out)
}

func (l *library) check(f function, code int32) error {
	if code == 0 {
		return nil
	}
	var text uintptr
	dl.Call(l.errorString.address, uintptr(code), uintptr(unsafe.Pointer(&text)))
	return &failure{f.name, code, cmp.Or(dl.String(text), "unknown error")}
}

// addressOf is for what lies on the heap and outlives the call.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
