package main

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/ncclexport"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
	"github.com/weftccl/weft/transport/socket"
)

const (
	streamsVariable    = "WEFT_NET_STREAMS"
	defaultPeerTimeout = 30 * time.Second
)

// netOptions configures NCCL's network from the variables that a job reads.
func netOptions() (ncclexport.Options, error) {
	var cfg weft.Config
	if err := cfg.ReadSettings(getenv); err != nil {
		return ncclexport.Options{}, err
	}
	streams, err := netStreams(getenv(streamsVariable))
	timeout := cmp.Or(cfg.PeerTimeout, defaultPeerTimeout)
	// Each stream is a connection of its own, and only it can tell of a dead peer.
	tcp := socket.New(socket.Options{Ifname: cfg.SocketIfname, PortRange: cfg.PortRange, Streams: 1, PeerTimeout: timeout})
	return ncclexport.Options{
		Log: netLog, Transports: []transport.Transport{ib.New(cfg.IB), tcp}, TCP: tcp,
		// NCCL has shared memory and plugins of its own.
		Only:   slices.DeleteFunc(cfg.Transports, func(name string) bool { return name == "shm" || name == "ncclnet" }),
		Ifname: cfg.SocketIfname, PortRange: cfg.PortRange, Token: cfg.Token, Timeout: timeout, Streams: streams,
	}, err
}

func netStreams(setting string) (int, error) {
	if setting == "" {
		return min(max(runtime.GOMAXPROCS(0)/4, 1), 4), nil
	}
	streams, err := strconv.Atoi(strings.TrimSpace(setting))
	if err != nil || streams < 1 || streams > ncclexport.MaxStreams {
		return 0, &transport.SettingError{Name: streamsVariable, Value: setting, Err: fmt.Errorf("use a number from 1 to %d", ncclexport.MaxStreams)}
	}
	return streams, nil
}

// asSpelled makes an error name NCCL's variable, if that is the one that was set.
func asSpelled(err error) error {
	setting, ok := errors.AsType[*transport.SettingError](err)
	if !ok || getenv(setting.Name) != "" {
		return err
	}
	name := strings.Replace(setting.Name, "WEFT_", "NCCL_", 1)
	if getenv(name) == "" {
		return err
	}
	return &transport.SettingError{Name: name, Value: setting.Value, Err: setting.Err}
}
