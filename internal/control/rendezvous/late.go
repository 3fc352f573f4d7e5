package rendezvous

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/forkfd"
	"github.com/weftccl/weft/internal/host/secure"
)

// The rendezvous port closes when start-up ends, since the next Join or another
// program may want it. A process that comes after that would wait out its timeout.
// So rank 0 listens on at a port of its own, which is told to whoever asks at the
// UDP port with the rendezvous port's number. A process that finds no rendezvous asks
// there, checks in, and learns that start-up has failed or that its rank is taken.
//
// A newcomer asks there too, for any member. All the members of a host share that
// port, so it outlives each of them.

const (
	// lateAfter is how long a rank looks for a rendezvous before it asks about an
	// earlier one. A new job whose ranks start together may thus reuse the address.
	lateAfter = 2 * time.Second

	lateAskTimeout = 500 * time.Millisecond
)

// attendance is a rank's place in the rendezvous at one address.
type attendance struct {
	addr string
	rank int
}

// attended holds this process's attendances. Another Join with one of them is the
// next rendezvous, and waits for its rank 0.
var attended sync.Map

// stopTellingFailure ends the answers about this process's latest failed start-up.
// No Close follows a failed Join, so only one is kept.
var stopTellingFailure atomic.Pointer[func()]

func replaceFailure(stop *func()) {
	if previous := stopTellingFailure.Swap(stop); previous != nil {
		(*previous)()
	}
}

func forgetFailure() { replaceFailure(nil) }

// onRealNetwork reports whether there is UDP to ask by.
func (m *meeting) onRealNetwork() bool {
	_, ok := m.cfg.Network.(mesh.TCP)
	return ok
}

// askIfLate calls refuse if a rendezvous that is over turns this rank away.
func (m *meeting) askIfLate(ctx context.Context, refuse func(error)) (stop func()) {
	place := attendance{m.cfg.Addr, m.cfg.Rank}
	if _, again := attended.Load(place); again || !m.onRealNetwork() {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	asking.Go(func() {
		for secure.Sleep(ctx, lateAfter) && !m.found.Load() {
			w, err := m.askEarlier(ctx)
			if err == nil && w.failure != nil && !m.found.Load() {
				refuse(w.failure)
			}
			if err == nil || secure.Rejected(err) {
				return
			}
		}
	})
	return func() {
		cancel()
		asking.Wait()
		if m.found.Load() {
			attended.Store(place, true)
		}
	}
}

// askEarlier checks in with the rank 0 of a rendezvous that is over, if there is one.
func (m *meeting) askEarlier(ctx context.Context) (welcome, error) {
	if t := m.sought.Load(); t != nil {
		for _, addr := range t.addrs {
			if at := askWhere(ctx, addr, t.name()); len(at) > 0 {
				return m.greet(ctx, ticket{addrs: mesh.Dialable(at, m.hello.Addrs), secret: t.secret}, m.hello, mesh.RequestTimeout)
			}
		}
	}
	return welcome{}, errors.New("no answer")
}

// askWhere returns nothing if there is no answer.
func askWhere(ctx context.Context, addr netip.AddrPort, name []byte) []netip.AddrPort {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(addr))
	if err != nil {
		return nil
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, lateAskTimeout)
	defer cancel()
	answer := make([]byte, 32)
	var n int
	err = secure.WithContext(ctx, conn, func() (err error) {
		if _, err = conn.Write(name); err == nil {
			n, err = conn.Read(answer)
		}
		return err
	})
	r := wire.Read(answer[:n])
	if at := mesh.ReadAddrs(r); err == nil && r.Err() == nil {
		return at
	}
	return nil
}

// tellWhere answers askWhere at those of addrs that it can get, with one of the
// addresses that it has for the name.
func tellWhere(addrs []netip.AddrPort, answers map[string][]netip.AddrPort) (stop func()) {
	shared := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
	}}
	var sockets []*net.UDPConn
	for _, addr := range addrs {
		conn, _ := shared.ListenPacket(context.Background(), "udp", addr.String())
		if udp, ok := conn.(*net.UDPConn); ok {
			forkfd.Mark(udp)
			sockets = append(sockets, udp)
			go answerAt(udp, addr.Addr(), answers)
		}
	}
	return func() { mesh.CloseAll(sockets) }
}

func answerAt(conn *net.UDPConn, asked netip.Addr, answers map[string][]netip.AddrPort) {
	request := make([]byte, 16)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(request)
		if err != nil {
			return
		}
		if at := answers[string(request[:n])]; len(at) > 0 {
			best := max(0, slices.IndexFunc(at, func(a netip.AddrPort) bool { return a.Addr() == asked }))
			_, _ = conn.WriteToUDPAddrPort(mesh.AppendAddrs(nil, at[best:best+1]), from)
		}
	}
}

