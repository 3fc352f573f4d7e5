// Package bench times and checks weft's collectives: it is what `weft bench` runs.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

	// Device holds the buffers: cpu, which is the default, cuda or cuda:N.
	Device  string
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
	CPU   float64    `json:"cpu"`   // µs of the busiest rank's processor time a call
	AlgBW float64    `json:"algbw"` // GB/s
	BusBW float64    `json:"busbw"`
	Wrong int64      `json:"wrong"` // elements, over all ranks and loops

	Device  string  `json:"device,omitempty"`  // cuda, or empty for host memory
	Enqueue float64 `json:"enqueue,omitempty"` // µs that a call on a GPU takes its caller
	Latency float64 `json:"latency,omitempty"` // µs until its stream is done, if it is alone
	Path    string  `json:"path,omitempty"`    // that rank 0's calls on a GPU took
}

// A series is one collective, type and op over all the sizes.
type series struct {
	collective
	numbers
}

var (
	types = []weft.Type{
		weft.TypeInt8, weft.TypeUint8, weft.TypeInt16, weft.TypeUint16, weft.TypeInt32, weft.TypeUint32, weft.TypeInt64, weft.TypeUint64,
		weft.TypeFloat16, weft.TypeBFloat16, weft.TypeFloat32, weft.TypeFloat64,
	}
	ops = []weft.Op{weft.Sum, weft.Prod, weft.Min, weft.Max, weft.Avg}
)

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
	collectives, err1 := pick("--collective", o.Collectives, collectives)
	types, err2 := pick("--type", o.Types, types)
	ops, err3 := pick("--op", o.Ops, ops)
	_, _, err4 := o.findGPU()
	if err := errors.Join(err1, err2, err3, err4, checkMemory(slices.Max(o.Sizes))); err != nil {
		return nil, err
	}
	var all []series
	var skipped error // counts only if nothing is left
	for _, c := range collectives {
		for i, typ := range types {
			for j, op := range ops {
				if !c.reduces {
					op = weft.Sum
				}
				switch {
				case j > 0 && !c.reduces, i > 0 && c.kind == weft.KindBarrier: // it has no op, or no type, to vary
				case op == weft.Avg && precision[typ] == 0:
					skipped = fmt.Errorf("--op avg is for floating-point types, not %v", typ)
				case c.kind == weft.KindSend && ranks < 2:
					skipped = errors.New("pingpong needs at least 2 ranks: add -n 2")
				case c.kind == weft.KindAllToAllV && o.InPlace:
					skipped = errors.New("alltoallv is measured with uneven blocks, which cannot be exchanged --in-place")
				default:
					all = append(all, series{c, numbers{ranks: ranks, typ: typ, op: op}})
				}
			}
		}
	}
	if len(all) == 0 {
		return nil, skipped
	}
	return all, nil
}

// aliases are the names that people know from nccl-tests, PyTorch and NumPy.
var aliases = map[string]string{
	"float": "float32", "fp32": "float32", "f32": "float32", "double": "float64", "fp64": "float64", "f64": "float64",
	"half": "float16", "fp16": "float16", "f16": "float16", "bf16": "bfloat16",
	"mean": "avg", "average": "avg", "product": "prod", "bcast": "broadcast", "sendrecv": "pingpong",
}

var ignoredInNames = strings.NewReplacer("_", "", "-", "", " ", "", `"`, "", "'", "", "torch.", "")

func pick[T fmt.Stringer](flag string, names []string, known []T) (picked []T, err error) {
	var valid []string
	for _, k := range known {
		valid = append(valid, k.String())
	}
	for given := range strings.SplitSeq(strings.Join(names, ","), ",") { // an empty list is one empty name
		name := ignoredInNames.Replace(strings.ToLower(given))
		if name == "all" {
			return known, nil
		}
		i := slices.Index(valid, cmp.Or(aliases[name], name))
		if i < 0 {
			return nil, fmt.Errorf("%s %q: want %s or all", flag, given, strings.Join(valid, ", "))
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
		m := meter{series: s, Options: o, comm: c}
		if err := m.run(ctx, emit); err != nil {
			return fmt.Errorf("%s of %v: %w", s.name, s.typ, err)
		}
	}
	return nil
}

// row describes a measurement of count elements (in a block) that took this long a call.
func (s series) row(c *weft.Comm, count int, seconds float64, wrong int64) Row {
	size := count * s.blocks(s.ranks) * s.typ.Size()
	r := Row{
		Collective: s.name, Ranks: s.ranks, Transport: transports(c),
		Size: human.Size(size), Count: count, Type: s.typ.String(), Op: s.op.String(),
		Time: seconds * 1e6, Wrong: wrong,
	}
	if seconds > 0 {
		r.AlgBW = float64(size) / seconds / 1e9
		r.BusBW = r.AlgBW * s.busFactor(float64(s.ranks))
	}
	if !s.reduces {
		r.Op = "none"
	}
	if s.kind == weft.KindBarrier {
		r.Type = "none"
	}
	return r
}

func transports(c *weft.Comm) string {
	var names []string
	for peer := range c.Size() {
		if name := c.Transport(peer); peer != c.Rank() && name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ",")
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
