package sched

// boardChunk is the best length for a block on the board: several fit in a
// core's own cache, and each is worth the flag that announces it.
const boardChunk = 128 << 10

// boardForm is the geometry of a shared algorithm on n seats.
type boardForm struct {
	parts, rounds int
	outbox        int  // blocks that a seat shows
	bank          int  // blocks in all
	lockstep      bool // see Plan.Lockstep
	notes         bool // a small tile may go in the notes
}

func onBoard(c Collective, name string, build func(*builder), form func(n int) boardForm, cost func(n, tile int64) (work, int64)) algorithm {
	return algorithm{
		collective: c, name: name, medium: board, build: build,
		ordered: name != "shared-ring", streams: !form(2).lockstep,
		shape: func(l *Layout, bytes int) shape {
			f := form(l.n)
			return shape{
				parts: f.parts, rounds: f.rounds, want: boardChunk, bank: f.bank, lockstep: f.lockstep,
				small: f.notes && bytes*f.outbox <= l.Room().SlotBytes,
			}
		},
		cost: func(l *Layout, tile int64, _ Plan) (int64, int64) {
			w, busiest := cost(int64(l.n), tile)
			return l.timed(w, busiest, boardPrice)
		},
	}
}

// oneEach is the form in which every seat may show one whole tile.
func oneEach(rounds int, lockstep bool) func(int) boardForm {
	return func(n int) boardForm {
		return boardForm{parts: 1, rounds: rounds, outbox: 1, bank: n, lockstep: lockstep, notes: true}
	}
}

// oneForEach is the form in which every seat shows a whole tile to each other.
func oneForEach(n int) boardForm {
	return boardForm{parts: 1, rounds: 2, outbox: n, bank: n * n, lockstep: true, notes: true}
}

func splitForm(lockstep bool) func(int) boardForm {
	return func(n int) boardForm {
		return boardForm{parts: n, rounds: 3, outbox: n, bank: n * n, lockstep: lockstep}
	}
}

func swapForm(n int) boardForm {
	return boardForm{parts: 2, rounds: 3, outbox: n, bank: n * n, lockstep: true}
}

func ringForm(n int) boardForm { return boardForm{parts: n, rounds: n + 1, bank: n, lockstep: true} }

func boardAlgorithms() []algorithm {
	return []algorithm{
		onBoard(AllReduce, "shared", (*builder).sharedAllReduce, oneEach(2, true), func(n, tile int64) (work, int64) {
			return evenly(n, 1, n-1, (n+1)*tile, 0), 0
		}),
		onBoard(AllReduce, "shared-star", (*builder).sharedStarReduce, oneEach(3, true), func(n, tile int64) (work, int64) {
			return work{2, n, (n + 3) * tile, 4 * n, 3 * n * tile, 0}, 0
		}),
		onBoard(AllReduce, "shared-split", (*builder).sharedSplitReduce, splitForm(true), func(n, tile int64) (work, int64) {
			return evenly(n, 2, 4*(n-1), 3*(n-1)*tile/n, 0), 0
		}),
		onBoard(AllReduce, "shared-ring", (*builder).sharedRingReduce, ringForm, func(n, tile int64) (work, int64) {
			// Each hop waits for the slowest of its lines, with nothing else to fetch.
			return evenly(n, n, 4*(n-1)+12*(n-2), (2*n-1)*tile/n, 0), 0
		}),

		onBoard(Reduce, "shared", (*builder).sharedStarReduce, oneEach(2, false), func(n, tile int64) (work, int64) {
			return work{0, n - 1, (n - 1) * tile, n, 2 * (n - 1) * tile, 0}, 0
		}),
		onBoard(Reduce, "shared-split", (*builder).sharedSplitReduce, splitForm(true), func(n, tile int64) (work, int64) {
			return work{2, 4 * (n - 1), 3 * (n - 1) * tile / n, 2 * n * n, (2*n - 1) * tile, 0}, 0
		}),
		onBoard(Reduce, "shared-ring", (*builder).sharedRingReduce, ringForm, func(n, tile int64) (work, int64) {
			return work{n, 4 * (n - 1), (2*n - 1) * tile / n, 2 * n * n, (n + 1) * tile, 0}, 0
		}),

		onBoard(ReduceScatter, "shared", (*builder).sharedSplitReduce, oneForEach, func(n, tile int64) (work, int64) {
			return evenly(n, 1, 2*(n-1), 2*(n-1)*tile, 0), 0
		}),
		onBoard(ReduceScatter, "shared-ring", (*builder).sharedRingReduce, func(n int) boardForm {
			return boardForm{parts: 1, rounds: n, bank: n, lockstep: true}
		}, func(n, tile int64) (work, int64) {
			return evenly(n, n-1, 2*(n-1), n*tile, 0), 0
		}),

		onBoard(AllGather, "shared", (*builder).sharedAllGather, oneEach(2, true), func(n, tile int64) (work, int64) {
			return evenly(n, 1, n-1, n*tile, 0), 0
		}),
		onBoard(AllGather, "shared-split", (*builder).sharedSwap, swapForm, func(n, tile int64) (work, int64) {
			return evenly(n, 2, 2*(n-1), 3*(n-1)*tile/2, 0), 0
		}),
		onBoard(AllToAll, "shared", (*builder).sharedAllToAll, oneForEach, func(n, tile int64) (work, int64) {
			return evenly(n, 1, n-1, (2*n-1)*tile, 0), 0
		}),
		onBoard(AllToAll, "shared-split", (*builder).sharedSwap, swapForm, func(n, tile int64) (work, int64) {
			return evenly(n, 2, 2*(n-1), (3*n-1)*tile/2, 0), 0
		}),
		onBoard(Broadcast, "shared", (*builder).sharedBroadcast, func(n int) boardForm {
			return boardForm{parts: 1, rounds: 2, outbox: 1, bank: n, notes: true}
		}, func(n, tile int64) (work, int64) {
			return evenly(n, 0, 1, tile, 0), 0
		}),
		onBoard(Gather, "shared", (*builder).sharedGather, oneEach(2, false), fanCost),
		onBoard(Scatter, "shared", (*builder).sharedScatter, func(n int) boardForm {
			return boardForm{parts: 1, rounds: 2, outbox: n, bank: n * n, notes: true}
		}, fanCost),
	}
}

// fanCost describes a gather or a scatter.
func fanCost(n, tile int64) (work, int64) {
	return work{0, n - 1, n * tile, n, (2*n - 1) * tile, 0}, 0
}

// mapped is never chosen by cost: it runs whenever the buffers allow.
var mapped = algorithm{
	collective: AllReduce, name: "mapped", ordered: true, build: (*builder).mappedAllReduce,
	shape: func(l *Layout, _ int) shape { return shape{parts: l.n, rounds: 1, want: boardChunk, scratch: 1} },
}
