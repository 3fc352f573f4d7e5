// Package socket is weft's TCP transport.
//
// A connection is a series of sessions. A session is one or more TCP streams
// for data, and a control stream for acknowledgements, rail shares and closing.
// A message takes this path:
//
//  1. send.go cuts it into numbered segments, and logs each until it is
//     acknowledged. Short ones are copied (resend.go).
//  2. A segment is striped into at most one piece for each data stream.
//  3. stream.go writes and reads each piece as a header and a body (wire.go).
//     Between hosts these are records, each encrypted or checksummed (record.go).
//  4. recv.go has the pieces read into the posted buffer. A segment counts as
//     received, and a request as Done, only once all its pieces are whole.
//
// Where there are spare cores, a long message is instead shared (share.go) among
// further connections, called lanes (lane.go), each driven by a worker.
// The workers also share the sums of the bytes that they carry (share.go).
//
// After any error on a stream but a breach of the protocol, both ends drop the
// session, make another over the rails that work (repair.go), and resume from
// the first segment that the receiver lacks. It is striped afresh, so a piece
// means nothing outside its session. A damaged record is such an error (damage.go).
package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/secure"
	"github.com/weftccl/weft/internal/host/workers"
	"github.com/weftccl/weft/transport"
)

// Options configure the transport. The zero value is the default.
type Options struct {
	// Ifname is WEFT_SOCKET_IFNAME: a comma list of interface name prefixes.
	// A leading ^ excludes them, and a leading = makes them whole names.
	Ifname string

	// PortRange is WEFT_PORT_RANGE, such as "40000-40099".
	PortRange string

	// Toward, if valid, is an address that this host must reach, such as the
	// rendezvous. The interface that routes to it is always a candidate.
	Toward netip.Addr

	// Streams is how many TCP streams share each rail, up to 16. With 0, it is
	// one for every 25 Gbit/s, up to 4, and two within a host. A connection takes
	// the larger of its two ends' numbers.
	Streams int

	// Workers is how many threads share each long message, up to transport.MaxWorkers;
	// with 1, the caller's does it all. With 0, it is each link's own number. A
	// connection takes the smaller of its two ends' numbers.
	Workers int

	// PeerTimeout is for callers with no other way to learn of a dead peer. It
	// fails a connection that has had no path for this long, or whose peer's
	// ports have been closed for a second. With 0, a connection keeps trying.
	PeerTimeout time.Duration

	// CheckFirst is for callers that read a receive's buffer before it is Done, as
	// NCCL's kernels do. Bytes then reach it only after their check, which costs a copy.
	CheckFirst bool
}

// New returns the transport named "socket".
func New(opts Options) transport.Transport { return tcp{opts} }

type tcp struct{ opts Options }

func (tcp) Name() string { return "socket" }

// Confidential implements transport.Confidential.
func (tcp) Confidential() bool { return true }

func (t tcp) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	if t.opts.Streams < 0 || t.opts.Streams > maxRailStreams {
		return nil, fmt.Errorf("%d streams a rail: want 1 to %d, or 0 for the default", t.opts.Streams, maxRailStreams)
	}
	if t.opts.Workers < 0 || t.opts.Workers > transport.MaxWorkers {
		return nil, fmt.Errorf("%d workers: want 1 to %d, or 0 for the default", t.opts.Workers, transport.MaxWorkers)
	}
	ports, err := netif.ParsePortRange(t.opts.PortRange)
	if err != nil {
		return nil, err
	}
	found, err := netif.Choose(netif.Options{Ifname: t.opts.Ifname, Loopback: env.Loopback, Toward: t.opts.Toward})
	if err != nil {
		return nil, err
	}
	e := &endpoint{opts: t.opts, log: env.Log, loopback: env.Loopback, encrypt: env.Encrypt, conns: map[linkID]*conn{}}
	if e.log == nil {
		e.log = slog.Default()
	}
	e.outage = cmp.Or(t.opts.PeerTimeout, env.PeerTimeout, 30*time.Second)
	e.life, e.stop = context.WithCancel(context.WithoutCancel(ctx))
	e.memory.add(memoryLimit)
	if err := e.openNICs(ctx, found, ports, env.Place); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	e.watcher.Go(e.watch)
	return e, nil
}

type endpoint struct {
	opts     Options
	log      *slog.Logger
	loopback bool
	encrypt  transport.Encryption
	outage   time.Duration // the longest that Connect outlasts

	devices []transport.Device
	nics    []nic // the devices in use, and then those for peers that they do not reach
	servers []*secure.Server

	memory    budget // for resend and read-ahead buffers
	pipes     pipePool
	records   recordPool
	workers   workers.Pool
	perWorker [transport.MaxWorkers]perWorker
	waits     atomic.Uint64 // segments that had not come when first looked for

	life    context.Context
	stop    context.CancelFunc
	watcher sync.WaitGroup

	mu    sync.Mutex
	conns map[linkID]*conn
}

func (e *endpoint) Devices() []transport.Device { return slices.Clone(e.devices) }

func (e *endpoint) Close() error {
	e.stop()
	var err error
	for _, server := range e.servers {
		err = errors.Join(err, server.Close())
	}
	e.servers = nil
	e.watcher.Wait()
	for _, c := range e.openConns(nil) {
		c.release()
	}
	e.workers.Close()
	e.pipes.close()
	return err
}

func (e *endpoint) openConns(conns []*conn) []*conn {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.AppendSeq(conns, maps.Values(e.conns))
}
