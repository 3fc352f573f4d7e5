package plan

import (
	"cmp"
	"iter"
	"math/bits"
)

// rails is a set of rails. A rail is a port on each host. Those are taken to reach
// each other, and on a rail-only network no others do.
type rails uint64

// all yields the numbers of the rails.
func (set rails) all() iter.Seq[int] {
	return func(yield func(int) bool) {
		for set != 0 && yield(bits.TrailingZeros64(uint64(set))) {
			set &= set - 1
		}
	}
}

// access is a rank's way to the rails. Ranks that are alike share one.
type access struct {
	ports  []Port
	railOf []int // by port

	has     rails
	near    rails // those that it should use: all, unless it is pinned
	nearest rails // those that are beside it, if only by a guess
}

// mbs is the speed of its ports on some rails.
func (a *access) mbs(set rails) int64 { return totalMBs(a.on(set)) }

func totalMBs(ports []Port) (mbs int64) {
	for _, port := range ports {
		mbs += int64(port.MBs)
	}
	return mbs
}

// on lists its ports on some rails.
func (a *access) on(set rails) (ports []Port) {
	for i, port := range a.ports {
		if set&(1<<a.railOf[i]) != 0 {
			ports = append(ports, port)
		}
	}
	return ports
}

// findAccess returns each rank's access, and the distinct ones.
func findAccess(ranks []RankInfo, hosts []host) (byRank, distinct []*access) {
	type key struct {
		hardware      *Hardware
		near          uint64
		node          uint16
		atGPU, pinned bool
	}
	railOf := numberRails(ranks, hosts)
	known := map[key]*access{}
	byRank = make([]*access, len(ranks))
	for rank := range ranks {
		r := &ranks[rank]
		k := key{r.Hardware, r.Near, r.Node, r.AtGPU, r.Pinned}
		if known[k] == nil {
			known[k] = newAccess(r, railOf[r.Hardware])
			distinct = append(distinct, known[k])
		}
		byRank[rank] = known[k]
	}
	return byRank, distinct
}

func newAccess(r *RankInfo, railOf []int) *access {
	h := r.Hardware
	if h == nil {
		return new(access)
	}
	toRails := func(ports uint64) (set rails) {
		for port, rail := range railOf {
			set |= rails(ports >> port & 1 << rail)
		}
		return set
	}
	a := &access{ports: h.Ports, railOf: railOf, has: toRails(1<<MaxPorts - 1)}
	a.near = a.has
	if near := toRails(r.Near); r.Pinned && near != 0 {
		a.near = near
	}
	a.nearest = a.near
	if node := h.node(r); !r.Pinned && node >= 0 {
		a.nearest = toRails(h.nearPorts([]int{node}))
	}
	return a
}

// numberRails gives the rail of each port of each kind of host. Ports of one name
// share a rail if some host has every name, and otherwise ports at one place in the list.
func numberRails(ranks []RankInfo, hosts []host) map[*Hardware][]int {
	railOf := map[*Hardware][]int{}
	byName := map[string]int{}
	for _, r := range ranks {
		if _, known := railOf[r.Hardware]; known || r.Hardware == nil {
			continue
		}
		numbers := make([]int, len(r.Hardware.Ports))
		for i, port := range r.Hardware.Ports {
			if _, known := byName[port.String()]; !known {
				byName[port.String()] = len(byName)
			}
			numbers[i] = byName[port.String()]
		}
		railOf[r.Hardware] = numbers
	}
	for _, h := range hosts {
		var named uint64
		for _, rank := range h.Ranks {
			for _, number := range railOf[ranks[rank].Hardware] {
				named |= 1 << number
			}
		}
		if bits.OnesCount64(named) == len(byName) {
			return railOf
		}
	}
	for _, numbers := range railOf {
		for i := range numbers {
			numbers[i] = i
		}
	}
	return railOf
}

// parted reports whether no rail is open to every rank, as where each was given only the
// port beside it. Then two ranks may have no way to each other but through channels.
func parted(distinct []*access) bool {
	common := ^rails(0)
	for _, a := range distinct {
		common &= cmp.Or(a.has, common)
	}
	return common == 0
}

// commonRails returns the rails of two ranks' connection outside any channel: those near
// both, or else those near one of them. Preferring the lower rank spreads the pairs of
// two hosts evenly.
func commonRails(lower, higher *access) rails {
	return cmp.Or(lower.near&higher.near, lower.near&higher.has, higher.near&lower.has)
}

// onChannel returns the rails by which a carries a channel. A rank that has none
// of the channel's spreads it over its own.
func (a *access) onChannel(c channel) rails {
	if set := c.rails & a.has; set != 0 {
		return set
	}
	return a.has
}
