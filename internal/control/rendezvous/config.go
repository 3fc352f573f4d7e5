package rendezvous

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/netif"
)

// The timeouts that a zero in Config stands for.
const (
	DefaultTimeout     = 30 * time.Minute
	DefaultPeerTimeout = 30 * time.Second
)

// maxSize is the most ranks that a job may have.
const maxSize = 1 << 21

const (
	tokenSetting = "WEFT_TOKEN"
	tokenRemedy  = "give every rank the same " + tokenSetting + ", such as the output of `openssl rand -hex 32`, and each job its own port"
)

// Store is a key-value store that all ranks share.
type Store interface {
	Set(ctx context.Context, key string, value []byte) error

	// Get waits for the key.
	Get(ctx context.Context, key string) ([]byte, error)
}

// Config describes one rank.
type Config struct {
	Rank, Size int

	// Newcomer is a process that joins a running job, and has no Rank or Size. A
	// Replacement is one that knows the job to have begun.
	Newcomer, Replacement bool

	// Findable has a job of one rank listen for newcomers, as any larger one does.
	Findable bool

	// Addr is where rank 0 listens, as host:port. With a Store it only hints at
	// the route, and at whether the job stays on loopback.
	Addr  string
	Store Store

	// Token is the job's secret. With a Store it may be empty, since a random one
	// passes through that. TokenSource says where it came from, for errors.
	Token, TokenSource string

	// JobID is what the launcher calls this job. Ranks that differ in it never meet.
	JobID string

	Host, Ifname, PortRange string

	// Timeout bounds the wait for a late rank, and PeerTimeout for a silent one.
	Timeout, PeerTimeout time.Duration

	// Settings must be equal on all ranks. A missing one equals an empty one.
	Settings map[string]string

	// Info is a few bytes about this rank, which every rank will hold.
	Info []byte

	// LocalErr is why this rank cannot take part, if it cannot. It still checks
	// in, so that start-up fails on every rank with that cause.
	LocalErr error

	Network mesh.Network // TCP unless set
	Log     *slog.Logger
}

// Complete checks c and fills in its defaults. Calling it again changes nothing.
func (c *Config) Complete() error {
	if c.Newcomer {
		c.Rank, c.Size = 0, 1
	}
	if err := c.CheckPlace(); err != nil {
		return err
	}
	if c.Timeout < 0 || c.PeerTimeout < 0 {
		return fmt.Errorf("the timeout is %v and the peer timeout is %v; neither may be negative", c.Timeout, c.PeerTimeout)
	}
	ports, err := netif.ParsePortRange(c.PortRange)
	if err != nil {
		return err
	}
	if c.Network == nil {
		c.Network = mesh.TCP{Ifname: c.Ifname, Ports: ports}
	}
	const forever = 100 * 365 * 24 * time.Hour // leaves room to add to it
	c.Timeout = min(cmp.Or(c.Timeout, DefaultTimeout), forever)
	c.PeerTimeout = min(cmp.Or(c.PeerTimeout, DefaultPeerTimeout), forever)
	c.Log = cmp.Or(c.Log, slog.Default())
	name, _ := os.Hostname()
	c.Host = cmp.Or(c.Host, name, "localhost")
	return nil
}

// CheckPlace checks Rank, Size and Addr.
func (c Config) CheckPlace() error {
	switch {
	case c.Newcomer && c.Store == nil && parseAddress(c.Addr).incomplete():
		return fmt.Errorf("Config.Addr is %q, and a newcomer needs the job's Config.Store or an address: the rendezvous address, or a member's, as host:port", c.Addr)
	case c.Newcomer:
	case c.Size < 1 || c.Size > maxSize:
		return fmt.Errorf("Config.Size is %d; set it to the number of ranks, from 1 to %d", c.Size, maxSize)
	case c.Rank < 0 || c.Rank >= c.Size:
		return fmt.Errorf("Config.Rank is %d, but a job of %d has ranks 0 to %d", c.Rank, c.Size, c.Size-1)
	case c.Size > 1 && c.Addr == "" && c.Store == nil:
		return fmt.Errorf("a job of %d ranks needs a place to meet; set Config.Addr (MASTER_ADDR and MASTER_PORT) or Config.Store", c.Size)
	case c.Size > 1 && c.Store == nil && parseAddress(c.Addr).incomplete():
		return fmt.Errorf("the rendezvous address %q is not host:port; give rank 0's, such as node0:29500", c.Addr)
	}
	return nil
}

// tokenIsDefault reports whether the token is one that weft keeps for the user,
// which other hosts have only if they share its file.
func (c Config) tokenIsDefault() bool { return c.TokenSource != "" && c.TokenSource != tokenSetting }

// secretSource says where this rank has its secret from.
func (c Config) secretSource() string {
	if c.Token == "" {
		return "it has no " + tokenSetting
	}
	return "its secret is from " + cmp.Or(c.TokenSource, tokenSetting)
}

// Alone reports whether the job is one rank that no other can find.
func (c Config) Alone() bool { return c.Size == 1 && !c.Newcomer && !c.Findable }

// OnLoopback reports whether the job stays on this host's loopback interface. It
// needs no complete Config.
func (c Config) OnLoopback() bool { return c.Alone() || parseAddress(c.Addr).loopback() }

// Toward returns the address of the rendezvous host, if the job leaves loopback and
// that is known soon.
func (c Config) Toward(ctx context.Context) netip.Addr {
	if c.OnLoopback() {
		return netip.Addr{}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	p := parseAddress(c.Addr)
	_ = p.resolve(ctx) // a name may appear only once rank 0's host is up
	return p.toward()
}

// ReservePort keeps this process's listeners off the rendezvous port until
// release is called. Ranks on rank 0's host open theirs before it listens there.
func (c Config) ReservePort() (release func()) {
	if c.Alone() || c.Store != nil {
		return func() {}
	}
	return netif.Reserve(parseAddress(c.Addr).port)
}
