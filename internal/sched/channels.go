package sched

import "slices"

const (
	// channelBytes is the least of a tile that is worth another rank's sending it.
	channelBytes = 32 << 10

	// portBytes is the size of a call from which it uses every port.
	portBytes = 64 << 10
)

// findChannels notes what the hierarchical algorithms need to know of the channels.
func (l *Layout) findChannels() {
	t := &l.Topology
	l.portChannels = 1
	for !t.repeatsAfter(l.portChannels) {
		l.portChannels++
	}
	l.mostOwned = make([]owned, len(t.Shares)+1)
	for group := range l.groups() {
		byRank := map[int]owned{}
		var most owned
		for channel, share := range t.Shares {
			rank := l.owner(group, channel)
			o := owned{byRank[rank].channels + 1, byRank[rank].shares + share}
			byRank[rank] = o
			most = most.max(o)
			l.mostOwned[channel+1] = l.mostOwned[channel+1].max(most)
		}
	}
}

// owned is what one rank carries.
type owned struct{ channels, shares int }

func (o owned) max(other owned) owned {
	return owned{max(o.channels, other.channels), max(o.shares, other.shares)}
}

// repeatsAfter reports whether the later channels only use the ports of the first so many again.
func (t *Topology) repeatsAfter(channels int) bool {
	for i := channels; i < len(t.Shares); i++ {
		differs := func(h Host) bool { return h.Owners[i].Port != h.Owners[i-channels].Port }
		if t.Shares[i] != t.Shares[i-channels] || slices.ContainsFunc(t.Hosts, differs) {
			return false
		}
	}
	return len(t.Shares)%channels == 0
}

// channelsFor returns how many channels share a tile, of a call that has the given bytes in all.
func (l *Layout) channelsFor(tile, bytes int) int {
	channels := max(1, tile/channelBytes)
	if bytes >= portBytes {
		channels = max(1, channels/l.portChannels) * l.portChannels
	}
	return min(channels, len(l.Topology.Shares))
}

// shares sums those of the first channels.
func (l *Layout) shares(channels int) (sum int) {
	for _, share := range l.Topology.Shares[:channels] {
		sum += share
	}
	return sum
}

// owner returns the rank that carries a channel for an shm group.
func (l *Layout) owner(group, channel int) int {
	ranks := l.group(group)
	if len(ranks) == 1 {
		return ranks[0]
	}
	return ranks[l.Topology.Hosts[l.hostOf[ranks[0]]].Owners[channel].Local]
}

// row is where a channel's units lie.
type row struct {
	base  Ref  // a caller's buffer, or the first of the row's blocks
	over  span // the channel's parts
	width int  // the parts of a unit

	// If this is not 0, so many consecutive units are the same slice of every segment. Most
	// rows have one slice, which is all the channel's parts.
	segments int
}

// at names count units from first on, all of one slice.
func (r row) at(first, count int) (Ref, span) {
	ref := r.base
	if !ref.Space.segmented() {
		ref = ref.at(first * r.width)
	}
	if r.segments > 0 {
		lo := r.over.lo + first/r.segments*r.width
		return ref, parts(lo, lo+r.width).times(count)
	}
	return ref, parts(r.over.lo+first*r.width, r.over.lo+(first+count)*r.width)
}

func (r row) ref(first int) Ref {
	ref, _ := r.at(first, 1)
	return ref
}

// in returns the same row in other memory.
func (r row) in(base Ref) row {
	r.base = base
	return r
}
