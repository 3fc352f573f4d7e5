package main

import (
	"cmp"
	"runtime"
	"slices"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/ncclexport"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
	"github.com/weftccl/weft/transport/socket"
)

// netOptions configures NCCL's network from the variables that a job reads.
func netOptions() (ncclexport.Options, error) {
	cfg := weft.Config{Log: netLog}
	setting := settings.Open(getenv).Get("WEFT_NET_STREAMS")
	if err := cmp.Or(cfg.ReadSettings(getenv), setting.Err); err != nil {
		return ncclexport.Options{}, err
	}
	// NCCL does not say how many ranks share the host.
	streams, _ := setting.Parsed.(int)
	workers := cmp.Or(streams, cfg.Workers, min(max(runtime.GOMAXPROCS(0)/2-1, 1), 8))
	timeout := cmp.Or(cfg.PeerTimeout, control.DefaultPeerTimeout)
	// Only the connection can tell of a dead peer.
	tcp := socket.New(socket.Options{Ifname: cfg.SocketIfname, PortRange: cfg.PortRange, Streams: 1, Workers: workers, PeerTimeout: timeout, CheckFirst: true})
	return ncclexport.Options{
		Log: netLog, Transports: []transport.Transport{ib.New(cfg.IB), tcp}, TCP: tcp,
		// NCCL has shared memory and plugins of its own.
		Only:   slices.DeleteFunc(cfg.Transports, func(name string) bool { return name == shmem.Transport || name == "ncclnet" }),
		Ifname: cfg.SocketIfname, PortRange: cfg.PortRange, Token: cfg.Token, Encrypt: cfg.Encrypt, Timeout: timeout,
	}, nil
}

// asSpelled makes an error quote its setting as it was set.
func asSpelled(err error) error {
	given, _ := new(settings.Given).Fill(&weft.Config{}, settings.Quiet(getenv), nil) // netOptions reports a wrong one
	return given.Explain(err)
}
