package rendezvous

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// ErrStarting tells a replacement that the job's rendezvous is still open.
var ErrStarting = errors.New("the job has not started yet")

var (
	errCancelled = errors.New("the invitation was cancelled")
	errNotKept   = errors.New("the member that answered has no working communicator, or too many newcomers")
)

// memberTimeout is how long a newcomer waits for one member before it tries others.
const memberTimeout = 5 * time.Second

// Applicant is a process that wants to be let into a running job.
type Applicant struct {
	cfg    Config
	secret []byte    // from the store
	known  listing   // the latest from a member
	heard  time.Time // when the job was last known to run
}

// Apply returns an applicant. cfg is complete.
func Apply(cfg Config) *Applicant {
	a := &Applicant{cfg: cfg}
	if cfg.Replacement {
		a.heard = time.Now()
	}
	return a
}

// Await returns once a group has admitted this process. If nothing comes of that,
// the caller closes the node and may call again.
func (a *Applicant) Await(ctx context.Context) (Job, error) {
	for {
		job, err := a.await(ctx)
		if err != errCancelled { //nolint:errorlint // it is never wrapped
			return job, err
		}
	}
}

// await waits under one number, which members may remember afterwards.
func (a *Applicant) await(ctx context.Context) (Job, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m := &meeting{cfg: a.cfg, address: parseAddress(a.cfg.Addr), number: mesh.NewNumber()}
	go m.remind(ctx)
	_ = m.address.resolve(ctx) // it is tried again
	err := m.prepare(ctx)
	var admitted admission
	if err == nil {
		admitted, err = a.wait(ctx, m)
	}
	if err == nil {
		m.Roster, err = mesh.ParseRoster(admitted.roster)
	}
	for err == nil && m.Number(m.Rank) != m.number {
		m.Rank++
		if m.Rank == m.Len() {
			err = wire.ErrMalformed
		}
	}
	if err != nil {
		mesh.CloseAll(m.listeners)
		return Job{}, err
	}
	a.heard = time.Now()
	m.Group, m.port = admitted.group, admitted.port
	m.serve(admitted.salt)
	m.answerQuestions(nil)
	if m.Rank == m.Len()-1 {
		m.publishOrWarn(ctx)
	}
	return m.Job, nil
}

// wait stays checked in until there is an admission.
func (a *Applicant) wait(ctx context.Context, m *meeting) (admission, error) {
	listeners, err := mesh.ListenAll(ctx, a.cfg.Network, m.ownAddrs(), 0)
	if err != nil {
		return admission{}, err
	}
	ctx, end := context.WithCancelCause(ctx)
	w := &waiter{Applicant: a, m: m, hello: m.hello, end: end}
	w.hello.Addrs = mesh.AddrsOf(listeners)
	stop := secure.ServeAll(listeners, secure.ServerConfig{
		Lookup: w.lookup,
		Admit:  func(conn net.Conn, _ []byte) { w.accept(ctx, conn) },
	})
	err = w.stayCheckedIn(ctx)
	end(err)
	stop()
	switch {
	case w.admitted != nil:
		return *w.admitted, nil
	case errors.Is(err, errCancelled):
		err = errCancelled
	}
	return admission{}, err
}

// waiter is one wait in progress.
type waiter struct {
	*Applicant
	m     *meeting
	hello hello // with the addresses that take invitations
	beats uint64
	end   context.CancelCauseFunc

	mu sync.Mutex // guards m.secret

	invited  sync.Mutex // held for one invitation
	admitted *admission
}

func (w *waiter) lookup(claim []byte) (secure.Key, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// Until the store has been read, a job without a token has no key here.
	known := w.cfg.Store == nil || w.cfg.Token != "" || len(w.m.secret) > 0
	return w.m.newcomerKey(), known && bytes.Equal(claim, invitationClaim(w.m.number))
}

// accept takes an invitation, unless it has another.
func (w *waiter) accept(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	if !w.invited.TryLock() {
		return
	}
	defer w.invited.Unlock()
	if ctx.Err() != nil {
		return
	}
	answer, err := mesh.RoundTrip(ctx, conn, w.m.hello.encode())
	if err == nil && len(answer) == 0 {
		return // it was withdrawn
	}
	if admitted, err := parseAdmission(answer); err == nil {
		w.admitted = &admitted
	}
	w.end(errCancelled)
}

