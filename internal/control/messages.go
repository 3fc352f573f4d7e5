package control

import (
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// A message starts with its group's id, its kind and its sender's rank.
const (
	kindFailure = iota
	kindLeave
	kindSomeLeft
	kindStream
	kindGather
	kindResult
	kindQuery
	kindReport
	kindWaitChain
	kindAgree
	kindTally
	kindProbe
	kindNewcomer // for the job, whatever the group
	kinds
)

// receive hands a message to the part that it is for.
func (g *Group) receive(peer, kind int, r *wire.Reader) {
	switch kind {
	case kindFailure:
		g.noteDeath(g.receiveFailure(r))
	case kindLeave:
		g.receiveLeave(peer, r)
	case kindSomeLeft:
		g.noteSomeLeft(peer)
	case kindStream:
		g.receiveChunk(peer, r)
	case kindGather, kindResult:
		g.receivePayloads(peer, kind, r)
	case kindQuery:
		g.receiveQuery(peer, r)
	case kindReport:
		g.receiveReport(peer, r)
	case kindWaitChain:
		g.receiveWaitChain(r)
	case kindProbe:
		g.receiveProbe(r)
	case kindTally:
		g.receiveTally(peer, r)
	case kindAgree:
		g.receiveAgreement(peer, r.Rest(), r)
	}
	if r.Err() != nil {
		g.blame(peer, fmt.Errorf("it sent a %w", r.Err()))
	}
	g.changed.Broadcast()
}

// noteDeath tells the rest of the job of a death that another rank saw.
func (g *Group) noteDeath(death *errs.RankError) {
	if death != nil {
		g.job.Node.Died(g.jobRank(death.Rank), death.Cause)
	}
}

// leaveMessage holds all that a member can still be asked for: why the group
// failed, how it shrank, and the member's last calls.
func (g *Group) leaveMessage() []byte {
	return g.describe(latest, briefHistory).appendTo(g.message(kindLeave).Bytes(g.account()).Bytes(g.agreement.Decision()).Bool(g.shrunk || g.tentative))
}

func (g *Group) receiveLeave(peer int, r *wire.Reader) {
	failure, decision := r.Bytes(), r.Bytes()
	shrunk := r.Bool()
	if len(failure) > 0 {
		g.noteDeath(g.receiveFailure(wire.Read(failure)))
	}
	if len(decision) > 0 {
		g.receiveAgreement(peer, decision, r)
	}
	g.receiveReport(peer, r)
	g.depart(peer, departure{when: time.Now(), cause: errors.New("it has closed the communicator"), orderly: true, goesOn: shrunk})
	g.noteSomeLeft(peer)
}

// noteSomeLeft floods the news that a member has closed, but only the first. To tell
// all of every one would take n squared messages at the end of each job.
func (g *Group) noteSomeLeft(from int) {
	if g.someLeft {
		return
	}
	g.someLeft = true
	for _, peer := range g.neighbours {
		if peer != from {
			g.send(peer, g.message(kindSomeLeft))
		}
	}
}

func (g *Group) depart(peer int, d departure) {
	if !g.gone[peer].orderly {
		g.gone[peer] = d
		g.unwatch(peer)
		g.wakeReaders(func(from int) bool { return from == peer })
	}
}

// change acts on what the mesh found out about a rank of the job, if it is a member.
func (g *Group) change(jobRank int, l loss) {
	peer := g.rankOf(jobRank)
	if peer < 0 {
		return
	}
	g.states[peer] = l.state
	switch {
	case g.left(peer) || l.state == mesh.Up:
	case l.state == mesh.Silent:
		g.blame(peer, l.cause)
	case l.state == mesh.Dead:
		g.noteExit(g.rankError(peer, l.cause), noLimit)
		g.depart(peer, departure{when: time.Now(), cause: l.cause})
	default:
		g.depart(peer, departure{when: time.Now(), cause: l.cause, goesOn: l.state == mesh.Parted})
		g.noteSomeLeft(peer)
	}
	g.changed.Broadcast()
}
