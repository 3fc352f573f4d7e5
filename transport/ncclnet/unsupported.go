//go:build !linux || !(amd64 || arm64) || nodlopen

package ncclnet

import (
	"context"
	"errors"

	"github.com/weftccl/weft/transport"
)

func (h host) Open(_ context.Context, env transport.Env) (transport.Endpoint, error) {
	if _, err := h.FindPlugin(env.Log); err != nil {
		return nil, err
	}
	return nil, h.options.blame(errors.New("this build cannot load plugins: that takes Linux on amd64 or arm64, without the build tag nodlopen"))
}

func loaderFolders() []string { return nil }