// stayCheckedIn moves from member to member, until ctx ends or waiting cannot help.
func (w *waiter) stayCheckedIn(ctx context.Context) error {
	awaited := "a running job"
	var last error
	for tries := 0; ; tries++ {
		w.m.await(awaited)
		conn, err := w.findMember(ctx, last == errNotKept && tries%2 == 1) //nolint:errorlint // it is never wrapped
		if err == nil {
			awaited = "the members to call Grow"
			w.m.await(awaited)
			err = w.checkIn(ctx, conn)
			_ = conn.Close()
		}
		_, refused := err.(*failure) //nolint:errorlint // a member's own word is not wrapped
		switch {
		case ctx.Err() != nil:
			return fmt.Errorf("this newcomer was still waiting for %s: %w", awaited, context.Cause(ctx))
		case refused, errors.Is(err, errStore), errors.Is(err, ErrStarting):
			return err
		case errors.Is(err, secure.ErrWrongKey):
			return fmt.Errorf("this newcomer has no secret in common with the job (%s); give it the job's %s: %w", w.cfg.secretSource(), tokenSetting, err)
		case errors.Is(err, secure.ErrNoTLS):
			return fmt.Errorf("the job is of another release: %w", err)
		case conn == nil && !w.heard.IsZero() && time.Since(w.heard) > w.cfg.PeerTimeout:
			return fmt.Errorf("the job has ended or is out of reach: no member has answered for %v (WEFT_PEER_TIMEOUT): %w", w.cfg.PeerTimeout, err)
		}
		awaited, last = fmt.Sprintf("a running job (%v)", err), err
		secure.Sleep(ctx, secure.Backoff{Min: 5 * time.Millisecond, Max: 200 * time.Millisecond}.Pause(tries))
	}
}

// findMember tries what the store or the address gives, and then the members that it
// has been told of. With others it starts with those, since the address may lead to a
// member that the job has gone on without.
func (w *waiter) findMember(ctx context.Context, others bool) (net.Conn, error) {
	if others {
		if conn, err := w.dial(ctx, w.known); err == nil {
			return conn, nil
		}
	}
	l, err := w.lookUp(ctx)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	w.m.secret = l.secret
	w.mu.Unlock()
	conn, err := w.dial(ctx, l)
	if err == nil {
		return conn, nil
	}
	if tried := dialError(err); w.cfg.Replacement && w.cfg.Store == nil && w.known.name == nil && len(tried) > 0 && errors.Is(tried[len(tried)-1].Err, secure.ErrUnknown) {
		return nil, ErrStarting
	}
	if conn, err := w.dial(ctx, w.known); err == nil {
		return conn, nil
	}
	return nil, err
}

func (w *waiter) lookUp(ctx context.Context) (listing, error) {
	if w.cfg.Store != nil {
		return w.readStore(ctx)
	}
	// The address is a member's own, or else has the port of the rendezvous.
	err := w.m.address.resolve(ctx)
	given := w.m.address.at(w.m.address.addrs)
	var told []netip.AddrPort
	for _, addr := range given {
		if len(told) == 0 && w.m.onRealNetwork() {
			told = askWhere(ctx, addr, []byte(newcomerClaim))
		}
	}
	if len(w.known.members) > 0 {
		err = nil // the name may have gone with its host
	}
	return listing{members: [][]netip.AddrPort{slices.Concat(told, given)}}, err
}

// readStore can do without the store once a member has answered, since the store may
// have gone with a member's host.
func (w *waiter) readStore(ctx context.Context) (listing, error) {
	if len(w.known.members) > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Second)
		defer cancel()
	}
	text, err := w.cfg.Store.Get(ctx, membersKey)
	switch {
	case err != nil && len(w.known.members) > 0:
		return listing{w.known.name, w.secret, w.known.members}, nil
	case err != nil:
		return listing{}, fmt.Errorf("%w: %w", errStore, err)
	}
	b, err := hex.AppendDecode(nil, bytes.TrimSpace(text))
	r := wire.Read(b)
	l := readListing(r)
	if err != nil || r.Err() != nil {
		return l, fmt.Errorf("%w: its key %s does not list members", errStore, membersKey)
	}
	w.secret = l.secret
	return l, nil
}

// dial starts with a random member, which spreads newcomers out.
func (w *waiter) dial(ctx context.Context, l listing) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, memberTimeout)
	defer cancel()
	var addrs []netip.AddrPort
	for _, i := range rand.Perm(len(l.members)) {
		addrs = append(addrs, mesh.Dialable(l.members[i], w.hello.Addrs)...)
	}
	conn, _, err := secure.Dial(ctx, mesh.Target(w.cfg.Network, addrs, w.m.newcomerKey(), append([]byte(newcomerClaim), l.name...)))
	return conn, err
}

// checkIn returns why this member no longer keeps the newcomer's place.
func (w *waiter) checkIn(ctx context.Context, conn net.Conn) error {
	return secure.WithContext(ctx, conn, func() error {
		if err := wire.WriteFrame(conn, w.hello.encode()); err != nil {
			return err
		}
		for {
			w.beats++
			answering, cancel := context.WithTimeout(ctx, min(memberTimeout, w.cfg.PeerTimeout))
			answer, err := mesh.RoundTrip(answering, conn, wire.Message{}.Int(w.m.number).Uint(w.beats))
			cancel()
			r, parseErr := parseReceipt(answer)
			if err := cmp.Or(err, parseErr); err != nil {
				return err
			}
			if r.failure != nil {
				return r.failure
			}
			w.known, w.heard = r.listing, time.Now()
			if !r.kept {
				return errNotKept
			}
			secure.Sleep(ctx, r.beat)
		}
	})
}
