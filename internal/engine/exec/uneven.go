package exec

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

const (
	// longestBlock bounds a length that a peer gives, so that no sum of them overflows.
	longestBlock = 1 << 44

	// skewedFrom is how many times the mean a block must exceed to bear on the plan.
	skewedFrom = 2
)

// uneven is the state of a call whose blocks have lengths of their own.
type uneven struct {
	dst, src [][]byte  // the caller's blocks
	own      [1][]byte // one of those, where it has only this rank's

	told, heard []int64 // by rank, in the exchange of lengths
	lengths     []int   // of the schedule's segments
	tile        sched.Tile
	geometry    geometry

	merges, chosen bool // see Executor.merges
}

func address[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

// runUneven first has every rank tell the length of its own block. So all choose the same
// plan, those that forward a block know its length, and a rank whose list is wrong finds
// out before any data moves.
func (x *Executor) runUneven(call *Call) error {
	u, collective := &x.uneven, call.Kind().collective()
	u.told, u.heard = grown(u.told, x.Size), grown(u.heard, x.Size)
	defer x.endUneven()
	if collective == sched.AllToAll {
		u.dst, u.src = unsafe.Slice((*[]byte)(call.Dst), x.Size), unsafe.Slice((*[]byte)(call.Src), x.Size)
		return x.runAllToAllV(call)
	}
	u.told[0] = int64(call.Own)
	if err := x.exchangeLengths(sched.AllGather); err != nil {
		return err
	}
	list := u.view(call, x.Rank, x.Size)
	u.lengths = u.lengths[:0]
	for rank, heard := range u.heard {
		switch {
		case list != nil && heard != int64(len(list[rank])):
			return x.lengthsDiffer(rank, len(list[rank]), int(heard))
		case heard < 0 || heard > longestBlock || rank == x.Rank && heard != int64(call.Own):
			return x.giveUp(fmt.Errorf("%v: rank %d's block cannot have %d bytes", call.Signature, rank, heard))
		}
		u.lengths = append(u.lengths, int(heard))
	}

	p, err := x.program(call.unevenKey(x.planner, u.lengths))
	if err != nil {
		return err
	}
	return x.runOnLengths(p, call, p.Tiles(u.lengths))
}

// unevenKey names the program for blocks of some lengths.
func (c *Call) unevenKey(planner *plan.Planner, lengths []int) programKey {
	total := 0
	for _, length := range lengths {
		total += length
	}
	// On one host a call lasts as long as its longest block; between hosts, as all of them.
	longest, mean := slices.Max(lengths), (total+len(lengths)-1)/len(lengths)
	if planner.Hosts() == 1 {
		return c.key(longest)
	}
	key := c.key(mean)
	key.traits.Skewed = longest > skewedFrom*mean
	return key
}

// listsDst reports whether it is Dst that has a block for each rank.
func (c *Call) listsDst() bool { return c.Kind() == AllGatherV || c.Kind() == GatherV }

// blocks returns the list of every rank's block, if this rank has one, and its own.
func (c *Call) blocks(rank, ranks int) (list [][]byte, own []byte) {
	listAt, ownAt := c.Src, c.Dst
	if c.listsDst() {
		listAt, ownAt = ownAt, listAt
	}
	if !c.Kind().collective().Rooted() || rank == c.Root() {
		list = unsafe.Slice((*[]byte)(listAt), ranks)
	}
	return list, unsafe.Slice((*byte)(ownAt), c.Own)
}

// view points dst and src at a call's blocks, and returns the one that lists every rank's, if any.
func (u *uneven) view(call *Call, rank, ranks int) (list [][]byte) {
	list, u.own[0] = call.blocks(rank, ranks)
	u.dst, u.src = u.own[:], list
	if call.listsDst() {
		u.dst, u.src = u.src, u.dst
	}
	return list
}

// exchangeLengths runs a collective from told to heard, as a part of the current call.
func (x *Executor) exchangeLengths(collective sched.Collective) error {
	call := Call{Signature: Sign(Kind(collective), reduce.Int64, 0, 0, 1), Dst: address(x.uneven.heard), Src: address(x.uneven.told)}
	key := call.key(call.bytes())
	key.lengths = true
	p, err := x.program(key)
	if err != nil {
		return err
	}
	x.prepare(p, &call)
	return x.run(&call)
}

// lengthsDiffer explains a block that this rank shares with peer, by its bytes on each.
func (d *driver) lengthsDiffer(peer, mine, theirs int) error {
	kind, elem := d.call.Kind(), d.call.elem()
	my, their := fmt.Sprint("from rank ", peer), "of its own"
	switch kind {
	case AllToAllV:
		their = fmt.Sprint("to rank ", d.Rank)
	case ReduceScatterV, ScatterV:
		my = fmt.Sprint("to rank ", peer)
	default:
	}
	return d.disagree(peer,
		fmt.Sprintf("%v(%d x %v %s)", kind, mine/elem.Size(), elem, my),
		fmt.Sprintf("%v(%d x %v %s)", kind, theirs/elem.Size(), elem, their))
}

// runOnLengths runs an uneven program, whose segments have the lengths that were exchanged.
func (x *Executor) runOnLengths(p *program, call *Call, tiles int) error {
	u, output := &x.uneven, 0
	for _, block := range u.dst {
		output += len(block)
	}
	u.geometry = geometry{stream: x.bypassesCache(call, output), mean: call.op() == reduce.Avg}
	p.Cut(&u.tile, p.Schedule, u.lengths, 0, tiles)
	x.space.fit(p, &u.tile, tiles, x.Size)
	x.current = prepared{program: p, kernel: reduce.For(call.elem(), call.op()), tiles: tiles, task: call.tiledTask()}
	return x.run(&Call{})
}

// openTile gives a frame its ops and the caller's blocks. Short blocks end before long
// ones, so the tiles differ.
func (u *uneven) openTile(f *frame, p *program, tile, tiles int) {
	if tile > 0 {
		p.Cut(&u.tile, p.Schedule, u.lengths, tile, tiles)
	}
	r := &p.open[tile%p.Frames]
	p.resolveFor(r, u.geometry, &u.tile)
	f.ops = r.ops
	point := func(space sched.Space, blocks [][]byte) {
		for i, block := range blocks {
			if at := tile * sched.TileStride(len(block), tiles); at < len(block) {
				f.bases[blockBase(i, space)] = unsafe.Pointer(&block[at])
			}
		}
	}
	point(sched.Src, u.src)
	point(sched.Dst, u.dst)
}

// endUneven lets go of the caller's memory, and leaves nothing for a next call to repeat.
func (x *Executor) endUneven() {
	u := &x.uneven
	u.dst, u.src = nil, nil
	u.own[0] = nil
	x.current = prepared{}
	for _, f := range x.space.frames[:x.space.open] {
		clear(f.bases[sched.Spaces:])
	}
}
