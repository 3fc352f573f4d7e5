// Package agree lets the survivors of a group agree on who they are. It is a
// state machine, with no clock, goroutine or I/O.
//
// Each member holds a view, the set of members left out, which only grows. Views
// are merged with those of overlay neighbours. For each view its survivors run a
// barrier up their tree, and the top of the tree then spreads the decision. A
// death midway makes a larger view and a new barrier, so no rank is special.
//
// A member ignores those that it has left out. Take the largest view whose
// barrier finished: each of its survivors held it while undecided, and from then
// on listened only to the other survivors, so none of them can learn of an
// earlier decision. They all decide the same. The one exception is a decision
// that leaves the member itself out: acting on that only makes it stop.
//
// The same decision says whether the group has grown instead, so that a group has
// one successor either way. It has if nobody is left out, and all were Growing.
package agree

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/control/overlay"
)

// ErrExcluded is the outcome for a member that is left out.
var ErrExcluded = errors.New("this rank has been left out of the smaller group")

// ErrNoMajority is the outcome, for now, of a member that can reach too few others.
var ErrNoMajority = errors.New("no majority")

// Machine is one member's part. Its messages need reliable, ordered delivery.
type Machine struct {
	// Growing says that this member has a larger group ready to go on in.
	Growing bool

	rank, size int
	send       func(to int, msg []byte)

	view     view
	ready    map[int]view // the latest in which each sender was ready
	unmerged map[int]view // views whose merging would lose the majority
	waiting  map[int]bool // who is owed the decision: senders, and neighbours in any view

	growers map[int]bool // the senders that were ready and growing
	grown   bool         // part of the decision

	announced, readySent view // the latest sent to the neighbours, and to the parent
	decided              view
	neighbours           []int
	awaited              []int
}

// New returns a machine that has left nobody out. It calls send only from Step
// and Relay.
func New(rank, size int, send func(to int, msg []byte)) *Machine {
	m := &Machine{
		rank: rank, size: size, send: send,
		view: view{}, ready: map[int]view{}, unmerged: map[int]view{}, waiting: map[int]bool{}, growers: map[int]bool{},
	}
	for _, peer := range overlay.Neighbours(rank, size) {
		m.waiting[peer] = true
	}
	return m
}

// Drop leaves a member out.
func (m *Machine) Drop(rank int, reason Reason) {
	if m.view[rank] < reason {
		m.view = m.view.merge(view{rank: reason})
	}
}

// Receive takes a message, or a Decision, from another member.
func (m *Machine) Receive(from int, msg []byte) error {
	kind, v, err := decode(msg, m.size)
	if err != nil {
		return err
	}
	grows := kind >= growing && len(v) == 0
	kind %= growing
	if kind != kindDecided {
		m.waiting[from] = true
	}
	switch {
	case m.decided != nil:
	case kind == kindDecided && v[m.rank] != 0 && (m.view[from] == Unreachable || v[m.rank] == Unreachable):
		// Others have gone on without it. It ignores that only if each listed the other.
		m.decided = v
	case m.view[from] != 0:
	case kind == kindDecided:
		m.decided, m.grown = v, grows
	default:
		m.unmerged[from] = v
		if kind == kindReady {
			m.ready[from], m.growers[from] = v, grows
		}
		m.mergeViews()
	}
	return nil
}

// mergeViews merges the views that leave a majority, and returns one that does not.
// A member that was cut off thus cannot cost the others their majority.
func (m *Machine) mergeViews() (minority view) {
	for _, from := range slices.Sorted(maps.Keys(m.unmerged)) {
		if m.view[from] != 0 {
			delete(m.unmerged, from)
		} else if merged := m.view.merge(m.unmerged[from]); merged.hasMajority(m.size) {
			delete(m.unmerged, from)
			m.view = merged
		} else {
			minority = merged
		}
	}
	return minority
}

// Decision returns the decision as a message, or nil if there is none yet. A
// member that leaves must pass it on first.
func (m *Machine) Decision() []byte {
	if m.decided == nil {
		return nil
	}
	return encode(kindIf(kindDecided, m.grown), m.decided)
}

// Grown reports whether the decision is to go on in the larger group.
func (m *Machine) Grown() bool { return m.grown }

func kindIf(kind int, grows bool) int {
	if grows {
		return kind + growing
	}
	return kind
}

// Relay passes the decision on, if there is one. It is what a member does
// instead of Step while it is not taking part.
func (m *Machine) Relay() {
	if m.decided == nil {
		return
	}
	decision := m.Decision()
	for _, peer := range slices.Sorted(maps.Keys(m.waiting)) {
		m.send(peer, decision)
	}
	clear(m.waiting)
}

// Step does all that can be done now. It returns the survivors once they are
// agreed, and nil until then. After an error for want of a majority, dropping the
// unreachable as Listed lets it go on.
func (m *Machine) Step() (survivors []int, err error) {
	if m.decided == nil {
		if err := m.advance(); err != nil {
			return nil, err
		}
	}
	if m.decided == nil {
		return nil, nil
	}
	m.Relay()
	if m.decided[m.rank] != 0 {
		return nil, ErrExcluded
	}
	return m.decided.survivors(m.size), nil
}

func (m *Machine) advance() error {
	minority := m.mergeViews()
	v := m.view
	if minority != nil {
		v = minority
	}
	// A member that excludes itself counts itself in once more, to say so.
	others := maps.Clone(v)
	delete(others, m.rank)
	members := others.survivors(m.size)
	index, _ := slices.BinarySearch(members, m.rank)
	at := func(indexes ...int) []int {
		for i, p := range indexes {
			indexes[i] = members[p]
		}
		return indexes
	}

	m.neighbours = at(overlay.Neighbours(index, len(members))...)
	if m.announced == nil || !maps.Equal(m.announced, v) {
		m.announced = v
		for _, peer := range m.neighbours {
			m.waiting[peer] = true
			m.send(peer, encode(kindView, v))
		}
	}
	switch {
	case v[m.rank] != 0:
		return ErrExcluded
	case !v.hasMajority(m.size):
		return fmt.Errorf("%w: %s cannot be reached, and only %d of %d ranks can go on; if they are not running, list them as excluded",
			ErrNoMajority, human.Ranks(v.upTo(Unreachable)), len(members), m.size)
	}

	children := at(overlay.Children(index, len(members))...)
	grows := m.Growing && len(v) == 0 && !slices.ContainsFunc(children, func(child int) bool { return !m.growers[child] })
	m.awaited = slices.DeleteFunc(children, func(child int) bool {
		return m.ready[child] != nil && maps.Equal(m.ready[child], v)
	})
	switch {
	case len(m.awaited) > 0:
	case index == 0:
		m.decided, m.grown = v, grows
	default:
		m.awaited = at(overlay.Parent(index))
		if m.readySent == nil || !maps.Equal(m.readySent, v) {
			m.readySent = v
			m.send(m.awaited[0], encode(kindIf(kindReady, grows), v))
		}
	}
	return nil
}

// MayLive returns the members that the decision leaves out though they may be alive.
func (m *Machine) MayLive() []int { return m.decided.upTo(Listed) }

// Neighbours returns the members whose loss the caller must report with Drop,
// as of the last Step.
func (m *Machine) Neighbours() []int { return m.neighbours }

// Awaited returns the members that the last Step was waiting to hear from.
func (m *Machine) Awaited() []int { return m.awaited }
