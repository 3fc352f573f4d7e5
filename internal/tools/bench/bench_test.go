package bench

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
)

func TestCheckFindsFaults(t *testing.T) {
	for _, op := range ops {
		n := numbers{ranks: 4, typ: weft.TypeFloat32, op: op}
		data := make([]float32, 5000)
		s := span{weft.Bytes(data), allRanks, 1}
		if got := n.wrong(s); got != 5000 {
			t.Errorf("%s: %d of 5000 untouched elements are wrong", op, got)
		}
		fill(s.data, n.pattern(s))
		if got := n.wrong(s); got != 0 {
			t.Errorf("%s: %d elements of the right result are wrong", op, got)
		}
		later, fewer := n, n
		later.round++
		fewer.ranks--
		for fault, count := range map[string]int64{
			"an earlier round's result": later.wrong(s),
			"a rank too many":           fewer.wrong(s),
			"another block":             n.wrong(span{s.data, allRanks, 2}),
			"a shift":                   n.wrong(span{s.data[4096:], allRanks, 1}),
		} {
			if op == weft.Prod && fault == "a rank too many" {
				continue // the factors only move to other ranks
			}
			if count < 500 {
				t.Errorf("%s: %s makes only %d elements wrong", op, fault, count)
			}
		}
		data[0] = float32(math.NaN())
		data[4999] *= 1.00001
		if got := n.wrong(s); got != 2 {
			t.Errorf("%s: %d elements are wrong, want 2", op, got)
		}
	}
}

// bfloat16 has the fewest bits, so what is exact in it is exact in every float.
func TestInputsAreExactInAnyOrder(t *testing.T) {
	round := func(v float64) float64 { return float64(weft.ToBFloat16(float32(v)).Float32()) }
	random := rand.New(rand.NewPCG(1, 2))
	for _, ranks := range []int{1, 2, 3, 100, 128, 129, 256, 257, 4096} {
		for op, apply := range map[weft.Op]func(a, b float64) float64{
			weft.Sum:  func(a, b float64) float64 { return a + b },
			weft.Prod: func(a, b float64) float64 { return a * b },
		} {
			n := numbers{ranks: ranks, typ: weft.TypeBFloat16, op: op}
			for i := range 50 {
				order := random.Perm(ranks)
				got := round(n.value(order[0], 0, i))
				for _, rank := range order[1:] {
					got = round(apply(got, n.value(rank, 0, i)))
				}
				if want := n.value(allRanks, 0, i); got != want {
					t.Fatalf("%s over %d ranks gives %v, want %v", op, ranks, got, want)
				}
			}
		}
	}
}

func TestNamesAsPeopleTypeThem(t *testing.T) {
	o := Options{Collectives: []string{"All_Reduce"}, Types: []string{"FP32", " 'bf16'", "torch.half"}, Ops: []string{"Mean"}, Sizes: []human.Size{8}, Loops: 1}
	all, err := o.plan(2)
	var got []string
	for _, s := range all {
		got = append(got, fmt.Sprint(s.name, " ", s.typ, s.op))
	}
	if want := []string{"allreduce float32 avg", "allreduce bfloat16 avg", "allreduce float16 avg"}; !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestSweep(t *testing.T) {
	for _, tc := range []struct {
		first, last human.Size
		factor      int
		want        []human.Size
	}{
		{8, 64, 2, []human.Size{8, 16, 32, 64}},
		{8, 100, 4, []human.Size{8, 32}},
		{0, 2, 2, []human.Size{0, 1, 2}},
		{0, 0, 2, []human.Size{0}},
		{8, 64, math.MaxInt, []human.Size{8}},
		{8, 4, 2, nil},
		{8, 64, 1, nil},
	} {
		if got, err := Sweep(tc.first, tc.last, tc.factor); !slices.Equal(got, tc.want) || (err != nil) != (tc.want == nil) {
			t.Errorf("Sweep(%d, %d, %d) = %v, %v; want %v", tc.first, tc.last, tc.factor, got, err, tc.want)
		}
	}
}

func TestWrongResultFailsTheRun(t *testing.T) {
	var out bytes.Buffer
	report := Report{W: &out}
	if err := report.Add(Row{Collective: "allreduce", Ranks: 2, Size: 8, Count: 2, Type: "float32", Op: "sum", Time: 0.125, Wrong: 3}); err != nil {
		t.Fatal(err)
	}
	if got := strings.Join(strings.Fields(out.String()), " "); !strings.HasSuffix(got, " 8 2 float32 sum 0.125 0.00 0.00 3") {
		t.Errorf("printed %q", got)
	}
	if err := report.End(); err == nil {
		t.Error("End gave no error")
	}
}
