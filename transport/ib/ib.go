// Package ib is weft's InfiniBand and RoCE back end. It loads libibverbs at run
// time, so a program builds without RDMA headers or a C compiler and runs on
// machines that have no adapter.
//
// A connection stripes over the ports nearest to its two ranks. When one fails
// it moves to other ports, or to the next transport, and moves back later.
// Memory registered through [transport.Registrar] is sent and received without
// a copy; all other host memory is staged. GPU memory, registered through
// [transport.GPURegistrar], is touched by the adapters alone.
package ib

import (
	"context"

	"github.com/weftccl/weft/transport"
)

// New returns the transport named "ib".
func New(opts Options) transport.Transport { return backEnd{opts} }

type backEnd struct{ opts Options }

func (backEnd) Name() string { return "ib" }

func (b backEnd) Open(_ context.Context, env transport.Env) (transport.Endpoint, error) {
	return openHost(b.opts, env)
}
