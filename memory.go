package weft

import (
	"context"
	"fmt"
	"io"
	"math"
	"unsafe"
)

// Register lets RDMA adapters use buf, and any part of it, without a copy,
// until the result is closed. No call may be using buf then. Where no transport
// needs registration, it does nothing.
func Register[T Value](c *Comm, buf []T) (io.Closer, error) {
	if err := c.usable(context.Background()); err != nil {
		return nil, &ArgumentError{Call: "Register", Err: err}
	}
	return c.engine.Register(Bytes(buf))
}

// Alloc returns n zeroed elements that RDMA adapters and the other ranks of this
// host reach without a copy. It is no collective. On one host, an AllReduce of
// 1 MiB or more on c works straight on the ranks' buffers when all of them, inputs
// and outputs, lie in such memory. If it fails, they become ordinary memory,
// and every registration of them ends. More than a cgroup's limit allows is an error.
//
// The memory lasts until free is closed, even past c.Close. No call may be using
// it then. A slice kept longer is ordinary memory that has lost its contents.
func Alloc[T Value](c *Comm, n int) (buf []T, free io.Closer, err error) {
	if err := c.usable(context.Background()); err != nil {
		return nil, nil, &ArgumentError{Call: "Alloc", Err: err}
	}
	size := int(unsafe.Sizeof(buf[0]))
	if n < 0 || n > math.MaxInt/size {
		return nil, nil, &ArgumentError{Call: "Alloc", Err: fmt.Errorf("%d is no possible number of elements", n)}
	}
	bytes, free, err := c.engine.Alloc(n * size)
	if err != nil {
		return nil, nil, err
	}
	return unsafe.Slice((*T)(address(bytes)), n), free, nil
}
