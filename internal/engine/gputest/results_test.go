//go:build linux

package gputest

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
	"github.com/weftccl/weft/internal/testing/testjob"
)

// collectives runs every one at each count of a call's longer buffer. Ranks differ on being in place.
func collectives(counts ...int) body {
	return func(r *rank) error {
		for i, count := range counts {
			for kind := range weft.KindSend {
				s := shape{weft.Call{Kind: kind, Type: weft.TypeInt32, Root: i % r.Size()}, count, (i+r.Rank())%2 == 0}
				if dst, src := kind.Blocks(r.Size(), true); max(dst, src) != 1 || kind > weft.KindBarrier {
					s.count = (count + r.Size() - 1) / r.Size()
				}
				if err := r.compare(r.layout(s)); err != nil {
					return err
				}
			}
		}
		return nil
	}
}

// The counts of int32 are copied whole, in chunks, by GPUs of their own, and by any.
const short, middling, long = 1037, 100_003, 530_003

// tookBetweenHosts is for three ranks on two hosts. Only those that share a host have more than a window.
func tookBetweenHosts(r *rank) error {
	if r.Rank() == 2 {
		return r.took("staged")
	}
	return r.took("staged", "pinned")
}

var paths = []struct {
	name   string
	option testjob.Option
	took   body
}{
	{"peer", func(*weft.Config) {}, took("staged", "peer")},
	{"pinned", noPeers, took("staged", "pinned")},
	{"sockets", sockets, took("staged")},
	{"hosts", twoHosts, tookBetweenHosts},
}

func TestEveryCollective(t *testing.T) {
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) {
			skipIfShort(t, path.name == "pinned" || path.name == "hosts")
			standIn(t, fakecuda.Options{})
			job(t, 3, all(collectives(0, 1, short, middling, long, middling), batches, path.took), path.option)
		})
	}
	t.Run("alone", func(t *testing.T) {
		testgpu.Use(t)
		job(t, 1, all(collectives(0, short, long), scaled(short, long), exchange(0, short, long), took("staged")))
	})
}

// algorithm runs the calls that have a choice of algorithms, in a job that is set to one.
func algorithm(name string) body {
	return func(r *rank) error {
		for _, kind := range []weft.Kind{weft.KindAllReduce, weft.KindReduce, weft.KindBroadcast} {
			if err := r.compare(r.layout(shape{Call: weft.Call{Kind: kind, Type: weft.TypeInt32, Root: 1}, count: long, inPlace: r.Rank()%2 == 0})); err != nil {
				return err
			}
		}
		if ran := r.Stats().Algorithms["AllReduce"]; len(ran) != 1 || ran[name] == 0 {
			return fmt.Errorf("AllReduce ran %v", ran)
		}
		return nil
	}
}

func TestEveryAlgorithm(t *testing.T) {
	for path, names := range [][]string{
		{"shared", "shared-split"},
		{"shared-ring", "ring"},
		{"doubling", "halving", "tree", "star", "direct"},
		{"host-ring", "host-halving", "host-tree"},
	} {
		for _, name := range names {
			t.Run(paths[path].name+"/"+name, func(t *testing.T) {
				skipIfShort(t, name != "host-ring")
				standIn(t, fakecuda.Options{})
				job(t, 4, algorithm(name), paths[path].option, algo(name))
			})
		}
	}
}

// Buffers that are longer than the staging memory go round it.
func TestStagingIsBounded(t *testing.T) {
	skipIfShort(t, true)
	longer := func(mebibytes int, kinds ...weft.Kind) body {
		return func(r *rank) (err error) {
			for _, kind := range kinds {
				s := shape{weft.Call{Kind: kind, Type: weft.TypeFloat32}, mebibytes<<18 + 3, true}
				if kind == weft.KindAllReduce && r.Rank() == 0 {
					s.Scale = weft.ScaleBy(0.3)
				}
				err = cmp.Or(err, r.compare(r.layout(s)))
			}
			return err
		}
	}
	goRound := map[string]body{
		"peer":    all(longer(56, weft.KindAllReduce), longer(14, weft.KindGatherV, weft.KindScatterV, weft.KindAllToAllV)),
		"pinned":  longer(28, weft.KindAllReduce),
		"sockets": longer(37, weft.KindAllReduce),
	}
	for _, path := range paths[:3] {
		t.Run(path.name, func(t *testing.T) {
			const ranks, bound = 2, 128 << 20
			fake := standIn(t, fakecuda.Options{})
			job(t, ranks, all(goRound[path.name], exchange(1), path.took), path.option, reproducible)
			if used := fake.Usage(); max(used.PeakPinned, used.PeakDevice) > ranks*bound {
				t.Errorf("%d ranks took %+v", ranks, used)
			}
		})
	}
}

func typesAndOps(bytes int) body {
	return func(r *rank) error {
		for elem := range weft.TypeBool + 1 {
			for op := range weft.Xor + 1 {
				if reduce.For(reduce.Type(elem), reduce.Op(op)) == nil {
					continue
				}
				if err := r.compare(r.layout(shape{weft.Call{Kind: weft.KindAllReduce, Type: elem, Op: op}, bytes/elem.Size() + 3, true})); err != nil {
					return err
				}
			}
		}
		return nil
	}
}

