// Package overlay says which members of a group talk to each other when they
// have no data to exchange: a graph of logarithmic degree and diameter, and a
// spanning tree inside it.
package overlay

import "slices"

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
