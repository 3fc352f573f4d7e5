package agree

import (
	"maps"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
)

// Reason says why a member is left out.
type Reason int

// A reason only ever rises.
const (
	Unreachable Reason = iota + 1 // it may be alive, and agreeing with others
	Listed                        // a caller says that it is not going on
	Gone                          // it has died, or has closed without a smaller group
)

// view holds the members that are left out.
type view map[int]Reason

func (v view) merge(other view) view {
	merged := maps.Clone(v)
	for rank, reason := range other {
		merged[rank] = max(merged[rank], reason)
	}
	return merged
}

func (v view) survivors(size int) []int {
	ranks := make([]int, 0, size-len(v))
	for rank := range size {
		if v[rank] == 0 {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// upTo returns the members left out for no better reason than limit.
func (v view) upTo(limit Reason) []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(v)), func(rank int) bool { return v[rank] > limit })
}

// hasMajority holds on at most one side of a partition. The gone count toward the
// whole, since they may have helped the other side to its majority first. Half is
// enough if one is gone: the two halves cannot each have outlived a member of the
// other, as that member had to take part.
func (v view) hasMajority(size int) bool {
	return len(v.upTo(Unreachable)) == 0 || 2*len(v) < size || 2*len(v) == size && len(v.upTo(Listed)) < len(v)
}

// What a message says about its view.
const (
	kindView    = iota // the sender holds it
	kindReady          // so does everyone below the sender in its tree
	kindDecided        // so did all of its survivors

	// growing is added to the last two if all those members are Growing.
	growing = 4
)

func encode(kind int, v view) []byte {
	m := wire.Message{}.Int(kind).Int(len(v))
	for _, rank := range slices.Sorted(maps.Keys(v)) {
		m = m.Int(rank).Int(int(v[rank] - Unreachable))
	}
	return m
}

func decode(b []byte, size int) (kind int, v view, err error) {
	r := wire.Read(b)
	kind = r.Below(growing + kindDecided + 1)
	if kind%growing > kindDecided {
		r.Reject()
	}
	v = view{}
	for range r.Count() {
		rank := r.Below(size)
		v[rank] = Unreachable + Reason(r.Below(int(Gone)))
	}
	return kind, v, r.Err()
}
