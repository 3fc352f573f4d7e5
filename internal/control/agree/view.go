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
	Gone                          // it has died or closed, or the caller listed it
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

func (v view) unreachable() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(v)), func(rank int) bool { return v[rank] != Unreachable })
}

// hasMajority holds on at most one side of a partition.
func (v view) hasMajority(size int) bool { return size-len(v) > len(v.unreachable()) }

// What a message says about its view.
const (
	kindView    = iota // the sender holds it
	kindReady          // so does everyone below the sender in its tree
	kindDecided        // so did all of its survivors
)

func encode(kind int, v view) []byte {
	m := wire.Message{}.Int(kind).Int(len(v))
	for _, rank := range slices.Sorted(maps.Keys(v)) {
		m = m.Int(rank).Bool(v[rank] == Gone)
	}
	return m
}

func decode(b []byte, size int) (kind int, v view, err error) {
	r := wire.Read(b)
	kind = r.Below(kindDecided + 1)
	v = view{}
	for range r.Count() {
		rank := r.Below(size)
		v[rank] = Unreachable
		if r.Bool() {
			v[rank] = Gone
		}
	}
	return kind, v, r.Err()
}
