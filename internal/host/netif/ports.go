package netif

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"

	"github.com/weftccl/weft/internal/host/forkfd"
	"github.com/weftccl/weft/transport"
)

// PortRange is the ports that a rank may listen on, both ends included.
// The zero value leaves the choice to the kernel.
type PortRange struct {
	First, Last uint16
}

// ParsePortRange reads WEFT_PORT_RANGE: "40000-40099", one port, or nothing.
// Its error is a *transport.SettingError.
func ParsePortRange(text string) (PortRange, error) {
	if strings.TrimSpace(text) == "" {
		return PortRange{}, nil
	}
	from, to, ok := strings.Cut(strings.Replace(text, ":", "-", 1), "-")
	if !ok {
		to = from
	}
	first, err1 := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, err2 := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if err1 != nil || err2 != nil || first == 0 || first > last {
		return PortRange{}, rangeError(text,
			errors.New("want two ports from 1 to 65535, the lower first, such as 40000-40099"))
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

func (r PortRange) String() string {
	switch r.First {
	case 0:
		return ""
	case r.Last:
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// Listen listens on addr, at a free port of the range. If there is none, the
// error is a *transport.SettingError.
func Listen(ctx context.Context, addr netip.Addr, ports PortRange) (*net.TCPListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // it lacks socket options that weft sets
	count := int(ports.Last-ports.First) + 1
	start := rand.IntN(count)
	var err error
	for i := range count {
		port := ports.First + uint16((start+i)%count)
		var l net.Listener
		l, err = config.Listen(ctx, "tcp", netip.AddrPortFrom(addr, port).String())
		if tcp, ok := l.(*net.TCPListener); ok {
			forkfd.Mark(tcp)
			return tcp, nil
		}
		if ports.First == 0 || !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EACCES) {
			return nil, err
		}
	}
	return nil, rangeError(ports.String(),
		fmt.Errorf("no port is free on %s; allow a few for each rank on the host: %w", addr, err))
}

func rangeError(value string, err error) error {
	return &transport.SettingError{Name: "WEFT_PORT_RANGE", Value: value, Err: err}
}