func everyTypeAndOp(r *rank) error {
	return all(typesAndOps(2<<20), took("peer"), scaled(long))(r)
}

// The input is random bits, so it holds NaNs, infinities and denormals.
func TestEveryTypeAndOp(t *testing.T) {
	if testgpu.Use(t) == nil {
		processes(t, 3, "types", "WEFT_REPRODUCIBLE=1")
		return
	}
	job(t, 3, all(one(sum(long)), typesAndOps(64<<10), took("peer")), reproducible)
}

func scaled(counts ...int) body {
	return func(r *rank) error {
		for i, count := range counts {
			for _, kind := range []weft.Kind{weft.KindAllReduce, weft.KindReduce, weft.KindReduceScatter, weft.KindReduceScatterV} {
				s := shape{weft.Call{Kind: kind, Type: []weft.Type{weft.TypeFloat32, weft.TypeBFloat16}[i%2]}, count, kind == weft.KindAllReduce}
				if kind == weft.KindReduceScatter || kind == weft.KindReduceScatterV {
					s.count = count/r.Size() + 1
				}
				if r.Rank() != 1 {
					s.Scale = weft.ScaleBy(0.3 + float64(r.Rank()))
				}
				if err := r.compare(r.layout(s)); err != nil {
					return err
				}
			}
		}
		return nil
	}
}

func batches(r *rank) error {
	gather := shape{Call: weft.Call{Kind: weft.KindAllGather, Type: weft.TypeUint8}, count: 33}
	broadcast := shape{Call: weft.Call{Kind: weft.KindBroadcast, Type: weft.TypeInt16, Root: 1}, count: 9}
	before := r.Stats().Calls
	err := r.compare(r.layout(sum(3), gather, sum(long), broadcast, sum(100), gather, sum(0), broadcast, sum(middling)))
	if err = cmp.Or(err, r.Barrier(r.ctx)); err == nil && r.Stats().Calls-before != 2*6+1 {
		err = fmt.Errorf("two batches and a barrier took %d calls", r.Stats().Calls-before)
	}
	return err
}

func TestScales(t *testing.T) {
	for _, path := range paths {
		t.Run(path.name, func(t *testing.T) {
			skipIfShort(t, path.name != "peer")
			standIn(t, fakecuda.Options{})
			job(t, 3, all(scaled(long, middling, short), path.took), path.option, reproducible)
		})
	}
}

func mixed(onHost int) body {
	return func(r *rank) error {
		r.onHost = r.Rank() == onHost
		return nil
	}
}

func TestRanksMixTheirMemory(t *testing.T) {
	calls := all(collectives(short, long), batches, exchange(short, 1<<18+1))
	for name, c := range map[string]struct {
		body   body
		option testjob.Option
	}{
		"from the start":            {all(mixed(1), calls, took("staged", "pinned"), mixed(-1), one(sum(long)), one(sum(short)), took("staged", "pinned")), reproducible},
		"once peers are reached":    {all(one(sum(long)), mixed(0), calls, scaled(middling), took("staged", "peer", "pinned")), reproducible},
		"between hosts, and in one": {all(mixed(1), calls, tookBetweenHosts), twoHosts},
	} {
		t.Run(name, func(t *testing.T) {
			skipIfShort(t, name != "once peers are reached")
			standIn(t, fakecuda.Options{})
			job(t, 3, c.body, c.option)
		})
	}
}

func TestAPathIsProvedByTryingIt(t *testing.T) {
	for name, options := range map[string]fakecuda.Options{
		"no peer access":     {RefusePeer: true},
		"other memory shown": {WrongImports: true},
		"no device memory":   {RefuseAlloc: true},
	} {
		t.Run(name, func(t *testing.T) {
			standIn(t, options)
			job(t, 2, all(one(sum(long)), took("pinned")))
		})
	}
	t.Run("ranks that share a GPU stage between hosts", func(t *testing.T) {
		standIn(t, fakecuda.Options{Devices: 1})
		job(t, 3, all(one(sum(long)), took("staged")), twoHosts)
	})
	t.Run("no room for the shared buffers", func(t *testing.T) {
		fake := standIn(t, fakecuda.Options{})
		job(t, 2, func(r *rank) error {
			err := cmp.Or(r.compare(r.layout(sum(short))), r.Barrier(r.ctx))
			fake.Set(func(o *fakecuda.Options) { o.RefusePin = true })
			return cmp.Or(err, r.compare(r.layout(sum(long))), r.took("staged"))
		})
	})
}

// Ranks that share a GPU leave more to the host.
func TestWhereGPUsTakeOver(t *testing.T) {
	for devices, want := range map[int]uint64{1: 1, 2: 2} {
		t.Run(fmt.Sprint(devices), func(t *testing.T) {
			standIn(t, fakecuda.Options{Devices: devices})
			job(t, 2, func(r *rank) error {
				err := cmp.Or(r.compare(r.layout(sum(long))), r.compare(r.layout(sum(middling))), r.Barrier(r.ctx))
				if got := r.Stats().GPUPaths; got["peer"] != want {
					err = cmp.Or(err, fmt.Errorf("the paths are %v, want %d by peer access", got, want))
				}
				return err
			})
		})
	}
}
