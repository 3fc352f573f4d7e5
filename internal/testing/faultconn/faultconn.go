// Package faultconn is a transport between goroutines of one process, for tests
// and simulations. It uses no descriptor, so thousands of ranks fit.
package faultconn

import (
	"context"
	"errors"
	"hash/fnv"
	"io"
	"math/rand/v2"
	"sync"

	"github.com/weftccl/weft/transport"
)

var errRefused = errors.New("faultconn: connection refused")

// Options shape a transport. The zero value is prompt and never fails.
type Options struct {
	// Name is "mem" if empty.
	Name string

	// Seed, unless it is 0, makes connections as awkward as the Conn contract
	// allows: calls stall at random, long messages move in random pieces, sends
	// finish out of order, and only an idle connection buffers a message.
	Seed uint64

	// Refuse is the chance, from 0 to 1, that an end refuses a Connect.
	Refuse float64

	// OnConnect sees each end as it is made, to count its traffic or break it.
	OnConnect func(peer string, c *Conn)
}

// New returns a transport that connects to any other in the process.
func New(opts Options) transport.Transport {
	if opts.Name == "" {
		opts.Name = "mem"
	}
	return memTransport{opts}
}

// Pipe returns the two ends of a prompt connection.
func Pipe() (a, b transport.Conn) { return SeededPipe(0) }

// SeededPipe is Pipe with the behaviour that Options.Seed describes.
func SeededPipe(seed uint64) (a, b *Conn) {
	a, b = newPair()
	a.random, b.random = newRandom(seed, 0), newRandom(seed, 1)
	return a, b
}

func newRandom(seed, stream uint64) *rand.Rand {
	if seed == 0 {
		return nil
	}
	return rand.New(rand.NewPCG(seed, stream))
}

type memTransport struct{ opts Options }

func (t memTransport) Name() string { return t.opts.Name }

func (t memTransport) Open(context.Context, transport.Env) (transport.Endpoint, error) {
	return &endpoint{opts: t.opts, connects: map[string]uint64{}}, nil
}

type endpoint struct {
	opts Options

	mu       sync.Mutex
	connects map[string]uint64 // by peer
}

// waiting holds, by link key, the ends that their owners have yet to take.
var waiting sync.Map

func (e *endpoint) Devices() []transport.Device {
	return []transport.Device{{Name: "memory", GBs: 10, Assumed: true, PathGBs: 10, Near: true, Used: true, Reason: "in process"}}
}

func (e *endpoint) Close() error { return nil }

func (e *endpoint) Connect(_ context.Context, link transport.Link) (transport.Conn, error) {
	stream := e.nextStream(link.Peer)
	if rand.New(rand.NewPCG(e.opts.Seed, ^stream)).Float64() < e.opts.Refuse {
		return nil, errRefused
	}
	connect := takeEnd
	if link.First {
		connect = offerEnd
	}
	c, err := connect(link)
	if err != nil {
		return nil, err
	}
	c.random = newRandom(e.opts.Seed, stream)
	if e.opts.OnConnect != nil {
		e.opts.OnConnect(link.Peer, c)
	}
	return c, nil
}

// nextStream numbers a connection by its peer and not by the order among peers,
// which the scheduler decides, so that a seed replays.
func (e *endpoint) nextStream(peer string) uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.connects[peer]++
	h := fnv.New64a()
	h.Write([]byte(peer))
	return h.Sum64() + e.connects[peer]
}

func offerEnd(link transport.Link) (*Conn, error) {
	mine, theirs := newPair()
	waiting.Store(link.Key, theirs)
	defer waiting.Delete(link.Key)
	signal := []byte{1}
	if _, err := link.Side.Write(signal); err != nil {
		return nil, err
	}
	_, err := io.ReadFull(link.Side, signal)
	return mine, err
}

func takeEnd(link transport.Link) (*Conn, error) {
	signal := []byte{0}
	if _, err := io.ReadFull(link.Side, signal); err != nil {
		return nil, err
	}
	left, _ := waiting.LoadAndDelete(link.Key)
	c, ok := left.(*Conn)
	if !ok {
		return nil, errors.New("faultconn: the peer is not in this process")
	}
	_, err := link.Side.Write(signal)
	return c, err
}
