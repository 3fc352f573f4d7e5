package cuda

// The constants and structures of cuda.h.

const (
	attributeMaxPitch        = 11
	attributeMultiprocessors = 16
	attributeGPUDirect       = 116
	attributeDMABuf          = 124

	pointerMemoryType = 2
	pointerManaged    = 8
	pointerOrdinal    = 9
	pointerLegacyIPC  = 10
	pointerRangeStart = 11
	pointerRangeSize  = 12

	memoryHost    = 1
	memoryDevice  = 2
	memoryUnified = 4

	jitErrorLog     = 5
	jitErrorLogSize = 6

	captureNone    = 0
	captureActive  = 1
	captureRelaxed = 2

	operationWait32  = 1 // without flags, until the word is at least the value
	operationWrite32 = 2 // without flags, behind a fence

	streamNonBlocking = 1
	eventNoTiming     = 2
	eventExternal     = 1
	registerPortable  = 1
	registerDeviceMap = 2
	ipcEnablePeer     = 1
	rangeDMABuf       = 1
	objectNoSync      = 1
	objectMove        = 1
)

// memoryOperation is a CUstreamBatchMemOpParams.
type memoryOperation struct {
	operation uint32
	address   uintptr
	value     uint64
	_         [3]uint64
}

// copySide is half of a CUDA_MEMCPY2D.
type copySide struct {
	_       [2]uintptr
	memory  uint32
	_       uintptr
	address uintptr
	_       uintptr
	pitch   uintptr
}

// copy2D is a CUDA_MEMCPY2D.
type copy2D struct {
	src, dst    copySide
	bytes, rows uintptr
}
