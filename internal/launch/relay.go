package launch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// maxValue bounds what a store or rank 0 can make this process allocate.
	maxValue = 1 << 20

	maxRelayAddrs = 4
	relayTimeout  = 5 * time.Second
)

var poll = secure.Backoff{Min: 10 * time.Millisecond, Max: 100 * time.Millisecond}

// relay serves rank 0's values to the ranks that hold its secret, for as long
// as the process lives.
type relay struct{ values sync.Map }

type relayAddress struct {
	Addrs  []netip.AddrPort
	Secret []byte
}

func (r *relay) listen(ctx context.Context, network Network) (relayAddress, error) {
	secret := secure.NewKey()
	at := relayAddress{Secret: secret[:]}
	ports, err := netif.ParsePortRange(network.PortRange)
	if err != nil {
		return at, err
	}
	interfaces, err := netif.Choose(netif.Options{Ifname: network.Ifname})
	if err != nil {
		return at, err
	}
	server := secure.ServerConfig{Lookup: func([]byte) (secure.Key, bool) { return secret, true }, Admit: r.answer}
	for _, f := range interfaces {
		if !f.Used && !f.Standby || len(at.Addrs) == maxRelayAddrs {
			continue
		}
		l, err := netif.Listen(context.WithoutCancel(ctx), f.Addr(0), ports)
		if err != nil {
			return at, err
		}
		secure.Serve(l, server)
		at.Addrs = append(at.Addrs, l.Addr().(*net.TCPAddr).AddrPort())
	}
	return at, nil
}

// answer sends the value, or hangs up if there is none yet.
func (r *relay) answer(conn net.Conn, key []byte) {
	defer conn.Close()
	if reply, ok := r.values.Load(string(key)); ok {
		_ = conn.SetDeadline(time.Now().Add(relayTimeout))
		_ = wire.WriteFrame(conn, reply.([]byte)) // the asker tries again
	}
}

func (at relayAddress) get(ctx context.Context, key string) (value []byte, err error) {
	if len(at.Secret) != len(secure.Key{}) || len(at.Addrs) == 0 {
		return nil, errors.New("the launcher gave no address for rank 0")
	}
	err = secure.Retry(ctx, poll, func() (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, relayTimeout)
		defer cancel()
		conn, _, err := secure.Dial(ctx, secure.Target{Addrs: at.Addrs, Key: secure.Key(at.Secret), Claim: []byte(key)})
		if err != nil {
			return false, err
		}
		defer conn.Close()
		err = secure.WithContext(ctx, conn, func() (err error) {
			value, err = wire.ReadFrame(conn, maxValue)
			return err
		})
		return err == nil, err
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for rank 0 to call Join again: %w", err)
	}
	return value, nil
}
