package socket

import (
	"errors"
	"net"
	"slices"

	"github.com/weftccl/weft/internal/host/forkfd"
	"github.com/weftccl/weft/internal/host/secure"
)

// session is the sockets that carry a connection until one of them fails.
type session struct {
	control controlStream
	streams []*dataStream
	rails   []*rail
	fds     []int // the control stream's, then the data streams'

	// own is set within a host: the stream that carries this end's long segments
	// whole. Two cores that write to one stream keep taking its locks from each other.
	own *dataStream

	queued    int // pieces on all the streams
	first     int // the stream that is written first; it rotates, so that none looks slow for being last
	coalescer coalescer
	balance   balancer
	watched   bool // Arm has given out its descriptors
	sawFIN    bool // on some stream
}

// route names a rail by its NIC at each end, as positions in the two offers.
type route struct{ local, remote int }

// rail is the streams that share a route.
type rail struct {
	route
	index   int
	streams []*dataStream
	gbs     float64
	share   float64 // of each striped segment that this end sends
	meter   *meter
}

// provedConn is a TCP stream that has proved the key, and is not yet part of a session.
type provedConn struct {
	net.Conn
	route
}

func closeStreams(streams []provedConn) {
	for _, st := range streams {
		if st.Conn != nil {
			_ = st.Close()
		}
	}
}

// resetStreams is for streams that the peer may have made a session of: see closedByPeer.
func resetStreams(streams []provedConn) {
	for _, st := range streams {
		if st.Conn != nil {
			raw, _ := secure.Unwrap(st.Conn)
			_ = raw.(*net.TCPConn).SetLinger(0)
		}
	}
	closeStreams(streams)
}

// inOneStack reports whether the kernel has both ends in one network stack.
func (p provedConn) inOneStack() bool {
	there := addrOf(p.RemoteAddr()).Addr()
	return there == addrOf(p.LocalAddr()).Addr() || there.IsLoopback()
}

// withinHost reports whether, as this end sees it, no byte of the streams leaves the
// host. A link's claim alone can only add protection.
func (c *conn) withinHost(streams []provedConn) bool {
	return c.sameHost && !slices.ContainsFunc(streams, func(st provedConn) bool { return !st.inOneStack() })
}

// newSession takes the streams out of TLS, and out of Go's poller, which would wake
// a thread for every packet. The first stream is for control. It always closes streams.
func (c *conn) newSession(streams []provedConn, withinHost bool) (*session, error) {
	defer closeStreams(streams)
	local := streams[0].inOneStack()
	p := protectionFor(c.e.encrypt, withinHost)
	s := &session{}
	for i, st := range streams {
		raw, keys := secure.Unwrap(st.Conn)
		fd, err := forkfd.Detach(raw)
		if err == nil {
			_ = raw.Close() // so that a session never needs more than one spare descriptor
			s.fds = append(s.fds, fd)
			tune(fd, local, len(c.paths) > 1)
			sealer, opener := &s.control.sealer, &s.control.opener
			if i > 0 {
				data := s.addStream(fd, st.route, c)
				sealer, opener = &data.out.codec, &data.in.codec
			}
			err = errors.Join(sealer.init(p, keys.Send), opener.init(p, keys.Receive))
		}
		if err != nil {
			resetStreams(streams)
			s.abort()
			s.close()
			return nil, err
		}
	}
	s.control.fd = s.fds[0]
	s.coalescer = coalescer{fd: s.streams[0].fd, allowed: useCoalescing && c.remote.Coalesces}
	if local && c.askedStreams() == 0 {
		s.own = s.streams[0]
		if c.dials && useStreamEachWay {
			s.own = s.streams[len(s.streams)-1]
		}
	}
	c.rateRails(s.rails)
	s.balance = newBalancer(s.rails)
	return s, nil
}

func (s *session) addStream(fd int, via route, c *conn) *dataStream {
	i := slices.IndexFunc(s.rails, func(r *rail) bool { return r.route == via })
	if i < 0 {
		i = len(s.rails)
		s.rails = append(s.rails, &rail{route: via, index: i, meter: &c.meters[via.local]})
	}
	st := &dataStream{
		fd: fd, rail: s.rails[i], out: outgoing{sealed: loan{pool: c.records}},
		in: incoming{buf: make([]byte, minReadAhead), budget: &c.e.memory, staged: loan{pool: c.records}, checkFirst: c.e.opts.CheckFirst},
	}
	st.rail.streams = append(st.rail.streams, st)
	s.streams = append(s.streams, st)
	return st
}

// rateRails gives each rail the speed of its slower end. Rails that meet at a NIC
// split it.
func (c *conn) rateRails(rails []*rail) {
	var localUses, remoteUses [maxNICs]float64
	for _, r := range rails {
		localUses[r.local]++
		remoteUses[r.remote]++
	}
	var total float64
	for _, r := range rails {
		r.gbs = min(c.e.nics[r.local].GBs/localUses[r.local], c.remote.NICs[r.remote].GBs/remoteUses[r.remote])
		total += r.gbs
	}
	for _, r := range rails {
		r.share = r.gbs / total
	}
}

// closedByPeer reports whether a FIN has come. An end that means to go on only ever
// resets its streams, so that says that the peer has closed, or its process has ended.
func (s *session) closedByPeer() bool {
	for _, st := range s.streams {
		if halfClosed(st.fd) {
			s.sawFIN = true
			st.readByPeer = !unacknowledged(st.fd)
		}
	}
	return s.sawFIN
}

// readByPeer reports whether the peer read all that was written, and then closed.
func (s *session) readByPeer() bool {
	return s.closedByPeer() && s.queued == 0 && !slices.ContainsFunc(s.streams, func(st *dataStream) bool { return !st.readByPeer })
}

// stopWriting resets the control stream, which tells the peer and wakes a driver that sleeps here.
func (s *session) stopWriting() {
	s.sawFIN = s.closedByPeer() || halfClosed(s.control.fd)
	reset(s.control.fd)
	for _, st := range s.streams {
		st.out.end()
	}
}

// abort resets every stream.
func (s *session) abort() {
	for _, fd := range s.fds {
		reset(fd)
	}
	s.dropPieces()
}

func (s *session) dropPieces() {
	for _, st := range s.streams {
		st.out.end()
		st.in.endPiece()
	}
}

func (s *session) close() {
	s.dropPieces()
	for _, st := range s.streams {
		st.in.free()
	}
	for _, fd := range s.fds {
		closeFD(fd)
	}
}
