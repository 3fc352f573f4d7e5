package control

import (
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

const (
	// maxEarly bounds the bytes kept for groups that peers have made first.
	maxEarly = 64 << 20

	// maxClosed is how many closed groups can still be asked about.
	maxClosed = 1024
)

// job routes the mesh's events to the groups from one Join. It numbers ranks as
// the mesh does.
type job struct {
	rendezvous.Job
	cfg Config

	// mu guards the rest, and the state of every group.
	mu     sync.Mutex
	groups map[uint64]*Group
	losses map[int]loss
	nextID int // no member that this one has had is numbered as high

	waiting map[int]waiter // by number; see waitlist.go

	early      map[uint64][]pendingMessage
	earlyBytes int

	leaveMessages map[uint64][]byte // of the closed groups
	closed        []uint64          // their ids, oldest first
}

// loss is why a rank cannot be reached.
type loss struct {
	state mesh.State
	cause error
}

type pendingMessage struct {
	from int
	msg  []byte
}

// startJob returns the first group.
func startJob(cfg Config, met rendezvous.Job) *Group {
	j := &job{
		Job: met, cfg: cfg, waiting: map[int]waiter{},
		groups: map[uint64]*Group{}, losses: map[int]loss{}, early: map[uint64][]pendingMessage{}, leaveMessages: map[uint64][]byte{},
	}
	g := j.newGroup(j.Group, j.Rank, j.Len(), j.Roster, nil)
	j.nextID = g.nextInRoster()
	first := j.Table
	if cfg.Newcomer {
		first = new(mesh.Table)
		j.meet(j.Roster)
	}
	j.add(g)
	if j.Node != nil {
		j.Node.Start(first, j)
		j.AcceptNewcomers(j)
	}
	return g
}

// add puts a group to work, and tells it what came before.
func (j *job) add(g *Group) {
	j.groups[g.id] = g
	delete(j.leaveMessages, g.id)
	g.watch(g.neighbours...)
	// The next member on this host is watched too, so that each process there has a
	// watcher that can see it exit.
	for i := 1; i < g.size; i++ {
		if peer := (g.rank + i) % g.size; g.roster.SameHost(g.Place(peer), g.Place(g.rank)) {
			g.watch(peer)
			break
		}
	}
	for _, m := range j.early[g.id] {
		j.earlyBytes -= cap(m.msg)
		j.route(m.from, m.msg)
	}
	delete(j.early, g.id)
	for rank, l := range j.losses {
		g.change(rank, l)
	}
	j.tellWaiting(g)
}

// remove forgets a group but for its leave message.
func (j *job) remove(id uint64, leave []byte) {
	delete(j.groups, id)
	j.leaveMessages[id] = leave
	j.closed = append(j.closed, id)
	if len(j.closed) > maxClosed {
		delete(j.leaveMessages, j.closed[0])
		j.closed = j.closed[1:]
	}
	if j.Node != nil && len(j.groups) > 0 {
		j.forget(j.Node.Ended)
	}
}

// forget drops those newcomers that are in no group and are done with, so that a job
// can take replacements for ever.
func (j *job) forget(done func(peer int) bool) {
	unused := map[int]bool{}
	for _, peer := range j.Node.Newcomers() {
		unused[peer] = true
	}
	for _, g := range j.groups {
		for rank := 0; rank < g.size && len(unused) > 0; rank++ {
			delete(unused, g.jobRank(rank))
		}
	}
	for peer := range unused {
		if done(peer) {
			j.Node.Forget(peer)
			delete(j.losses, peer)
		}
	}
}

// Receive hands a message to its group.
func (j *job) Receive(from int, msg []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.route(from, msg)
}

func (j *job) route(from int, msg []byte) {
	r := wire.Read(msg)
	id, kind := r.Uint(), r.Below(kinds)
	if kind == kindNewcomer {
		j.receiveNewcomer(from, r)
	} else if g := j.groups[id]; g != nil {
		if peer := r.Below(g.size); r.Err() == nil && peer != g.rank && g.jobRank(peer) == from {
			g.receive(peer, kind, r)
		}
	} else if leave := j.leaveMessages[id]; leave != nil {
		if kind != kindLeave && kind != kindSomeLeft && kind != kindFailure {
			_ = j.Node.Send(from, leave)
		}
	} else if j.earlyBytes+cap(msg) <= maxEarly {
		j.early[id] = append(j.early[id], pendingMessage{from, msg})
		j.earlyBytes += cap(msg)
	}
}

// Changed passes what became of a rank to the groups that hold it.
func (j *job) Changed(rank int, state mesh.State, cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.change(rank, loss{state, cause})
}

func (j *job) change(rank int, l loss) {
	if j.losses[rank].state >= max(l.state, mesh.Parted) || !j.Node.Knows(rank) {
		return
	}
	j.losses[rank] = l
	for _, g := range j.groups {
		g.change(rank, l)
	}
}

// OutOfDescriptors fails every group, since none can count on reaching its members.
func (j *job) OutOfDescriptors(cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, g := range j.groups {
		g.blame(g.rank, cause)
	}
}
