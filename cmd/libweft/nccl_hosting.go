package main

import (
	"slices"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/settings"
)

// hostOnlyIfAsked leaves a plugin to NCCL, which may run in this process, unless one
// of weft's own settings asks for it. Some plugins refuse a second init, and NCCL then
// falls back to sockets.
func hostOnlyIfAsked(cfg *weft.Config, getenv func(string) string) {
	const own = "WEFT_NET_PLUGIN"
	if settings.Open(getenv).Get(own).Name != own && !slices.Contains(cfg.Transports, "ncclnet") {
		cfg.NetPlugin.Plugin = "none"
	}
}
