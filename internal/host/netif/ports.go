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
	"sync"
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

// reserved counts the holders of each port that Listen leaves alone. Ports are
// shared by all that a process opens, so this is too.
var reserved = struct {
	sync.Mutex
	holders map[uint16]int
}{holders: map[uint16]int{}}

// Reserve keeps Listen off a port until release is called.
func Reserve(port uint16) (release func()) {
	hold(port, 1)
	return func() { hold(port, -1) }
}

// hold changes the number of a port's holders, and returns it.
func hold(port uint16, change int) int {
	reserved.Lock()
	defer reserved.Unlock()
	count := reserved.holders[port] + change
	if count == 0 {
		delete(reserved.holders, port)
	} else {
		reserved.holders[port] = count
	}
	return count
}

// Listen listens on addr, at a free port of the range that is not reserved. If
// there is none, the error is a *transport.SettingError.
func Listen(ctx context.Context, addr netip.Addr, ports PortRange) (*net.TCPListener, error) {
	if ports.First == 0 {
		l, err := ListenAt(ctx, netip.AddrPortFrom(addr, 0))
		if err != nil || hold(l.Addr().(*net.TCPAddr).AddrPort().Port(), 0) == 0 {
			return l, err
		}
		defer func() { _ = l.Close() }() // until then, the kernel cannot pick it again
		return Listen(ctx, addr, ports)
	}
	count := int(ports.Last-ports.First) + 1
	start := rand.IntN(count)
	cause := errors.New("the rendezvous needs it")
	for i := range count {
		port := ports.First + uint16((start+i)%count)
		if hold(port, 0) > 0 {
			continue
		}
		l, err := ListenAt(ctx, netip.AddrPortFrom(addr, port))
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EACCES) {
			return l, err
		}
		cause = err
	}
	return nil, rangeError(ports.String(),
		fmt.Errorf("no port is free on %s; allow a few for each rank on the host: %w", addr, cause))
}

// ListenAt listens at exactly addr.
func ListenAt(ctx context.Context, addr netip.AddrPort) (*net.TCPListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // it lacks socket options that weft sets
	l, err := config.Listen(ctx, "tcp", addr.String())
	if err != nil {
		return nil, err
	}
	forkfd.Mark(l)
	return l.(*net.TCPListener), nil
}

func rangeError(value string, err error) error {
	return &transport.SettingError{Name: "WEFT_PORT_RANGE", Value: value, Err: err}
}
