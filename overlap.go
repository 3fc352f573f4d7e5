package weft

import (
	"cmp"
	"slices"
	"sync"
)

// extents lists the memory that calls use, to find where they would clash.
type extents []extent

type extent struct {
	start, end uintptr
	written    bool
}

var extentPool = sync.Pool{New: func() any { return new(extents) }}

func newExtents() *extents { return extentPool.Get().(*extents) }

func (list *extents) release() {
	*list = (*list)[:0]
	extentPool.Put(list)
}

func (list *extents) add(buf []byte, written bool) {
	if start := uintptr(address(buf)); len(buf) > 0 {
		*list = append(*list, extent{start, start + uintptr(len(buf)), written})
	}
}

// addBlocks adds the blocks of an AllToAllV. One that is swapped in place counts once.
func (list *extents) addBlocks(call *Call) {
	for i, dst := range call.DstBlocks {
		list.add(dst, true)
		if src := call.SrcBlocks[i]; address(src) != address(dst) || len(src) != len(dst) {
			list.add(src, false)
		}
	}
}

// addCall adds the buffers that a checked call uses on one rank of n.
func (list *extents) addCall(call *Call, inPlace bool, rank, n int) {
	dstBlocks, srcBlocks := call.Kind.Blocks(n, rank == call.Root)
	switch dstList, srcList := call.Kind.Lists(rank == call.Root); {
	case dstList && srcList:
		list.addBlocks(call)
	case dstList:
		for _, block := range call.DstBlocks {
			list.add(block, true)
		}
		if !inPlace {
			list.add(call.Src, false)
		}
	case srcList:
		for i, block := range call.SrcBlocks {
			if i != rank || !inPlace {
				list.add(block, false)
			}
		}
		list.add(call.Dst, true)
	case inPlace && srcBlocks > dstBlocks:
		list.add(call.Src, true)
	default:
		if dstBlocks > 0 {
			list.add(call.Dst, call.Kind != KindBroadcast || rank != call.Root)
		}
		if srcBlocks > 0 && !inPlace {
			list.add(call.Src, false)
		}
	}
}

// overlap reports whether memory that is written has any other use.
func (list *extents) overlap() bool {
	slices.SortFunc(*list, func(x, y extent) int { return cmp.Compare(x.start, y.start) })
	var usedTo, writtenTo uintptr
	for _, e := range *list {
		if e.start < writtenTo || e.written && e.start < usedTo {
			return true
		}
		usedTo = max(usedTo, e.end)
		if e.written {
			writtenTo = e.end
		}
	}
	return false
}
