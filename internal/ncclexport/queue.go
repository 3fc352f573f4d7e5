//go:build linux

package ncclexport

import (
	"sync/atomic"
	"unsafe"
)

// MaxRequests is how many requests NCCL may keep open on one connection.
const MaxRequests = 32

// Result is NCCL's code for how a call went.
type Result int32

// The results that a network plugin gives.
const (
	OK            Result = 0
	SystemError   Result = 2
	InternalError Result = 3 // NCCL broke a rule
	InvalidUsage  Result = 5 // the user did
	RemoteError   Result = 6
	InProgress    Result = 7 // never returned: it marks a request as unfinished
)

// Queue is the memory that a connection shares with C, which knows it as
// struct weft_queue. C fills a free request, appends its index to Order,
// raises Posted, and signals Wakeup if it takes Asleep from 1 to 0.
type Queue struct {
	Posted  atomic.Uint64
	Asleep  atomic.Uint32
	Stopped atomic.Uint32 // unfinished requests will stay so
	Wakeup  int32         // an eventfd
	Sending uint32
	Order   [MaxRequests]uint8
	_       [8]byte

	Requests [MaxRequests]Request
}

// Request fills a cache line, so that testing one slows no other.
type Request struct {
	Data   unsafe.Pointer
	Size   uint64       // of Data; once finished, of the message
	Result atomic.Int32 // written last
	GPU    bool         // Data is GPU memory
	_      [43]byte     // C's own
}
