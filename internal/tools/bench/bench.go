// Package bench times and checks weft's collectives: it is what `weft bench` runs.
package bench

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
)

// Options say what to measure: every combination of the lists.
type Options struct {
	Collectives, Types, Ops []string // names, or "all"
	Sizes                   []human.Size
	// Distinct skips a size that rounds to the same count as the one before.
	Distinct bool
	Root     int

	Loops    int
	LoopTime time.Duration

	InPlace bool
	// Alloc takes the buffers from weft.Alloc. It implies Rewrite.
	Alloc bool
	// Rewrite writes the input afresh before each call, outside the timing, as
	// a backward pass does. Unchanged inputs sit in the peers' caches.
	Rewrite bool
}

// Row is one measurement, in the terms of nccl-tests.
type Row struct {
	Collective string `json:"collective"`
	Ranks      int    `json:"ranks"`
	Transport  string `json:"transport"` // those between rank 0 and its peers
	// Size is the larger of a rank's two buffers, in bytes. Count is the
	// elements in it or, if it has a block for each rank, in a block.
	Size  human.Size `json:"size"`
	Count int        `json:"count"`
	Type  string     `json:"type"`
	Op    string     `json:"op"`
	Time  float64    `json:"time"`  // µs a call
	AlgBW float64    `json:"algbw"` // GB/s
	BusBW float64    `json:"busbw"`
	Wrong int64      `json:"wrong"` // elements, over all ranks and loops
}

// A series is one collective, type and op over all the sizes.
type series struct {
	*collective
	elem *elemType
	op   reduction
}

// reduction has the name "none" for a collective that only moves data.
type reduction struct {
	name string
	op   weft.Op
}

var reductions = []reduction{{"sum", weft.Sum}, {"prod", weft.Prod}, {"min", weft.Min}, {"max", weft.Max}, {"avg", weft.Avg}}

// Check reports what is wrong with the options for a job of this many ranks.
func (o *Options) Check(ranks int) error {
	_, err := o.plan(ranks)
	return err
}

func (o *Options) plan(ranks int) ([]series, error) {
	switch {
	case len(o.Sizes) == 0:
		return nil, errors.New("no sizes to measure")
	case o.Loops < 1 || o.LoopTime < 0:
		return nil, fmt.Errorf("--loops %d, --loop-time %v: want at least one loop, and no negative time", o.Loops, o.LoopTime)
	case o.Root < 0 || o.Root >= ranks:
		return nil, fmt.Errorf("--root %d: want a rank from 0 to %d", o.Root, ranks-1)
	}
	colls, err1 := pick("--collective", o.Collectives, collectives, func(c *collective) string { return c.name })
	types, err2 := pick("--type", o.Types, elemTypes, func(t *elemType) string { return t.name })
	ops, err3 := pick("--op", o.Ops, reductions, func(r reduction) string { return r.name })
	if err := errors.Join(err1, err2, err3, checkMemory(slices.Max(o.Sizes))); err != nil {
		return nil, err
	}
	var all []series
	var skipped error
	for _, coll := range colls {
		for _, s := range combine(coll, types, ops) {
			if err := s.check(ranks, o.InPlace); err != nil {
				skipped = err
			} else {
				all = append(all, s)
			}
		}
	}
	if len(all) == 0 {
		return nil, skipped
	}
	return all, nil
}

func combine(coll *collective, types []*elemType, ops []reduction) (all []series) {
	if !coll.reduces {
		ops = []reduction{{name: "none"}}
	}
	if coll.name == "barrier" {
		types = types[:1]
	}
	for _, elem := range types {
		for _, op := range ops {
			all = append(all, series{coll, elem, op})
		}
	}
	return all
}

func (s series) check(ranks int, inPlace bool) error {
	switch {
	case s.op.name == "avg" && s.elem.precision == 0:
		return fmt.Errorf("--op avg is for floating-point types, not %s", s.elem.name)
	case s.name == "pingpong" && ranks < 2:
		return errors.New("pingpong needs at least 2 ranks: add -n 2")
	case s.name == "alltoallv" && inPlace:
		return errors.New("alltoallv is measured with uneven blocks, which cannot be exchanged --in-place")
	}
	return nil
}

// aliases are the names that nccl-tests and PyTorch use.
var aliases = map[string]string{
	"float": "float32", "double": "float64", "half": "float16", "fp16": "float16", "bf16": "bfloat16",
	"bcast": "broadcast", "sendrecv": "pingpong",
}

func pick[T any](flag string, names []string, known []T, nameOf func(T) string) ([]T, error) {
	knownNames := make([]string, len(known))
	for i, k := range known {
		knownNames[i] = nameOf(k)
	}
	if len(names) == 0 {
		names = []string{""}
	}
	var picked []T
	for _, given := range names {
		name := strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(given))
		if name == "all" {
			return known, nil
		}
		if full, ok := aliases[name]; ok {
			name = full
		}
		i := slices.Index(knownNames, name)
		if i < 0 {
			return nil, fmt.Errorf("%s %q: want %s or all", flag, given, strings.Join(knownNames, ", "))
		}
		picked = append(picked, known[i])
	}
	return picked, nil
}

// Run measures each row and hands it to emit. All ranks call it with the same options.
func Run(ctx context.Context, c *weft.Comm, o *Options, emit func(Row) error) error {
	all, err := o.plan(c.Size())
	if err != nil {
		return err
	}
	for _, s := range all {
		if err := s.elem.run(ctx, c, o, s, emit); err != nil {
			return fmt.Errorf("%s of %s: %w", s.name, s.elem.name, err)
		}
	}
	return nil
}

// row describes a measurement of count elements (in a block) that took this long a call.
func (s series) row(c *weft.Comm, count int, seconds float64, wrong int64) Row {
	size := count * s.blocks(c.Size()) * s.elem.size
	r := Row{
		Collective: s.name, Ranks: c.Size(), Transport: transports(c),
		Size: human.Size(size), Count: count, Type: s.elem.name, Op: s.op.name,
		Time: seconds * 1e6, Wrong: wrong,
	}
	if seconds > 0 {
		r.AlgBW = float64(size) / seconds / 1e9
		r.BusBW = r.AlgBW * s.busFactor(float64(c.Size()))
	}
	if s.name == "barrier" {
		r.Type = "none"
	}
	return r
}

func transports(c *weft.Comm) string {
	names := map[string]bool{}
	for peer := range c.Size() {
		if peer != c.Rank() {
			names[c.Transport(peer)] = true
		}
	}
	delete(names, "")
	return strings.Join(slices.Sorted(maps.Keys(names)), ",")
}

// Sweep lists the sizes from first to last, each factor times the one before.
func Sweep(first, last human.Size, factor int) ([]human.Size, error) {
	if factor < 2 {
		return nil, fmt.Errorf("--factor %d: want 2 or more", factor)
	}
	if first > last {
		return nil, fmt.Errorf("--min-bytes (%v) is above --max-bytes (%v)", first, last)
	}
	sizes := []human.Size{first}
	for size := first; size < last && size <= last/human.Size(factor); {
		size = max(size*human.Size(factor), 1)
		sizes = append(sizes, size)
	}
	return sizes, nil
}
