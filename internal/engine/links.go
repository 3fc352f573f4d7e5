package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/testing/faultconn"
	"github.com/weftccl/weft/transport"
)

// A pair of ranks has a connection for collectives, and one for point-to-point
// traffic each way, so that every connection belongs to one queue.
const (
	collectiveLane = iota
	upwardLane     // from the lower rank to the higher
	downwardLane
	lanes
)

// link is a connection that is made in the background, on first use by either end.
type link struct {
	peer  int
	ready chan struct{} // closed once the next fields are set

	conn      transport.Conn
	transport string
	err       error

	side io.Closer
	once sync.Once

	// For the driver alone.
	pass uint64 // the last pass that polled or armed it
	lost error
}

func (l *link) isReady() bool {
	select {
	case <-l.ready:
		return true
	default:
		return false
	}
}

// close ends a ready link. Sends that are done get until ctx ends to arrive.
func (l *link) close(ctx context.Context) (err error) {
	l.once.Do(func() {
		if l.conn != nil {
			err = l.conn.Close(ctx)
		}
		if l.side != nil {
			_ = l.side.Close() // only unblocks its readers
		}
	})
	return err
}

func (l *link) abort() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.close(ctx) // the call is failing already, with a better error
}

type linkKey struct{ peer, lane int }

// links holds a communicator's connections.
type links struct {
	comm   *Comm
	ctx    context.Context // ends the connection attempts
	cancel context.CancelFunc

	mu  sync.Mutex
	all map[linkKey]*link
}

func newLinks(c *Comm) *links {
	ls := &links{comm: c, all: map[linkKey]*link{}}
	ls.ctx, ls.cancel = context.WithCancel(context.Background())
	return ls
}

// get returns a link, which may not be ready.
func (ls *links) get(peer, lane int) *link {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	key := linkKey{peer, lane}
	if l := ls.all[key]; l != nil {
		return l
	}
	l := &link{peer: peer, ready: make(chan struct{})}
	switch {
	case ls.ctx.Err() != nil:
		l.err = ErrClosed
		close(l.ready)
		return l
	case peer == ls.comm.rank:
		// What goes into one lane comes out of the other.
		other := &link{peer: peer, ready: l.ready, transport: "self"}
		l.transport = other.transport
		l.conn, other.conn = faultconn.Pipe()
		ls.all[linkKey{peer, upwardLane + downwardLane - lane}] = other
		close(l.ready)
	default:
		go ls.connect(l, lane)
	}
	ls.all[key] = l
	return l
}

func (ls *links) connect(l *link, lane int) {
	defer close(l.ready)
	c := ls.comm
	side := c.group.Stream(l.peer, lane)
	l.side = side
	stop := context.AfterFunc(ls.ctx, func() { _ = side.Close() })
	defer stop()

	var choice transport.Choice
	l.conn, choice, l.err = c.node.registry.Connect(ls.ctx, transport.Link{
		Side: side, First: c.rank < l.peer,
		Key:      c.group.Key(fmt.Sprintf("link %d %d %d", min(c.rank, l.peer), max(c.rank, l.peer), lane)),
		Peer:     fmt.Sprintf("rank %d on %s", l.peer, c.group.Host(l.peer)),
		SameHost: c.facts(l.peer).Host == c.facts(c.rank).Host,
	})
	l.transport = choice.Transport
}

// ready lists the links that have a connection.
func (ls *links) ready() []*link {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	var ready []*link
	for _, l := range ls.all {
		if l.isReady() && l.err == nil {
			ready = append(ready, l)
		}
	}
	return ready
}

// close ends every link, all at once, since each may wait for its peer.
func (ls *links) close(ctx context.Context) error {
	ls.mu.Lock()
	ls.cancel()
	ls.mu.Unlock()

	errs := make(chan error, len(ls.all))
	for _, l := range ls.all {
		go func() {
			<-l.ready
			errs <- l.close(ctx)
		}()
	}
	var all error
	for range ls.all {
		all = errors.Join(all, <-errs)
	}
	return all
}

// connected waits until a link is ready for use.
func (d *driver) connected(l *link) error {
	if !l.isReady() {
		stall := d.stall(time.Now(), l.peer)
		defer stall.end()
		tick := time.NewTicker(shortestSleep)
		defer tick.Stop()
		for !l.isReady() {
			select {
			case <-l.ready:
			case <-tick.C:
				if err := d.interrupted(); err != nil {
					return err
				}
				stall.report()
			}
		}
	}
	if l.err == nil {
		return nil
	}
	switch _, setting := errors.AsType[*transport.SettingError](l.err); {
	case d.comm.closed.Load():
		return d.interrupted()
	case setting:
		return d.comm.giveUp(l.err)
	default:
		return d.comm.group.Blame(l.peer, l.err)
	}
}
