package socket

import (
	"net"
	"slices"

	"github.com/weftccl/weft/internal/host/forkfd"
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

// newSession takes the streams out of Go's poller, which would wake a thread
// for every packet. The first stream is for control. It always closes streams.
func (c *conn) newSession(streams []provedConn) (*session, error) {
	defer closeStreams(streams)
	here, there := addrOf(streams[0].LocalAddr()).Addr(), addrOf(streams[0].RemoteAddr()).Addr()
	local := here == there || here.IsLoopback() // both ends are in one network stack
	s := &session{}
	for i, st := range streams {
		fd, err := forkfd.Detach(st.Conn)
		if err != nil {
			s.close()
			return nil, withRemedy(err)
		}
		s.fds = append(s.fds, fd)
		tune(fd, local, len(c.paths) > 1)
		if i == 0 {
			s.control.fd = fd
		} else {
			s.addStream(fd, st.route, &c.meters[st.local], &c.e.memory)
		}
	}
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

func (s *session) addStream(fd int, via route, m *meter, memory *budget) {
	i := slices.IndexFunc(s.rails, func(r *rail) bool { return r.route == via })
	if i < 0 {
		i = len(s.rails)
		s.rails = append(s.rails, &rail{route: via, index: i, meter: m})
	}
	st := &dataStream{fd: fd, rail: s.rails[i], in: incoming{buf: make([]byte, minReadAhead), budget: memory}}
	st.rail.streams = append(st.rail.streams, st)
	s.streams = append(s.streams, st)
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

// abort resets the streams, which tells the peer and wakes whoever sleeps on them here.
func (s *session) abort() {
	for _, fd := range s.fds {
		reset(fd)
	}
	s.dropPieces()
}

func (s *session) dropPieces() {
	for _, st := range s.streams {
		st.out.end()
		st.in.body = nil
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
