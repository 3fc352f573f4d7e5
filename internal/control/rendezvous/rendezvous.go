// Package rendezvous brings the ranks of a job together.
//
// Every rank checks in with rank 0 over one short connection, and gets back the
// salt that the job's key is made from. Once all are in, the table of ranks
// spreads along a tree; so does a failure. Rank 0 therefore moves a fixed
// number of bytes for each rank, and keeps no connection to any.
package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/overlay"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// failureLinger is how long a rank that knows start-up has failed stays to
	// tell the ranks that it has not heard from.
	failureLinger = 2 * time.Second

	// lastLook is how long a rank that gives up may take to exchange reasons.
	lastLook = 400 * time.Millisecond
)

// Meeting is a finished rendezvous.
type Meeting struct {
	Node  *mesh.Node // serving, and not yet started
	Table *mesh.Table
	Key   secure.Key

	cfg     Config
	address *address
	hello   hello
	root    *root // on rank 0

	notices chan notice // holds the first that arrives

	spreadCtx  context.Context
	stopSpread context.CancelFunc
	spreading  sync.WaitGroup
	mu         sync.Mutex
	finished   bool
}

// Meet returns once this rank has the table. The caller then owns the node, and
// calls Finish before closing it.
func Meet(ctx context.Context, cfg Config) (*Meeting, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.Timeout,
		fmt.Errorf("%w after %v (WEFT_TIMEOUT)", context.DeadlineExceeded, cfg.Timeout))
	defer cancel()
	defer cfg.ReservePort()()
	m := &Meeting{cfg: cfg, address: parseAddress(cfg.Addr), notices: make(chan notice, 1)}
	_ = m.address.resolve(ctx) // a name may appear only once rank 0's host is up
	m.spreadCtx, m.stopSpread = context.WithCancel(context.WithoutCancel(ctx))

	// A rank that cannot take part still checks in, so that the others stop too.
	own := m.prepare(ctx)
	if own != nil {
		m.hello.trouble = own.Error()
		ctx, cancel = context.WithTimeout(ctx, failureLinger)
		defer cancel()
	}
	var err error
	if cfg.Rank == 0 {
		err = m.lead(ctx)
	} else {
		err = m.follow(ctx)
	}
	if own != nil {
		err = own
	}
	if err != nil {
		m.Finish()
		m.Node.Close(0)
		return nil, err
	}
	return m, nil
}

// prepare makes the node and the hello, even if it fails.
func (m *Meeting) prepare(ctx context.Context) error {
	cfg := m.cfg
	nonce := secure.NewKey()
	m.hello = hello{version: version, size: cfg.Size, rank: cfg.Rank, nonce: string(nonce[:8]), settings: cfg.Settings}
	m.hello.Host = cfg.Host
	node := mesh.Config{Rank: cfg.Rank, Network: cfg.Network, PeerTimeout: cfg.PeerTimeout, Log: cfg.Log}
	defer func() {
		m.Node = mesh.New(node)
		m.hello.Addrs = m.Node.Addrs()
	}()

	// A link and a process handle for each neighbour, and some to work with.
	need := uint64(24 + 2*len(overlay.Neighbours(cfg.Rank, cfg.Size)))
	if limit := mesh.DescriptorLimit(); limit < need {
		return fmt.Errorf("the limit on open files is %d, and %d ranks need at least %d each; %s", limit, cfg.Size, need, mesh.LimitRemedy)
	}
	addrs, err := cfg.Network.Addrs(cfg.OnLoopback(), m.address.toward())
	if err != nil {
		return err
	}
	if node.Listeners, err = mesh.ListenAll(ctx, cfg.Network, addrs, 0); err != nil {
		return err
	}
	if cfg.LocalErr != nil {
		return mesh.ExplainLimit(cfg.LocalErr)
	}
	m.hello.Facts = cfg.Info
	if size := len(m.hello.encode()); size > maxHello/2 {
		m.hello.Facts, m.hello.settings = nil, nil
		return fmt.Errorf("this rank's settings and facts take %d bytes, over the limit of %d", size, maxHello/2)
	}
	return nil
}

func (m *Meeting) ownAddrs() []netip.Addr {
	var addrs []netip.Addr
	for _, a := range m.Node.Addrs() {
		addrs = append(addrs, a.Addr())
	}
	return addrs
}

func (m *Meeting) serve(salt []byte) {
	m.Key = secure.Derive(secure.FromToken(m.cfg.Token), "job "+string(salt))
	m.Node.Serve(m.Key, m.answer)
}

// accept ends the wait with what rank 0 decided.
func (m *Meeting) accept(ctx context.Context, n notice) error {
	switch {
	case n.failure != nil && ctx.Err() != nil && !errors.Is(n.failure, ctx.Err()):
		return fmt.Errorf("%w: %w", context.Cause(ctx), n.failure)
	case n.failure != nil:
		return n.failure
	}
	m.Table = n.table
	return nil
}

// Finish waits briefly for the news that this rank is still passing on.
func (m *Meeting) Finish() {
	m.mu.Lock()
	m.finished = true
	m.mu.Unlock()
	timer := time.AfterFunc(time.Second, m.stopSpread)
	m.spreading.Wait()
	timer.Stop()
	m.stopSpread()
}
