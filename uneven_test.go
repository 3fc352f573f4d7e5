package weft_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/testing/testrank"
)

var unevenKinds = []string{"AllGatherV", "ReduceScatterV", "GatherV", "ScatterV"}

// marked is the elements that one rank has for another.
func marked(from, to int) func(int) int32 {
	return func(i int) int32 { return int32(from<<24 + to<<20 + i) }
}

// unevenCall makes one of unevenKinds, and checks this rank's result.
func unevenCall(ctx context.Context, c *weft.Comm, kind string, lengths []int, root int, inPlace, start bool) error {
	n, me := c.Size(), c.Rank()
	what := fmt.Sprintf("%s of %v, root %d, in place %v", kind, lengths, root, inPlace)
	gathers, rooted := strings.Contains(kind, "Gather"), kind == "GatherV" || kind == "ScatterV"
	own := filled(lengths[me], marked(me, 0))
	var list [][]int32
	if !rooted || me == root {
		list = filled(n, func(rank int) []int32 { return filled(lengths[rank], marked(me, rank+1)) })
		if inPlace && gathers {
			list[me] = own
		} else if inPlace {
			own = list[me]
		}
	}
	run := func(do func() error, begin func() *weft.Request) error {
		if start {
			return begin().Wait()
		}
		return do()
	}
	var err error
	switch kind {
	case "AllGatherV":
		err = run(func() error { return weft.AllGatherV(ctx, c, list, own) },
			func() *weft.Request { return weft.StartAllGatherV(ctx, c, list, own) })
	case "GatherV":
		err = run(func() error { return weft.GatherV(ctx, c, list, own, root) },
			func() *weft.Request { return weft.StartGatherV(ctx, c, list, own, root) })
	case "ScatterV":
		err = run(func() error { return weft.ScatterV(ctx, c, own, list, root) },
			func() *weft.Request { return weft.StartScatterV(ctx, c, own, list, root) })
		return expect(what, err, own, marked(root, me+1))
	default:
		err = run(func() error { return weft.ReduceScatterV(ctx, c, own, list, weft.Sum) },
			func() *weft.Request { return weft.StartReduceScatterV(ctx, c, own, list, weft.Sum) })
		return expect(what, err, own, func(i int) int32 { return int32(n*(n-1)/2<<24) + int32(n)*marked(0, me+1)(i) })
	}
	for rank := range list {
		if err := expect(fmt.Sprint(what, ", from ", rank), err, list[rank], marked(rank, 0)); err != nil {
			return err
		}
	}
	return err
}

