package bench

import "github.com/weftccl/weft"

// collective says how to make and rate a call.
type collective struct {
	name    string
	kind    weft.Kind
	reduces bool
	// busFactor turns algorithm bandwidth into bus bandwidth, as nccl-tests does.
	busFactor func(ranks float64) float64
}

func (c collective) String() string { return c.name }

func one(float64) float64         { return 1 }
func allButOwn(n float64) float64 { return (n - 1) / n }

var collectives = []collective{
	{"allreduce", weft.KindAllReduce, true, func(n float64) float64 { return 2 * allButOwn(n) }},
	{"reduce", weft.KindReduce, true, one},
	{"reducescatter", weft.KindReduceScatter, true, allButOwn},
	{"broadcast", weft.KindBroadcast, false, one},
	{"allgather", weft.KindAllGather, false, allButOwn},
	{"gather", weft.KindGather, false, allButOwn},
	{"scatter", weft.KindScatter, false, allButOwn},
	{"alltoall", weft.KindAllToAll, false, allButOwn},
	{"alltoallv", weft.KindAllToAllV, false, allButOwn},
	{"barrier", weft.KindBarrier, false, one},
	{"pingpong", weft.KindSend, false, one},
}

// blocks counts the blocks in the larger buffer: one, or one for each rank.
func (c collective) blocks(ranks int) int {
	if c.kind == weft.KindAllToAllV {
		return ranks
	}
	dst, src := c.kind.Blocks(ranks, true)
	return max(dst, src, 1)
}

// allRanks as a span's origin stands for the reduction over all ranks.
const allRanks = -1

// A span is part of a buffer that holds, or must come to hold, one block of one rank's input.
type span struct {
	data          []byte
	origin, block int
}

// A trial is one collective at one size, as one rank sees it.
type trial struct {
	calls           []weft.Call // one, but for the two halves of a ping-pong
	inputs, outputs []span
}

// newTrial cuts blocks of count elements from the buffers, which may be the same one.
func (m *meter) newTrial(dst, src []byte, count int) (t trial) {
	me := m.comm.Rank()
	size := count * m.typ.Size()
	switch m.kind {
	case weft.KindAllToAllV:
		return m.allToAllV(dst, src, count)
	case weft.KindSend:
		return m.pingPong(dst[:size], src[:size])
	}
	cut := func(buf []byte, blocks int) []byte {
		if m.InPlace && blocks == 1 && m.blocks(m.ranks) > 1 { // the smaller buffer is this rank's block of the larger
			buf = buf[me*size:]
		}
		return buf[:blocks*size]
	}
	dstBlocks, srcBlocks := m.kind.Blocks(m.ranks, me == m.Root)
	call := weft.Call{Kind: m.kind, Type: m.typ, Op: m.op, Root: m.Root, Dst: cut(dst, dstBlocks), Src: cut(src, srcBlocks)}
	t.calls = []weft.Call{call}
	for block := range srcBlocks {
		t.inputs = append(t.inputs, span{call.Src[block*size:][:size], me, block})
	}
	if m.kind == weft.KindBroadcast && me == m.Root {
		t.inputs = []span{{call.Dst, me, 0}}
	}
	for i := range dstBlocks {
		out := span{data: call.Dst[i*size:][:size], origin: i}
		if m.reduces {
			out.origin = allRanks
		} else if m.kind == weft.KindBroadcast || m.kind == weft.KindScatter {
			out.origin = m.Root
		}
		if _, sent := m.kind.Blocks(m.ranks, true); sent > 1 {
			out.block = me
		}
		t.outputs = append(t.outputs, out)
	}
	return t
}

// allToAllV sends blocks of a half and of one and a half counts in turn, so
// that each rank sends and receives as much as in an alltoall.
func (m *meter) allToAllV(dst, src []byte, count int) (t trial) {
	me := m.comm.Rank()
	take := func(buf []byte, from, to int) (block, rest []byte) {
		n := count
		if hops := (to - from + m.ranks) % m.ranks; hops > 0 || m.ranks%2 == 0 {
			n += (hops%2*2 - 1) * (count / 2)
		}
		return buf[:n*m.typ.Size()], buf[n*m.typ.Size():]
	}
	call := weft.Call{Kind: m.kind, Type: m.typ, DstBlocks: make([][]byte, m.ranks), SrcBlocks: make([][]byte, m.ranks)}
	for peer := range m.ranks {
		call.SrcBlocks[peer], src = take(src, me, peer)
		call.DstBlocks[peer], dst = take(dst, peer, me)
		t.inputs = append(t.inputs, span{call.SrcBlocks[peer], me, peer})
		t.outputs = append(t.outputs, span{call.DstBlocks[peer], peer, me})
	}
	t.calls = []weft.Call{call}
	return t
}

// pingPong makes round trips in all pairs of neighbours at once. An odd rank out rests.
func (m *meter) pingPong(dst, src []byte) trial {
	me := m.comm.Rank()
	peer := me ^ 1
	send := weft.Call{Kind: weft.KindSend, Type: m.typ, Root: peer, Src: src}
	recv := weft.Call{Kind: weft.KindRecv, Type: m.typ, Root: peer, Dst: dst}
	switch {
	case peer == m.ranks:
		return trial{}
	case me < peer:
		return trial{[]weft.Call{send, recv}, []span{{src, me, 0}}, []span{{dst, me, 0}}}
	}
	send.Src = dst
	return trial{[]weft.Call{recv, send}, nil, []span{{dst, peer, 0}}}
}
