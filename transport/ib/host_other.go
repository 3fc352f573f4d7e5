//go:build !linux

package ib

import (
	"errors"

	"github.com/weftccl/weft/transport"
)

func openHost(Options, transport.Env) (transport.Endpoint, error) {
	return nil, errors.New("verbs need Linux")
}