// unevenTrials makes each kind on seeded lengths: all empty, short, middling, and with one block of several tiles.
func unevenTrials(ctx context.Context, c *weft.Comm, kinds []string) error {
	alike, mine := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, uint64(c.Rank())))
	for trial, most := range []int{0, 3, 40, 3000, 40_000, 1000} {
		for _, kind := range kinds {
			lengths := filled(c.Size(), func(int) int { return alike.IntN(most+1) * min(alike.IntN(4), 1) })
			if trial == 5 {
				lengths[alike.IntN(c.Size())] = 900_001
			}
			if err := unevenCall(ctx, c, kind, lengths, alike.IntN(c.Size()), mine.IntN(2) == 0, mine.IntN(4) == 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func TestUnevenBlocksByEveryAlgorithm(t *testing.T) {
	const allGather, reduceScatter, gather, scatter = "AllGatherV", "ReduceScatterV", "GatherV", "ScatterV"
	shm, socket := transports("shm"), transports("socket")
	racks, inOrder := placed(2, 0, 1, 0, 3, 2, 0), placed(0, 0, 1, 2, 2, 2)
	for _, test := range []struct {
		algorithm string
		n         int
		path      setting
		kinds     []string
	}{
		{"copy", 1, shm, unevenKinds},
		{"shared", 3, shm, unevenKinds},
		{"shared-split", 3, shm, []string{allGather}},
		{"shared-ring", 3, shm, []string{reduceScatter}},
		{"ring", 5, socket, []string{allGather, reduceScatter}},
		{"doubling", 5, socket, []string{allGather}},
		{"halving", 5, socket, []string{reduceScatter}},
		{"direct", 3, shm, []string{allGather, reduceScatter}},
		{"star", 3, socket, unevenKinds},
		{"host-ring", 7, racks, []string{allGather, reduceScatter}},
		{"host-doubling", 7, racks, []string{allGather}},
		{"host-halving", 7, racks, []string{reduceScatter}},
		{"host-tree", 7, racks, []string{gather, scatter}},
		{"host-direct", 7, racks, []string{gather, scatter}},
		{"host-chain", 6, inOrder, []string{reduceScatter}},
	} {
		t.Run(test.algorithm, func(t *testing.T) {
			settings := []setting{test.path}
			if test.n > 1 {
				settings = append(settings, algo(test.algorithm))
			}
			job(t, test.n, func(ctx context.Context, c *weft.Comm) error {
				err := errors.Join(unevenTrials(ctx, c, test.kinds), ranBy(c, test.algorithm, test.kinds...))
				if s := c.Stats(); len(s.Algorithms) != len(test.kinds) || s.Calls != uint64(6*len(test.kinds)) {
					err = errors.Join(err, fmt.Errorf("%d calls are counted as %v", s.Calls, s.Algorithms))
				}
				return err
			}, settings...)
		})
	}
}

func TestUnevenBlocksAmongEqualOnes(t *testing.T) {
	onEveryPath(t, 4, func(ctx context.Context, c *weft.Comm) error {
		return errors.Join(trials(5)(ctx, c), unevenTrials(ctx, c, unevenKinds), trials(5)(ctx, c))
	})
}

// sentAbroad returns the bytes that this rank has sent to other hosts, and had from them.
func sentAbroad(c *weft.Comm, hostOf []int) (sent, received int) {
	for _, peer := range c.Stats().Peers {
		for _, device := range peer.Devices {
			if hostOf[peer.Rank] != hostOf[c.Rank()] {
				sent += int(device.Sent)
				received += int(device.Received)
			}
		}
	}
	return sent, received
}

func TestSkewedBlocksCrossEachHostsLinkOnce(t *testing.T) {
	hostOf := []int{0, 1, 2, 3, 0, 1, 2, 3}
	lengths := []int{1000, 1 << 20, 0, 7, 50_000, 0, 1, 3000}
	const root, hostCount = 2, 4
	all := 0
	for _, length := range lengths {
		all += 4 * length
	}
	for _, kind := range unevenKinds {
		t.Run(kind, func(t *testing.T) {
			var mu sync.Mutex
			var sent, received [hostCount]int
			job(t, len(hostOf), func(ctx context.Context, c *weft.Comm) error {
				err := errors.Join(unevenCall(ctx, c, kind, lengths, root, false, false), c.Barrier(ctx))
				out, in := sentAbroad(c, hostOf)
				mu.Lock()
				defer mu.Unlock()
				sent[hostOf[c.Rank()]] += out
				received[hostOf[c.Rank()]] += in
				if kind == "AllGatherV" || kind == "ReduceScatterV" {
					err = errors.Join(err, ranBy(c, "host-ring", kind))
				}
				return err
			}, hosts(hostCount))
			least := (hostCount - 1) * all
			if kind == "GatherV" || kind == "ScatterV" {
				least = all - 4*(lengths[root]+lengths[root+hostCount])
			}
			total := sent[0] + sent[1] + sent[2] + sent[3]
			busiest := max(slices.Max(sent[:]), slices.Max(received[:]))
			t.Logf("%.3f times the least in all; the busiest link carries %.3f times the data", float64(total)/float64(least), float64(busiest)/float64(all))
			if total < least || total > least+least/50 || busiest > all+all/50 {
				t.Errorf("the hosts sent %v and received %v bytes, of %d; %d in all would do", sent, received, all, least)
			}
		})
	}
}

func exchangeBlocks(ctx context.Context, c *weft.Comm, length func(from, to int) int) error {
	me := c.Rank()
	src := filled(c.Size(), func(to int) []int32 { return filled(length(me, to), marked(me, to)) })
	dst := filled(c.Size(), func(from int) []int32 { return make([]int32, length(from, me)) })
	err := weft.AllToAllV(ctx, c, dst, src)
	for from := range dst {
		if err := expect(fmt.Sprint("from ", from), err, dst[from], marked(from, me)); err != nil {
			return err
		}
	}
	return nil
}

func TestAllToAllVMergesShortBlocksBetweenHosts(t *testing.T) {
	hostOf := []int{2, 0, 1, 0, 3, 2, 0}
	n := len(hostOf)
	seeded := func(seed uint64, choices ...int) func(from, to int) int {
		rng := rand.New(rand.NewPCG(seed, 3))
		lengths := filled(n*n, func(int) int { return choices[rng.IntN(len(choices))] })
		return func(from, to int) int { return lengths[from*n+to] }
	}
	job(t, n, func(ctx context.Context, c *weft.Comm) error {
		err := errors.Join(exchangeBlocks(ctx, c, seeded(0, 0, 1, 5, 1024)), ranBy(c, "host-direct", "AllToAllV"))
		for _, peer := range c.Stats().Peers {
			if hostOf[peer.Rank] == hostOf[c.Rank()] && len(peer.Devices) > 0 {
				err = errors.Join(err, fmt.Errorf("short blocks made a connection to rank %d of the same host", peer.Rank))
			}
		}
		for seed := range uint64(8) {
			err = errors.Join(err, exchangeBlocks(ctx, c, seeded(seed, 0, 3, 700, 1024, 1025, 20_000)))
		}
		err = errors.Join(err, exchangeBlocks(ctx, c, seeded(0, 0, 2000)))
		if ran := c.Stats().Algorithms["AllToAllV"]; ran["host-direct"] != 9 || ran["direct"] != 1 {
			err = errors.Join(err, fmt.Errorf("AllToAllV ran %v", ran))
		}
		return err
	}, placed(hostOf...))

	// One long block among short ones pads none of them.
	job(t, n, func(ctx context.Context, c *weft.Comm) error {
		err := exchangeBlocks(ctx, c, func(from, to int) int {
			if from == 0 && to == 1 {
				return 1024
			}
			return 1
		})
		if sent, _ := sentAbroad(c, hostOf); sent > 6000 {
			err = errors.Join(err, fmt.Errorf("it sent %d bytes to other hosts", sent))
		}
		return errors.Join(err, ranBy(c, "host-direct", "AllToAllV"))
	}, placed(hostOf...))
}

func TestUnevenCallsInABatchAndScaled(t *testing.T) {
	onEveryPath(t, 4, func(ctx context.Context, c *weft.Comm) error {
		n, me := c.Size(), c.Rank()
		list := func(value float32) (blocks [][]float32, bytes [][]byte) {
			blocks = filled(n, func(rank int) []float32 { return slices.Repeat([]float32{value}, 1000*rank) })
			return blocks, filled(n, func(rank int) []byte { return weft.Bytes(blocks[rank]) })
		}
		inputs, inputBytes := list(2)
		gathered, gatheredBytes := list(-1)
		averaged, averagedBytes := list(float32(me))
		sums := make([]float32, 1000*me)
		own := slices.Repeat([]float32{float32(me)}, 1000*me)
		started := c.StartBatch(ctx, []weft.Call{
			{Kind: weft.KindReduceScatterV, Type: weft.TypeFloat32, Dst: weft.Bytes(sums), SrcBlocks: inputBytes, Scale: weft.ScaleBy(float64(me))},
			{Kind: weft.KindAllGatherV, Type: weft.TypeFloat32, DstBlocks: gatheredBytes, Src: weft.Bytes(own)},
			{Kind: weft.KindReduceScatterV, Type: weft.TypeFloat32, Op: weft.Avg, Dst: averagedBytes[me], SrcBlocks: averagedBytes},
		})
		clear(inputBytes)
		clear(gatheredBytes)
		err := started.Wait()
		return errors.Join(
			expect("the scaled sum", err, sums, func(int) float32 { return 12 }),
			expect("its input", err, inputs[3], func(int) float32 { return 2 }),
			expect("the average", err, averaged[me], func(int) float32 { return 1.5 }),
			expect("AllGatherV", err, gathered[2], func(int) float32 { return 2 }))
	})
}

func TestUnevenArgumentsAreChecked(t *testing.T) {
	job(t, 2, func(ctx context.Context, c *weft.Comm) (err error) {
		b := make([]int32, 12)
		both := [][]int32{b[:2], b[2:4]}
		for want, got := range map[string]error{
			"one for each rank": weft.AllGatherV(ctx, c, both[:1], b[8:10]),
			"equally long":      weft.ReduceScatterV(ctx, c, b[8:11], both, weft.Sum),
			"the same slice as": weft.AllGatherV(ctx, c, both, both[1-c.Rank()]),
			"overlaps":          weft.ScatterV(ctx, c, b[1:3], both, c.Rank()),
			"root 2":            weft.GatherV(ctx, c, both, b[8:10], 2),
			"another writes": c.DoBatch(ctx, []weft.Call{
				{Kind: weft.KindGatherV, Type: weft.TypeInt32, Root: c.Rank(), DstBlocks: [][]byte{weft.Bytes(both[0]), weft.Bytes(both[1])}, Src: weft.Bytes(b[8:10])},
				{Kind: weft.KindScatterV, Type: weft.TypeInt32, Root: 1 - c.Rank(), Dst: weft.Bytes(b[3:5])},
			}),
		} {
			if _, ok := errors.AsType[*weft.ArgumentError](got); !ok || !strings.Contains(got.Error(), want) {
				err = errors.Join(err, fmt.Errorf("got %w, want %q", got, want))
			}
		}
		return err
	})
}

// Rank 1 takes its block to be longer than the others do, and rank 2's to be as much shorter.
func TestUnevenMismatchShowsBothLengths(t *testing.T) {
	for _, path := range paths {
		for _, kind := range append([]string{"AllToAllV"}, unevenKinds...) {
			t.Run(path.name+"/"+kind, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), testrank.Timeout)
				defer cancel()
				comms, errs := testjob.Join(ctx, 4, path.set)
				if err := errors.Join(errs...); err != nil {
					t.Fatal(err)
				}
				testrank.Each(4, func(rank int) {
					c, lengths := comms[rank], []int{5, 111, 333, 0}
					if rank == 1 {
						lengths = []int{5, 333, 111, 0}
					}
					var err error
					if kind == "AllToAllV" {
						err = exchangeBlocks(ctx, c, func(from, _ int) int { return lengths[from] })
					} else {
						err = unevenCall(ctx, c, kind, lengths, 3, false, false)
					}
					if err == nil && kind == "GatherV" && rank != 3 { // it has no result that could be wrong
						err = c.Barrier(ctx)
					}
					e, ok := errors.AsType[*weft.MismatchError](err)
					if !ok || !strings.Contains(e.Error(), kind+"(111 x int32") || !strings.Contains(e.Error(), kind+"(333 x int32") {
						t.Errorf("rank %d: got %v", rank, err)
					}
				})
				testrank.Each(4, func(rank int) { _ = comms[rank].Close() })
			})
		}
	}
}
