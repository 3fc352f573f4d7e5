package rendezvous

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

// A process of another job, with another secret or of an earlier release is told so
// at once. Rank 0 goes on waiting for its own ranks, unless that was one of them.

// suspectPatience is how long rank 0 waits for a rank from a suspect's address.
const suspectPatience = 5 * time.Second

// suspect is a process that could not prove the secret, and may be a rank all the same.
type suspect struct {
	from     netip.Addr
	why      string
	deadline time.Time
}

// refuseAnotherJob returns nil if h may be of this job.
func (r *root) refuseAnotherJob(h *hello) *failure {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !h.ofAnotherJob(r.jobID) {
		r.jobID = cmp.Or(r.jobID, h.jobID)
		return nil
	}
	const remedy = "give each job its own MASTER_PORT or, if these are one job, every rank the same WEFT_JOB_ID"
	r.hintText = fmt.Sprintf("%s was turned away for having the job id %q, not %q; %s", h.who(), h.jobID, r.jobID, remedy)
	return failuref("another job is meeting at this address: %s has the job id %q, and this rank has %q; %s", r.m.hello.who(), r.jobID, h.jobID, remedy)
}

func (r *root) dropped(t ticket, from net.Addr, cause error) {
	if wrong, ok := errors.AsType[*secure.WrongKeyError](cause); ok {
		why := fmt.Sprintf("it has no secret in common with rank 0 (%s); %s", r.m.cfg.secretSource(), tokenRemedy)
		r.turnedAway(from, why, bytes.Equal(wrong.Claim, t.claim(r.m.cfg)))
	}
	r.m.cfg.Log.Debug("dropped a connection to the rendezvous", "remote", from, "err", cause)
}

// turnedAway notes a process that has proved nothing. No such process can stop a
// job that was given its secret. With the default secret, one that seems to be a
// rank most likely is, on a host with another home.
func (r *root) turnedAway(from net.Addr, why string, seemsOurs bool) {
	addr := mesh.AddrOf(from).Addr()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hintText = fmt.Sprintf("a process at %s was turned away: %s", addr, why)
	if seemsOurs && r.m.cfg.tokenIsDefault() && r.suspect == nil {
		r.suspect = &suspect{addr, r.hintText, time.Now().Add(suspectPatience)}
		r.signal()
	}
}

// refuseEarlierRelease answers a check-in without TLS. Unless the process has
// proved this job's secret, it is a job without a token, or anybody.
func (r *root) refuseEarlierRelease(ctx context.Context, conn net.Conn, proved bool) {
	defer conn.Close()
	h, err := readHello(ctx, conn)
	if err != nil || h.version == version {
		return
	}
	f := h.conflict(&r.m.hello)
	if reply(ctx, conn, welcome{failure: f}) != nil {
		return
	}
	if !proved {
		r.turnedAway(conn.RemoteAddr(), fmt.Sprintf("it has protocol version %d, not %d; run one release of weft everywhere", h.version, version), h.size == r.m.cfg.Size)
		return
	}
	r.mu.Lock()
	r.told[h.nonce] = h.rank
	r.mu.Unlock()
	r.fail(f)
}

// tellEarlierRelease gives a rank 0 without TLS the start of a hello, so that it
// names the versions and stops waiting.
func (m *meeting) tellEarlierRelease(ctx context.Context, t ticket, tried secure.DialError) {
	token := m.cfg.Token
	if m.cfg.tokenIsDefault() {
		token = "" // that release has no default
	}
	h := hello{version: version, size: m.cfg.Size, rank: m.cfg.Rank, Peer: mesh.Peer{Host: m.cfg.Host}, nonce: m.hello.nonce}
	for _, a := range tried {
		if !errors.Is(a.Err, secure.ErrNoTLS) || m.cfg.Rank == 0 {
			continue
		}
		conn, err := m.cfg.Network.Dial(ctx, a.Addr)
		if err != nil {
			continue
		}
		if secure.Prove(ctx, conn, t.key(token), t.name()) == nil {
			_, _ = mesh.RoundTrip(ctx, conn, h.encode())
			_ = wire.WriteFrame(conn, nil)
		}
		_ = conn.Close()
		return
	}
}
