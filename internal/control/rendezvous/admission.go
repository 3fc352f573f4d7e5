package rendezvous

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// A newcomer checks in with any member of a running job, and stays connected while
// it waits. That gives it nothing. A group that grows invites it, over a connection
// to the newcomer's own listeners, and only then sends the salt of the job's key.

const (
	// membersKey is where a store lists some members. Rank 0 sets it at the start,
	// and each newcomer again, so no member needs the store after it has joined.
	membersKey = "weft-members"

	maxListed = 64 // members in a listing
	maxBeat   = time.Second

	newcomerClaim = "newcomer"
)

// listing says how to check in with a running job.
type listing struct {
	name    []byte // the job's; empty if it is not known yet
	secret  []byte // only in a store, and only for a job without a token
	members [][]netip.AddrPort
}

func (l listing) key(token string) secure.Key {
	return secure.Derive(secure.FromToken(token), "newcomer "+string(l.secret))
}

func (l listing) appendTo(m wire.Message) wire.Message {
	m = m.Bytes(l.name).Bytes(l.secret).Int(len(l.members))
	for _, addrs := range l.members {
		m = mesh.AppendAddrs(m, addrs)
	}
	return m
}

func readListing(r *wire.Reader) listing {
	l := listing{name: r.Bytes(), secret: r.Bytes()}
	for range r.Below(maxListed + 1) {
		l.members = append(l.members, mesh.ReadAddrs(r))
	}
	return l
}

// Sample returns the addresses of some of size members, evenly spread.
func Sample(size int, addrs func(rank int) []netip.AddrPort) [][]netip.AddrPort {
	sample := make([][]netip.AddrPort, min(size, maxListed))
	for i := range sample {
		sample[i] = addrs(i * size / len(sample))
	}
	return sample
}

func (m *meeting) jobName() []byte {
	name := secure.Derive(m.Key, "name for newcomers")
	return name[:8]
}

func (m *meeting) newcomerKey() secure.Key { return listing{secret: m.secret}.key(m.cfg.Token) }

const notListed = "cannot list the members in the store, so a newcomer may not find the job there"

func (m *meeting) publishOrWarn(ctx context.Context) {
	if err := m.publish(ctx); err != nil {
		m.cfg.Log.Warn(notListed, "err", err)
	}
}

// publish lists the members in the store. The job runs without that.
func (m *meeting) publish(ctx context.Context) error {
	if m.cfg.Store == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, mesh.RequestTimeout)
	defer cancel()
	l := listing{m.jobName(), m.secret, Sample(m.Len(), m.Addrs)}
	return m.cfg.Store.Set(ctx, membersKey, hex.AppendEncode(nil, l.appendTo(nil)))
}

// Newcomer is what members know of a process that waits.
type Newcomer struct {
	Number int // in the mesh, if it is let in
	Addrs  []netip.AddrPort

	// Later news has a higher Version. Each holds for its Lease.
	Version uint64
	Lease   time.Duration
	Gone    bool
}

// AppendTo appends what ReadNewcomer reads.
func (n Newcomer) AppendTo(m wire.Message) wire.Message {
	return mesh.AppendAddrs(m.Int(n.Number), n.Addrs).Uint(n.Version).Int(int(n.Lease)).Bool(n.Gone)
}

// ReadNewcomer undoes AppendTo.
func ReadNewcomer(r *wire.Reader) Newcomer {
	return Newcomer{mesh.ReadNumber(r), mesh.ReadAddrs(r), r.Uint(), time.Duration(r.Below(1 << 62)), r.Bool()}
}

// Waitlist is the part of a member that keeps track of newcomers.
type Waitlist interface {
	// Update takes news of one, and reports whether there is room for it.
	Update(Newcomer) bool

	// Members returns a Sample, and whether they are in a communicator that works.
	Members() (sample [][]netip.AddrPort, sound bool)
}

// receipt answers a newcomer's check-in, and each of its beats.
type receipt struct {
	failure *failure
	kept    bool // or else it should try another member
	beat    time.Duration
	listing
}

func (r receipt) encode() []byte {
	return r.appendTo(appendFailure(nil, r.failure).Bool(r.kept).Int(int(r.beat)))
}

func parseReceipt(b []byte) (receipt, error) {
	r := wire.Read(b)
	if f := readFailure(r); f != nil {
		return receipt{failure: f}, r.Err()
	}
	return receipt{kept: r.Bool(), beat: time.Duration(r.Below(int(maxBeat) + 1)), listing: readListing(r)}, r.Err()
}

// AcceptNewcomers lets newcomers check in with this member, for as long as its node runs.
func (j Job) AcceptNewcomers(waitlist Waitlist) {
	m := j.meeting
	key, named := m.newcomerKey(), append([]byte(newcomerClaim), m.jobName()...)
	j.Node.Also(secure.ServerConfig{
		Lookup: func(claim []byte) (secure.Key, bool) {
			return key, string(claim) == newcomerClaim || bytes.Equal(claim, named)
		},
		Admit: func(conn net.Conn, _ []byte) { m.attend(conn, waitlist) },
	})
}

