package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/overlay"
)

// maxText bounds the text of a cause or a call on the wire.
const maxText = 4096

// member is all that the parts of a group share: this rank's number, a way to
// send and to wait, and what has failed or left. A failure is found by a few
// ranks, and flooded to the rest along the overlay.
type member struct {
	id         uint64
	rank, size int
	neighbours []int
	timeout    time.Duration
	log        *slog.Logger

	// The owner sets these.
	host     func(rank int) string
	memberID func(rank int) int
	transmit func(peer int, msg []byte) error
	refusing func(peer int) error // see mesh.Node.Refusing
	started  func() uint64        // how many collectives this rank has
	onEnd    func()               // called when fault is set, and when err is

	err, fault atomic.Pointer[error] // fault is set first; see exit.go
	done       chan struct{}

	mu       *sync.Mutex
	changed  *sync.Cond // on mu, after every event
	closed   bool
	failure  []byte // err as a message
	exit     exit
	someLeft bool    // some member is known to have closed
	parent   *member // from Sub until Opened
	inParent []int   // the members' ranks in the group that this one came of
	gone     map[int]departure
	states   map[int]mesh.State // as the mesh last reported
}

// departure records that a member has closed or died.
type departure struct {
	when    time.Time
	cause   error
	orderly bool // it said so itself, and its last report is complete
	goesOn  bool // it may be in a smaller group
}

func newMember(id uint64, rank, size int, cfg Config, mu *sync.Mutex) *member {
	return &member{
		id: id, rank: rank, size: size, neighbours: overlay.Neighbours(rank, size), timeout: cfg.Timeout, log: cfg.Log,
		memberID: func(rank int) int { return rank },
		done:     make(chan struct{}), mu: mu, changed: sync.NewCond(mu), gone: map[int]departure{}, states: map[int]mesh.State{},
	}
}

// Rank returns this member's rank.
func (m *member) Rank() int { return m.rank }

// Size returns the number of members.
func (m *member) Size() int { return m.size }

// Err returns why the group has failed, ErrClosed if it has only been closed, or nil.
func (m *member) Err() error {
	if err := m.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Fault is Err, except that it reports a member's death at once, while calls in
// which that member had done its part may still finish.
func (m *member) Fault() error {
	if err := m.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// Done is closed once Fault is not nil.
func (m *member) Done() <-chan struct{} { return m.done }

func (m *member) left(peer int) bool { return m.gone[peer].cause != nil }

func (m *member) message(kind int) wire.Message {
	return wire.Message{}.Uint(m.id).Int(kind).Int(m.rank)
}

func (m *member) send(peer int, msg []byte) {
	if m.left(peer) {
		return
	}
	if err := m.transmit(peer, msg); err != nil {
		m.blame(m.rank, fmt.Errorf("sending to rank %d: %w", peer, err))
	}
}

// await releases the lock until ready, which it asks after every event. It
// reports false if ctx ends or the limit passes first.
func (m *member) await(ctx context.Context, limit time.Duration, ready func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.changed.Broadcast()
	})()
	for !ready() {
		if ctx.Err() != nil {
			return false
		}
		m.changed.Wait()
	}
	return true
}

func (m *member) rankError(rank int, cause error) *errs.RankError {
	return &errs.RankError{Rank: rank, ID: m.memberID(rank), Host: m.host(rank), Cause: cause}
}

// identify fills in the IDs of a new mismatch. It does not write to one that others may have.
func (m *member) identify(e *errs.MismatchError) *errs.MismatchError {
	if ids := [2]int{m.memberID(e.Ranks[0]), m.memberID(e.Ranks[1])}; e.IDs != ids {
		e.IDs = ids
	}
	return e
}

func (m *member) blame(rank int, cause error) { m.fail(m.rankError(rank, cause)) }

// Abort fails the group everywhere, naming this rank and the cause. It does not block.
func (m *member) Abort(cause error) {
	m.Fail(m.rankError(m.rank, cmp.Or(cause, errors.New("aborted"))))
}

// Fail fails the group everywhere with a *MismatchError or a *RankError. Any
// other error is put down to this rank. The first failure stands.
func (m *member) Fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(err)
}

