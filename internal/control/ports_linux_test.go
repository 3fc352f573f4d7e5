package control_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testrank"
)

const rendezvousAddr = "127.0.0.1:40001"

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"rejoin": testrank.WithParam(rejoin), "dial": dialThenListen})
}

// On a host with few ports to pick from, weft's own sockets soon meet the rendezvous port.
func TestWeftLeavesTheRendezvousPortFree(t *testing.T) {
	for name, tc := range map[string]struct{ role, ephemeral, portRange string }{
		"listeners that the kernel places": {"rejoin", "40000 40063", ""},
		"listeners in WEFT_PORT_RANGE":     {"rejoin", "50000 60000", "40001-40007"},
		"source ports":                     {"rejoin", "40001 40032", "50000-50099"},
		"a dial that connects to itself":   {"dial", "40001 40001", ""},
	} {
		t.Run(name, func(t *testing.T) {
			host := netns.New(t, 1).Hosts[0]
			host.Run("sh", "-c", "echo "+tc.ephemeral+" >/proc/sys/net/ipv4/ip_local_port_range")
			if out, err := host.Exec(testrank.Argv(t, tc.role, testrank.Param(t, tc.portRange))...).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
}

func rejoin(portRange string) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	errs := make([]error, 3)
	for round := 0; round < 10 && err == nil; round++ {
		testrank.Each(3, func(rank int) {
			if rank == 0 {
				time.Sleep(10 * time.Millisecond) // the others listen and dial first
			}
			var c *weft.Comm
			c, errs[rank] = weft.Join(ctx, weft.Config{Rank: rank, Size: 3, Addr: rendezvousAddr, PortRange: portRange, Transports: []string{"socket"}})
			if errs[rank] == nil {
				errs[rank] = errors.Join(c.Barrier(ctx), c.Close())
			}
		})
		err = errors.Join(errs...)
	}
	return err
}

func dialThenListen() error {
	if _, err := secure.Connect(context.Background(), rendezvousAddr); !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return fmt.Errorf("dialling a port with no listener: %w", err)
	}
	_, err := net.Listen("tcp", rendezvousAddr)
	return err
}
