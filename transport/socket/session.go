package socket

import (
	"net"
	"slices"
)

// session is the sockets that carry a connection until one of them fails.
type session struct {
	notes noteStream
	lanes []*lane
	rails []*rail
	fds   []int // of the notes and the lanes

	local bool // both ends are in one network stack

	// own is set within a host: the lane that carries this end's long segments
	// whole. Two cores that write to one stream keep taking its locks from each other.
	own *lane

	queued  int // pieces on all the lanes
	turn    int
	buncher buncher
	balance balancer
	watched bool // Arm has given out its descriptors
}

// route names a rail by its NIC at each end, as positions in the two offers.
type route struct{ local, remote int }

// rail is the lanes that share a route.
type rail struct {
	route
	index int
	lanes []*lane
	gbs   float64
	share float64 // of each striped segment that this end sends
	meter *meter
}

// stream is a proved connection that is not yet part of a session.
type stream struct {
	net.Conn
	route
}

func closeStreams(streams []stream) {
	for _, st := range streams {
		if st.Conn != nil {
			_ = st.Close()
		}
	}
}

// newSession takes the streams out of Go's poller, which would wake a thread
// for every packet. The first stream is for notes. It always closes streams.
func (c *conn) newSession(streams []stream) (*session, error) {
	defer closeStreams(streams)
	here, there := addrOf(streams[0].LocalAddr()).Addr(), addrOf(streams[0].RemoteAddr()).Addr()
	s := &session{local: here == there || here.IsLoopback()}
	for i, st := range streams {
		fd, err := detach(st.Conn)
		if err != nil {
			s.close()
			return nil, withRemedy(err)
		}
		s.fds = append(s.fds, fd)
		tune(fd, s.local, len(c.paths) > 1)
		if i == 0 {
			s.notes.fd = fd
		} else {
			s.addLane(fd, st.route, &c.meters[st.local], &c.e.replayBudget)
		}
	}
	s.buncher = buncher{fd: s.lanes[0].fd, allowed: canBunch && c.remote.Bunches}
	if s.local && c.askedStreams() == 0 {
		if s.own = s.lanes[0]; c.dials {
			s.own = s.lanes[len(s.lanes)-1]
		}
	}
	c.label(s.rails)
	s.balance = newBalancer(s.rails)
	return s, nil
}

func (s *session) addLane(fd int, via route, m *meter, memory *budget) {
	i := slices.IndexFunc(s.rails, func(r *rail) bool { return r.route == via })
	if i < 0 {
		i = len(s.rails)
		s.rails = append(s.rails, &rail{route: via, index: i, meter: m})
	}
	l := &lane{fd: fd, rail: s.rails[i], in: incoming{buf: make([]byte, leastAhead), budget: memory}}
	l.rail.lanes = append(l.rail.lanes, l)
	s.lanes = append(s.lanes, l)
}

// label gives each rail the speed of its slower end. Rails that meet at a NIC
// split it.
func (c *conn) label(rails []*rail) {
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
	for _, l := range s.lanes {
		l.out.end()
		l.in.body = nil
	}
}

func (s *session) close() {
	s.dropPieces()
	for _, l := range s.lanes {
		l.in.free()
	}
	for _, fd := range s.fds {
		closeFD(fd)
	}
}
