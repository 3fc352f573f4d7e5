package control

import (
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// A message starts with its group's id, its kind and its sender's rank.
const (
	kindFailure = iota
	kindLeave
	kindStream
	kindGather
	kindResult
	kindQuery
	kindReport
	kindChase
	kindAgree
	kinds
)

func (g *Group) message(kind int) wire.Message {
	return wire.Message{}.Uint(g.id).Int(kind).Int(g.rank)
}

func (g *Group) send(peer int, msg []byte) {
	if _, left := g.gone[peer]; left {
		return
	}
	if err := g.job.node.Send(g.jobRank(peer), msg); err != nil {
		g.fail(g.rankError(g.rank, fmt.Errorf("sending to rank %d: %w", peer, err)), false)
	}
}

func (g *Group) receive(peer, kind int, r *wire.Reader) {
	switch kind {
	case kindFailure:
		g.receiveFailure(r)
	case kindLeave:
		g.receiveLeave(peer, r)
	case kindStream:
		g.receiveStream(peer, r)
	case kindGather, kindResult:
		g.receiveNotes(peer, kind, r)
	case kindQuery:
		g.receiveQuery(peer, r)
	case kindReport:
		g.receiveReport(peer, r)
	case kindChase:
		g.receiveChase(r)
	case kindAgree:
		g.receiveAgreement(peer, r.Rest(), r)
	}
	if r.Err() != nil {
		g.fail(g.rankError(peer, fmt.Errorf("it sent a %w", r.Err())), false)
	}
	g.wake()
}

// leaveMessage holds all that a member can still be asked for: why the group
// failed, how it shrank, and the member's last calls.
func (g *Group) leaveMessage(last report) []byte {
	var decision []byte
	if g.agreement != nil {
		decision = g.agreement.Decision()
	}
	return last.appendTo(g.message(kindLeave).Bytes(g.failure).Bytes(decision))
}

func (g *Group) receiveLeave(peer int, r *wire.Reader) {
	failure, decision := r.Bytes(), r.Bytes()
	if len(failure) > 0 {
		g.receiveFailure(wire.Read(failure))
	}
	if len(decision) > 0 {
		g.receiveAgreement(peer, decision, r)
	}
	g.receiveReport(peer, r)
	g.depart(peer, departure{time.Now(), errLeft, true})
}

func (g *Group) depart(peer int, d departure) {
	if g.gone[peer].orderly {
		return
	}
	g.gone[peer] = d
	g.unwatch(peer)
	for key, s := range g.streams {
		if key.peer == peer {
			s.ready.Broadcast()
		}
	}
}

// lose acts on what the mesh found out about a member.
func (g *Group) lose(peer int, l loss) {
	switch _, left := g.gone[peer]; {
	case left:
	case l.state == mesh.Closed:
		g.depart(peer, departure{when: time.Now(), cause: l.cause})
	default:
		g.fail(g.rankError(peer, l.cause), l.state == mesh.Dead)
	}
	g.wake()
}