// end sets the group's error, unless it has one.
func (m *member) end(err error) {
	if m.err.CompareAndSwap(nil, &err) {
		m.setFault(err)
	}
}

func (m *member) setFault(err error) {
	if m.fault.Swap(&err) == nil {
		close(m.done)
	}
	m.changed.Broadcast()
	m.onEnd()
}

// How a failure's message starts.
const (
	failedRank = iota
	failedMismatch
	failedExit
	failedKinds
)

// fail ends the group and floods the reason.
func (m *member) fail(err error) {
	if e, ok := err.(*errs.MismatchError); ok { //nolint:errorlint // see below
		err = m.identify(e)
	}
	if m.Err() != nil || m.failure != nil {
		return
	}
	// Only the outermost error counts: a cause may be another group's failure.
	if e, ok := err.(*errs.MismatchError); ok { //nolint:errorlint // see above
		m.failure = wire.Message{}.Int(failedMismatch).Int(e.Ranks[0]).Int(e.Ranks[1]).Text(clip(e.Calls[0])).Text(clip(e.Calls[1]))
	} else if m.exit.death != nil {
		m.giveUp(noLimit) // whatever follows a death is put down to it
		return
	} else {
		e, ok := err.(*errs.RankError) //nolint:errorlint // see above
		if !ok || e.Rank < 0 || e.Rank >= m.size {
			e = m.rankError(m.rank, err)
		} else if e.ID != m.memberID(e.Rank) {
			e = m.rankError(e.Rank, e.Cause)
		}
		err = e
		m.failure = wire.Message{}.Int(failedRank).Int(e.Rank).Text(clip(fmt.Sprint(e.Cause)))
	}
	m.flood()
	m.end(err)
	m.log.Debug("the communicator has failed", "err", err)
}

// flood comes before an error is set, since the caller may exit on seeing that.
func (m *member) flood() {
	for _, peer := range m.neighbours {
		m.sendFailure(peer)
	}
}

func (m *member) sendFailure(peer int) { m.send(peer, append(m.message(kindFailure), m.account()...)) }

// account returns the group's fault as a message, or nil.
func (m *member) account() []byte {
	if m.exit.death == nil || len(m.failure) > 0 && m.failure[0] != failedExit {
		return m.failure
	}
	return m.exit.encode()
}

// receiveFailure returns the failure if it is another rank's death.
func (m *member) receiveFailure(r *wire.Reader) (death *errs.RankError) {
	kind := r.Below(failedKinds)
	if kind == failedMismatch {
		e := &errs.MismatchError{Ranks: [2]int{r.Below(m.size), r.Below(m.size)}, Calls: [2]string{r.Text(), r.Text()}}
		if r.Err() == nil {
			m.fail(e)
		}
		return nil
	}
	e := m.rankError(r.Below(m.size), errors.New(r.Text()))
	limit := uint64(noLimit)
	if kind == failedExit {
		limit = r.Uint()
	}
	switch {
	case r.Err() != nil:
	case kind == failedRank || e.Rank == m.rank:
		m.fail(e)
	default:
		m.noteExit(e, limit)
		return e
	}
	return nil
}

// shown returns the number by which the caller knows a member. Until a group from
// Sub has opened, the caller has only its parent.
func (m *member) shown(rank int) int {
	if m.parent != nil {
		return m.inParent[rank]
	}
	return rank
}

// asMembers gives the IDs of some ranks, to follow their numbers, if those differ.
func (m *member) asMembers(ranks []int) string {
	if !slices.ContainsFunc(ranks, func(rank int) bool { return m.memberID(rank) != m.shown(rank) }) {
		return ""
	}
	var ids []int
	for _, rank := range ranks {
		ids = append(ids, m.memberID(rank))
	}
	slices.Sort(ids)
	return " (member" + strings.TrimPrefix(human.Ranks(ids), "rank") + ")"
}

// parentErr returns the failure of the parent of a group that has not opened.
func (m *member) parentErr() error {
	if m.parent == nil || m.parent.account() == nil {
		return nil
	}
	return m.parent.Fault()
}

func clip(text string) string { return human.Clip(text, maxText) }
