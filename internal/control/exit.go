package control

import (
	"cmp"
	"math"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// A process that exits after its last call looks like one that was killed, and
// nobody knows how far it got. So a death does not stop calls by itself. It sets
// the group's Fault, and the engine goes on with a call until that is found to need
// the dead rank. The rank that finds this floods the call's number, which fails that
// call and all later ones. Slower ranks can still finish the earlier ones.

const (
	noLimit = math.MaxUint64

	// deathGrace is how long a wait may make no progress after a death. It lets TCP
	// send a lost packet again.
	deathGrace = 400 * time.Millisecond
)

// exit is the first death in a group that had not failed.
type exit struct {
	death *errs.RankError
	when  time.Time
	limit uint64 // the first collective that cannot finish
}

func (e exit) encode() []byte {
	return wire.Message{}.Int(failedExit).Int(e.death.Rank).Text(clip(e.death.Cause.Error())).Uint(e.limit)
}

// noteExit floods a death if it is the first, or if it lowers the limit.
func (m *member) noteExit(death *errs.RankError, limit uint64) {
	switch {
	case m.closed:
	case m.Fault() == nil:
		m.exit = exit{death, time.Now(), limit}
		m.flood()
		if m.Err() == nil {
			m.setFault(death)
		}
	case m.exit.death != nil && limit < m.exit.limit:
		m.exit.limit = limit
		m.flood()
	}
}

// giveUp ends a group that has had a death. This rank will not finish collective
// seq, nor start another.
func (m *member) giveUp(seq uint64) {
	if m.failure == nil && m.Err() == nil {
		m.failure = m.exit.encode()
	}
	m.noteExit(m.exit.death, min(seq, m.started()+1))
	m.end(m.exit.death)
}

// GiveUp says that collective seq has failed here, or another kind of call if seq
// is 0. The group has a Fault. It returns the group's error.
func (m *member) GiveUp(seq uint64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.exit.death != nil {
		m.giveUp(cmp.Or(seq, noLimit))
	}
	return m.Err()
}

// Wait describes a call that goes on after a death.
type Wait struct {
	Seq     uint64        // the collective's number; 0 for a Send or Recv
	Peer    int           // whom it waits for; this rank if nobody
	Stalled time.Duration // since it last made progress

	// PeerFirst says that the dead rank cannot have finished the call unless Peer had
	// started it.
	PeerFirst bool
}

// Died reports whether a member's process is known to have ended.
func (m *member) Died(peer int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.states[peer] == mesh.Dead
}

// CanFinish reports whether a call of a group that has a Fault may yet finish. It
// does not block.
func (d *stalls) CanFinish(w Wait) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.Err() != nil || w.Seq != 0 && w.Seq >= d.exit.limit:
		return false
	case w.Seq == 0 || d.states[w.Peer] == mesh.Dead:
		return min(w.Stalled, time.Since(d.exit.when)) < deathGrace
	case !w.PeerFirst || w.Peer == d.rank:
		return true
	}
	// An answer from before the death would not show that the peer was late.
	if d.checked[w.Peer] == 0 {
		d.checked[w.Peer] = d.query(w.Peer, w.Seq, 0)
	}
	theirs := d.theirs[w.Peer]
	return theirs.query < d.checked[w.Peer] || theirs.started >= w.Seq
}
