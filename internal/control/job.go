package control

import (
	"slices"
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/host/secure"
)

const (
	// maxEarly bounds the bytes kept for groups that peers have made first.
	maxEarly = 64 << 20

	// maxFarewells is how many closed groups can still be asked about.
	maxFarewells = 1024
)

// job is what the groups from one Join share. It numbers ranks as Join did.
type job struct {
	cfg   Config
	node  *mesh.Node // nil with one rank
	table *mesh.Table
	key   secure.Key

	// mu guards the rest, and the state of every group and stream.
	mu     sync.Mutex
	groups map[uint64]*Group
	losses map[int]loss

	early      map[uint64][]letter
	earlyBytes int

	farewells map[uint64][]byte // the leave message of each closed group
	closed    []uint64          // their ids, oldest first
}

// loss is why a rank cannot be reached.
type loss struct {
	state mesh.State
	cause error
}

type letter struct {
	from int
	msg  []byte
}

func newJob(cfg Config, node *mesh.Node, table *mesh.Table, key secure.Key) *job {
	return &job{
		cfg: cfg, node: node, table: table, key: key,
		groups: map[uint64]*Group{}, losses: map[int]loss{}, early: map[uint64][]letter{}, farewells: map[uint64][]byte{},
	}
}

// world makes the first group.
func (j *job) world() *Group {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.node != nil {
		j.node.Start(j.table, j)
	}
	return j.newGroup(0, j.cfg.Rank, j.cfg.Size, nil)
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
	if g := j.groups[id]; g != nil {
		if peer := r.Below(g.size); r.Err() == nil && peer != g.rank && g.jobRank(peer) == from {
			g.receive(peer, kind, r)
		}
	} else if farewell := j.farewells[id]; farewell != nil {
		if kind != kindLeave && kind != kindFailure {
			_ = j.node.Send(from, farewell)
		}
	} else if j.earlyBytes+cap(msg) <= maxEarly {
		j.early[id] = append(j.early[id], letter{from, msg})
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
	switch {
	case j.losses[rank].state >= max(l.state, mesh.Closed):
		return
	case l.state == mesh.Up:
		delete(j.losses, rank)
		return
	}
	j.losses[rank] = l
	for _, g := range j.groups {
		if peer := g.rankOf(rank); peer >= 0 {
			g.lose(peer, l)
		}
	}
}

// Starved fails every group, since none can count on reaching its members.
func (j *job) Starved(cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, g := range j.groups {
		g.fail(g.rankError(g.rank, cause), false)
	}
}

// remove forgets a group but for its leave message.
func (j *job) remove(id uint64, farewell []byte) {
	delete(j.groups, id)
	j.farewells[id] = farewell
	if j.closed = append(j.closed, id); len(j.closed) > maxFarewells {
		delete(j.farewells, j.closed[0])
		j.closed = slices.Delete(j.closed, 0, 1)
	}
}
