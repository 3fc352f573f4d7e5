package transport

import "io"

// GPUAccess is the set of ways in which a device reaches GPU memory by itself
// (GPUDirect RDMA). It is what the device claims: only a transfer proves the path.
type GPUAccess uint8

const (
	// PeerMemory needs only the address, and a kernel module such as nvidia_peermem.
	PeerMemory GPUAccess = 1 << iota

	// DMABuf needs a descriptor that the GPU's driver has exported.
	DMABuf
)

func (a GPUAccess) String() string {
	return [...]string{"none", "peer memory", "dma-buf", "dma-buf, peer memory"}[a&(PeerMemory|DMABuf)]
}

// GPUMemory is a range of a GPU's memory.
type GPUMemory struct {
	// Buf gives the range's address and length. The CPU never reads or writes it.
	Buf []byte

	// Exported says that FD is a dma-buf, in which the page that holds Buf's first
	// byte lies at Offset. The caller may close FD as soon as it is registered.
	Exported bool
	FD       int
	Offset   uint64
}

// Via returns the better of the ways in a that can reach m, or 0 if none can.
func (m GPUMemory) Via(a GPUAccess) GPUAccess {
	if m.Exported && a&DMABuf != 0 {
		return DMABuf
	}
	return a & PeerMemory
}

// GPURegistrar is an Endpoint whose devices may reach GPU memory; see [Device.GPU].
type GPURegistrar interface {
	// RegisterGPU serves all the endpoint's connections, present and future, until
	// the result is closed. Closing it under an open request fails that connection.
	// After the Close, no device touches the memory.
	RegisterGPU(m GPUMemory) (io.Closer, error)
}

// GPUCarrier is a Conn that may take requests with [Request.GPU] set. No other does.
//
// Each end chooses alone: a message from host memory may land in GPU memory, and
// the reverse. A send from GPU memory may wait for its Recv however short it is, and
// the GPU must have finished writing it. A receive that is Done has been flushed, so
// GPU work that starts later sees it.
type GPUCarrier interface {
	// CarriesGPU reports whether the connection's present path reaches the GPU memory
	// that is registered. That can change when a device fails. A GPU request that has no
	// such path fails the connection, after up to [Env.PeerTimeout] if one may return.
	CarriesGPU() bool
}