// attend vouches for a newcomer for as long as it beats.
func (m *meeting) attend(conn net.Conn, waitlist Waitlist) {
	h, err := readHello(context.Background(), conn)
	if err != nil {
		return
	}
	if f := m.refuseNewcomer(&h, !mesh.AddrOf(conn.RemoteAddr()).Addr().IsLoopback()); f != nil {
		m.cfg.Log.Warn("refused a newcomer", "cause", f)
		if wire.WriteFrame(conn, receipt{failure: f}.encode()) == nil {
			_, _ = io.CopyN(io.Discard, conn, maxHello) // to close with its beat unread would reset the connection
		}
		return
	}
	n := Newcomer{Addrs: h.Addrs, Lease: m.cfg.PeerTimeout}
	var updated time.Time
	defer func() {
		if !updated.IsZero() {
			n.Version++
			n.Gone = true
			waitlist.Update(n)
		}
	}()
	for kept := true; kept; {
		_ = conn.SetDeadline(time.Now().Add(n.Lease))
		beat, err := wire.ReadFrame(conn, 32)
		r := wire.Read(beat)
		number, count := mesh.ReadNumber(r), r.Uint()
		if err != nil || r.Err() != nil {
			return
		}
		answer := receipt{beat: min(n.Lease/4, maxBeat), listing: listing{name: m.jobName()}}
		answer.members, kept = waitlist.Members()
		if kept && time.Since(updated) >= n.Lease/4 {
			n.Number, n.Version = number, 2*count
			updated = time.Now()
			kept = waitlist.Update(n)
		}
		answer.kept = kept
		if wire.WriteFrame(conn, answer.encode()) != nil {
			return
		}
	}
}

func (m *meeting) refuseNewcomer(h *hello, remote bool) *failure {
	own := m.hello
	h.name, own.name = "the newcomer", fmt.Sprint("member ", m.ID(m.Rank))
	h.size = own.size
	if h.ofAnotherJob(m.cfg.JobID) {
		return failuref("this is another job: %s has the job id %q, and %s has %q; give it the job's WEFT_JOB_ID", own.who(), m.cfg.JobID, h.who(), h.jobID)
	}
	f := h.conflict(&own)
	if f == nil && remote && h.Host != own.Host {
		f = onlyLoopback(h)
	}
	if f != nil && f.rank >= 0 {
		return failuref("%s: %s", h.who(), f.text)
	}
	return f
}

// Invitation holds a newcomer for one group, until Admit or Withdraw.
type Invitation struct {
	mesh.Member // without an ID
	meeting     *meeting
	conn        net.Conn
}

// ErrGone says that a newcomer no longer listens.
var ErrGone = errors.New("the newcomer has gone")

// Invite fails if the newcomer does not answer, or another group holds it.
func (j Job) Invite(ctx context.Context, n Newcomer) (*Invitation, error) {
	m := j.meeting
	conn, _, err := secure.Dial(ctx, mesh.Target(m.cfg.Network, mesh.Dialable(n.Addrs, m.hello.Addrs), m.newcomerKey(), invitationClaim(n.Number)))
	if tried := dialError(err); len(tried) > 0 && !slices.ContainsFunc(tried, func(a secure.Attempt) bool { return !a.Refused }) {
		return nil, fmt.Errorf("%w: %w", ErrGone, err)
	}
	if err != nil {
		return nil, err
	}
	h, err := readHello(ctx, conn)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return &Invitation{mesh.Member{Peer: h.Peer, Number: n.Number}, m, conn}, nil
}

func invitationClaim(number int) []byte { return wire.Message("invitation").Int(number) }

// Withdraw lets the newcomer go on waiting. No other member may have heard of the invitation.
func (i *Invitation) Withdraw() {
	_ = wire.WriteFrame(i.conn, nil) // if this is lost, it checks in afresh
	i.Cancel()
}

// Cancel has the newcomer check in afresh, under another number.
func (i *Invitation) Cancel() { _ = i.conn.Close() }

// Admit gives the newcomer the job's key, and its place in a group.
func (i *Invitation) Admit(ctx context.Context, group uint64, roster []byte) error {
	defer i.Cancel()
	a := admission{i.meeting.salt, i.meeting.port, group, roster}
	return secure.WithContext(ctx, i.conn, func() error { return wire.WriteFrame(i.conn, a.encode()) })
}

type admission struct {
	salt   []byte
	port   uint16 // of the rendezvous address
	group  uint64
	roster []byte
}

func (a admission) encode() []byte {
	return wire.Message{}.Bytes(a.salt).Int(int(a.port)).Uint(a.group).Bytes(a.roster)
}

func parseAdmission(b []byte) (admission, error) {
	r := wire.Read(b)
	return admission{r.Bytes(), uint16(r.Below(1 << 16)), r.Uint(), r.Bytes()}, r.Err()
}
