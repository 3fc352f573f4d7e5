//go:build linux

package ncclexport

import (
	"cmp"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"time"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/socket"
)

const streamsVariable = "WEFT_NET_STREAMS"

// OptionsFromEnv reads the settings.
func OptionsFromEnv(getenv func(string) string, log *slog.Logger) (Options, error) {
	o := Options{
		Log: log, Ifname: cmp.Or(getenv("WEFT_SOCKET_IFNAME"), getenv("NCCL_SOCKET_IFNAME")),
		PortRange: getenv("WEFT_PORT_RANGE"), Token: getenv("WEFT_TOKEN"), Timeout: 30 * time.Second,
		Streams: min(max(runtime.GOMAXPROCS(0)/4, 1), 4),
	}
	if text := getenv(streamsVariable); text != "" {
		var err error
		if o.Streams, err = strconv.Atoi(text); err != nil || o.Streams < 1 || o.Streams > MaxStreams {
			return o, &transport.SettingError{Name: streamsVariable, Value: text, Err: fmt.Errorf("want a number from 1 to %d", MaxStreams)}
		}
	}
	o.Transports = []transport.Transport{socket.New(socket.Options{Ifname: o.Ifname, PortRange: o.PortRange, Streams: 1, PeerTimeout: o.Timeout})}
	return o, nil
}
