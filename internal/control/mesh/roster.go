package mesh

import (
	"crypto/rand"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
)

// The mesh knows each process by a number. That is its rank if it came at the
// start. A newcomer draws one at random, since nobody could hand them out: parts of
// a job grow independently, and may give up halfway.
const (
	firstNewcomer = 1 << 32
	numberLimit   = 1 << 62
	idLimit       = 1 << 31
)

// NewNumber returns a number for a newcomer.
func NewNumber() int {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return int(binary.LittleEndian.Uint64(b[:])%numberLimit) | firstNewcomer
}

// ReadNumber reads the number of a process.
func ReadNumber(r *wire.Reader) int { return r.Below(numberLimit) }

// Member is one entry of a roster.
type Member struct {
	Peer
	Number int
	ID     int // what users call it
}

// Roster is a table whose places need not be numbers in the mesh. The table of a
// job's start is one as it is.
type Roster struct {
	*Table
	numbers, ids []int
}

// Number returns the number of the process at a place.
func (r Roster) Number(place int) int {
	if r.numbers == nil {
		return place
	}
	return r.numbers[place]
}

// ID returns the Member.ID at a place.
func (r Roster) ID(place int) int {
	if r.ids == nil {
		return place
	}
	return r.ids[place]
}

// Member returns all that is known of a place.
func (r Roster) Member(place int) Member {
	e := r.entry(place)
	return Member{Peer{Host: r.Host(place), Addrs: r.Addrs(place), Info: e.info, Process: e.process}, r.Number(place), r.ID(place)}
}

// EncodeRoster returns what ParseRoster reads.
func EncodeRoster(members []Member) []byte {
	peers := make([]Peer, len(members))
	var numbers wire.Message
	for i, m := range members {
		peers[i] = m.Peer
		numbers = numbers.Int(m.Number).Int(m.ID)
	}
	return append(wire.Message{}.Bytes(EncodeTable(peers)), numbers...)
}

// ParseRoster checks data, and keeps it.
func ParseRoster(data []byte) (Roster, error) {
	r := wire.Read(data)
	table, err := ParseTable(r.Bytes())
	if err != nil {
		return Roster{}, err
	}
	roster := Roster{Table: table}
	for range table.Len() {
		roster.numbers = append(roster.numbers, ReadNumber(r))
		roster.ids = append(roster.ids, r.Below(idLimit))
	}
	if len(slices.Compact(slices.Sorted(slices.Values(roster.numbers)))) != table.Len() {
		r.Reject()
	}
	return roster, r.Err()
}

// contact is what a node keeps of a peer that is not in the table that it started with.
type contact struct {
	id      int
	host    string
	addrs   []netip.AddrPort
	process process
}

// Learn lets links connect to the members of a roster.
func (n *Node) Learn(r Roster) {
	for place := range r.Len() {
		if number := r.Number(place); !n.Knows(number) {
			c := &contact{r.ID(place), r.Host(place), r.Addrs(place), decodeProcess(r.entry(place).process)}
			n.mu.Lock()
			n.learned[number] = c
			n.mu.Unlock()
		}
	}
}

// Knows reports whether peer is in the node's table, or learned and not forgotten.
func (n *Node) Knows(peer int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.learned[peer] != nil || n.table != nil && peer < n.table.Len()
}

// Newcomers returns the peers that Forget may be given.
func (n *Node) Newcomers() []int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(n.learned)), func(peer int) bool { return peer < firstNewcomer })
}

// Forget releases all that is kept for a newcomer. Messages to it are then dropped.
func (n *Node) Forget(peer int) {
	n.mu.Lock()
	l := n.links[peer]
	delete(n.links, peer)
	delete(n.learned, peer)
	n.mu.Unlock()
	if l != nil {
		l.finish(Closed)
	}
}

// Ended reports whether nothing more can come of a link to peer, or there is none.
func (n *Node) Ended(peer int) bool {
	l := n.linkIfAny(peer)
	if l == nil {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ended()
}

// contact describes the link's peer. The node has started.
func (l *link) contact() contact {
	if l.learned != nil {
		return *l.learned
	}
	return contact{l.rank, l.node.table.Host(l.rank), l.node.table.Addrs(l.rank), l.process()}
}

func (l *link) process() process {
	if l.learned != nil {
		return l.learned.process
	}
	return l.node.processes[l.rank]
}