// answerQuestions has a member answer askWhere for as long as its node runs. t is
// the ticket that it came by, if it came at the start.
func (m *meeting) answerQuestions(t *ticket) {
	if !m.onRealNetwork() {
		return
	}
	answers := map[string][]netip.AddrPort{newcomerClaim: m.hello.Addrs}
	var addrs []netip.AddrPort
	if t != nil {
		answers[string(t.name())] = m.Addrs(0)
	}
	if m.root != nil {
		addrs = slices.Clone(t.addrs)
	}
	if m.port != 0 {
		addrs = append(addrs, (&address{port: m.port}).at(slices.Concat(m.address.addrs, m.ownAddrs()))...)
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	m.Node.OnClose(tellWhere(slices.Compact(addrs), answers))
}

// answerLatecomers goes on for as long as the job's node. After a failure that some
// rank has not heard of, it goes on until this process next leads a rendezvous.
func (m *meeting) answerLatecomers(ctx context.Context, t ticket, n notice) {
	switch {
	case !m.onRealNetwork() || len(t.addrs) == 0:
	case n.failure == nil:
		running, cancel := context.WithCancel(context.Background())
		m.Node.OnClose(cancel)
		m.Node.Also(m.lateServer(running, t, func(ctx context.Context, h *hello) *failure { return m.refuseTaken(ctx, n.table, h) }))
	case errors.Is(ctx.Err(), context.Canceled): // the caller wants everything released
	default:
		if untold := m.root.untold(); len(untold) > 0 {
			stop := m.serveLate(t, tellOnce(n.failure, untold))
			replaceFailure(&stop)
		}
	}
}

func (m *meeting) refuseTaken(ctx context.Context, table *mesh.Table, h *hello) *failure {
	if h.rank >= table.Len() {
		return failuref("the job at this address has started with a world size of %d, and this is %s; "+
			"give every rank the same WORLD_SIZE, and each job its own MASTER_PORT or WEFT_JOB_ID", table.Len(), h.who())
	}
	if !m.stillThere(ctx, table.Addrs(h.rank), h) {
		return nil // it may be waiting for the next job
	}
	held := registration{Peer: mesh.Peer{Host: table.Host(h.rank)}}
	return failuref("this rank is taken, in a job that has started: %v", held.claimedBy(h))
}

// tellOnce lets a rank that has heard of the failure wait for another attempt.
func tellOnce(f *failure, untold map[int]bool) func(context.Context, *hello) *failure {
	var mu sync.Mutex
	toldTo := map[int]string{} // nonces, since an answer may be lost
	return func(_ context.Context, h *hello) *failure {
		mu.Lock()
		defer mu.Unlock()
		if nonce, told := toldTo[h.rank]; !untold[h.rank] || told && nonce != h.nonce {
			return nil
		}
		toldTo[h.rank] = h.nonce
		return failuref("start-up at this address failed before this rank came; correct that and start all ranks again: %v", f)
	}
}

// untold returns the ranks that have not heard of the failure.
func (r *root) untold() map[int]bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	ranks := map[int]bool{}
	for rank := range r.expected {
		ranks[rank] = true
	}
	for _, rank := range r.told {
		delete(ranks, rank)
	}
	return ranks
}

// serveLate runs a lateServer without a node. A port that it
// cannot get only leaves latecomers to wait.
func (m *meeting) serveLate(t ticket, judge func(context.Context, *hello) *failure) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	own := m.ownAddrs()
	if len(own) == 0 {
		own = []netip.Addr{t.addrs[0].Addr()} // start-up failed before it chose any
	}
	listeners, _ := mesh.ListenAll(ctx, m.cfg.Network, own[:1], 0)
	stopTelling := tellWhere(t.addrs, map[string][]netip.AddrPort{string(t.name()): mesh.AddrsOf(listeners)})
	stopAccept := secure.ServeAll(listeners, m.lateServer(ctx, t, judge))
	return func() {
		cancel()
		stopTelling()
		stopAccept()
	}
}

// lateServer answers check-ins of this job with what judge says.
func (m *meeting) lateServer(ctx context.Context, t ticket, judge func(context.Context, *hello) *failure) secure.ServerConfig {
	m.root.mu.Lock()
	jobID := m.root.jobID
	m.root.mu.Unlock()
	return t.server(m.cfg, func(conn net.Conn) {
		defer conn.Close()
		h, err := readHello(ctx, conn)
		switch {
		case err != nil:
		case h.ofAnotherJob(jobID):
			_ = reply(ctx, conn, welcome{})
		default:
			_ = reply(ctx, conn, welcome{failure: judge(ctx, &h)})
		}
	})
}
