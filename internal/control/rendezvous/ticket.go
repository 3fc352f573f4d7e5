package rendezvous

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// storeKey is the same for every attempt. Launchers give no number that all
// ranks agree on, so a stale ticket is found out by trying it.
const storeKey = "weft-rendezvous"

// ticket says how to check in. Only one from a store has a secret and a stack.
type ticket struct {
	addrs  []netip.AddrPort
	secret []byte
	stack  string // rank 0's netif.Stack
}

// name and key never change, so that two releases get as far as comparing versions.
func (t ticket) name() []byte {
	name := secure.Derive(secure.Key{}, "ticket "+string(t.secret))
	return name[:8]
}

func (t ticket) key(token string) secure.Key {
	return secure.Derive(secure.FromToken(token), "join "+string(t.secret))
}

// claim is the name, and then a digest of the job's id and size. By that, rank 0
// tells one of its own ranks that lacks the secret from another job's.
func (t ticket) claim(cfg Config) []byte {
	job := secure.Derive(secure.Key{}, "job id "+cfg.JobID, uint64(cfg.Size))
	return slices.Concat(t.name(), job[:8])
}

func (t ticket) target(cfg Config) secure.Target {
	target := mesh.Target(cfg.Network, t.addrs, t.key(cfg.Token), t.claim(cfg))
	target.Log = cfg.Log
	return target
}

// server admits those who dial the target.
func (t ticket) server(cfg Config, admit func(net.Conn)) secure.ServerConfig {
	name, key := t.name(), t.key(cfg.Token)
	return secure.ServerConfig{
		Lookup: func(claim []byte) (secure.Key, bool) { return key, bytes.HasPrefix(claim, name) },
		Admit:  func(conn net.Conn, _ []byte) { admit(conn) },
	}
}

func (t ticket) encode() []byte {
	return hex.AppendEncode(nil, mesh.AppendAddrs(wire.Message{}.Bytes(t.secret), t.addrs).Text(t.stack))
}

func parseTicket(text []byte) (ticket, error) {
	b, err := hex.AppendDecode(nil, text)
	r := wire.Read(b)
	t := ticket{secret: r.Bytes(), addrs: mesh.ReadAddrs(r)}
	if len(r.Rest()) > 0 { // an earlier release gives none
		t.stack = r.Text()
	}
	if err != nil || r.Err() != nil {
		return t, errors.New("the store's key " + storeKey + " does not hold an address")
	}
	return t, nil
}
