package socket

import (
	"context"
	"encoding/binary"
	"net"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// joinWait is how long a proved stream may take to say what it is for.
const joinWait = time.Minute

func (e *endpoint) find(claim []byte) *conn {
	if len(claim) != len(linkID{}) {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.conns[linkID(claim)]
}

// lookup disowns a connection that has failed, so that its peer stops trying.
func (e *endpoint) lookup(claim []byte) (secure.Key, bool) {
	c := e.find(claim)
	if c == nil {
		return secure.Key{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.key, c.err == nil
}

func (e *endpoint) dropped(from net.Addr, cause error) {
	if outOfDescriptors(cause) {
		e.warnOnce.Do(func() { e.log.Warn("socket: cannot accept a connection", "cause", withRemedy(cause)) })
		return
	}
	e.log.Debug("socket: dropped a connection", "remote", from, "cause", cause)
}

// admit takes a proved stream. One that closes without a word was a probe.
func (e *endpoint) admit(nc net.Conn, claim []byte) {
	if c := e.find(claim); c != nil && !c.dials {
		ctx, cancel := context.WithTimeout(c.life, joinWait)
		defer cancel()
		stop := interrupt(ctx, nc)
		var j join
		err := binary.Read(nc, order, &j)
		if stop() && err == nil && c.gather(nc, j) {
			return
		}
	}
	_ = nc.Close()
}

// gather keeps a stream, if it is wanted, and starts the session that it completes.
func (c *conn) gather(nc net.Conn, j join) (kept bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil || j.Epoch < c.epoch || j.Count < 2 || j.Count > maxLanes+1 ||
		int(j.Listener) >= len(c.e.nics) || int(j.Dialler) >= len(c.remote.NICs) {
		return false
	}
	if j.Epoch > c.epoch {
		closeStreams(c.gathered)
		c.epoch, c.gathered = j.Epoch, make([]stream, j.Count)
	}
	if int(j.Index) >= len(c.gathered) || c.gathered[j.Index].Conn != nil {
		return false
	}
	c.gathered[j.Index] = stream{nc, route{int(j.Listener), int(j.Dialler)}}
	if slices.ContainsFunc(c.gathered, func(st stream) bool { return st.Conn == nil }) {
		return true
	}
	s, err := c.newSession(c.gathered)
	c.gathered = nil
	if err != nil {
		c.e.dropped(nil, err)
		return true
	}
	c.drop()
	s.notes.ackDue = true
	if c.install(s, j.Received) == nil {
		c.flush()
	}
	return true
}
