package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	maxRelayAddrs = 4
	relayPatience = 5 * time.Second
)

// relay serves rank 0's values to the ranks that hold its secret, for as long
// as the process lives.
type relay struct{ values sync.Map }

type relayAddress struct {
	Addrs  []string
	Secret []byte
}

func (r *relay) put(key string, value []byte) { r.values.Store(key, appendString(nil, value)) }

func (r *relay) clear() { r.values.Clear() }

func (r *relay) listen(ctx context.Context, getenv func(string) string) (relayAddress, error) {
	secret := secure.NewKey()
	at := relayAddress{Secret: secret[:]}
	ports, err := netif.ParsePortRange(getenv("WEFT_PORT_RANGE"))
	if err != nil {
		return at, err
	}
	interfaces, err := netif.Choose(netif.Options{Ifname: cmp.Or(getenv("WEFT_SOCKET_IFNAME"), getenv("NCCL_SOCKET_IFNAME"))})
	if err != nil {
		return at, err
	}
	gate := secure.Gate{Lookup: func([]byte) (secure.Key, bool) { return secret, true }, Admit: r.answer}
	for _, f := range interfaces {
		if !f.Used || len(at.Addrs) == maxRelayAddrs {
			continue
		}
		l, err := netif.Listen(context.WithoutCancel(ctx), f.Addr(0), ports)
		if err != nil {
			return at, err
		}
		secure.Serve(l, gate)
		at.Addrs = append(at.Addrs, l.Addr().String())
	}
	return at, nil
}

// answer sends the value, or hangs up if there is none yet.
func (r *relay) answer(conn net.Conn, key []byte) {
	defer conn.Close()
	if reply, ok := r.values.Load(string(key)); ok {
		_ = conn.SetDeadline(time.Now().Add(relayPatience))
		_, _ = conn.Write(reply.([]byte)) // the asker tries again
	}
}

func (at relayAddress) get(ctx context.Context, key string) (value []byte, err error) {
	if len(at.Secret) != len(secure.Key{}) || len(at.Addrs) == 0 {
		return nil, errors.New("the launcher gave no address for rank 0")
	}
	turn := 0
	err = retry(ctx, func() error {
		var reached bool
		if value, reached, err = at.ask(ctx, at.Addrs[turn%len(at.Addrs)], key); !reached {
			turn++
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for rank 0 to call Join again: %w", err)
	}
	return value, nil
}

func (at relayAddress) ask(ctx context.Context, addr, key string) (value []byte, reached bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, relayPatience)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, false, err
	}
	defer conn.Close()
	if err := secure.Prove(ctx, conn, secure.Key(at.Secret), []byte(key)); err != nil {
		return nil, false, err
	}
	err = converse(ctx, conn, func(conn net.Conn) error {
		value, err = readString(conn)
		return err
	})
	return value, true, err
}
