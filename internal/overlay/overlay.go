// Package overlay says which members of a group talk to each other when they
// have no data to exchange: a graph of logarithmic degree and diameter, and a
// spanning tree inside it.
package overlay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const base = 4

// Neighbours returns, in order, the members a power of four away from rank
// around a ring of size. The relation is mutual.
func Neighbours(rank, size int) []int {
	var near []int
	for step := 1; step < size; step *= base {
		near = append(near, (rank+step)%size, (rank-step+size)%size)
	}
	slices.Sort(near)
	return slices.Compact(near)
}

// Parent returns the next member on the way to rank 0, or -1 for rank 0.
func Parent(rank int) int {
	if rank == 0 {
		return -1
	}
	step := 1
	for rank%(step*base) == 0 {
		step *= base
	}
	return rank - step
}

// Children returns the members whose Parent is rank.
func Children(rank, size int) []int {
	var children []int
	for step := 1; rank+step < size; step *= base {
		if Parent(rank+step) == rank {
			children = append(children, rank+step)
		}
	}
	return children
}

// Name puts sorted ranks into words, such as "rank 3" or "ranks 1, 4-7". A very
// long list is cut short.
func Name(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	const maxRuns = 32
	var runs []string
	for len(ranks) > 0 && len(runs) < maxRuns {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		if n < 4 {
			n = 1
			runs = append(runs, strconv.Itoa(ranks[0]))
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", ranks[0], ranks[n-1]))
		}
		ranks = ranks[n:]
	}
	text := "ranks " + strings.Join(runs, ", ")
	if len(ranks) > 0 {
		text += fmt.Sprintf(" and %d more", len(ranks))
	}
	return text
}
