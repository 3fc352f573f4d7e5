package bench

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
)

func TestCheckFindsFaults(t *testing.T) {
	c := native[float32]()
	for _, op := range []string{"sum", "prod", "min", "max", "avg"} {
		n := numbers{ranks: 4, op: op, precision: 24}
		s := span[float32]{make([]float32, 5000), allRanks, 1}
		if got := c.wrong(n, s); got != 5000 {
			t.Errorf("%s: %d of 5000 untouched elements are wrong", op, got)
		}
		fill(s.data, c.pattern(n, s))
		if got := c.wrong(n, s); got != 0 {
			t.Errorf("%s: %d elements of the right result are wrong", op, got)
		}
		later, fewer := n, n
		later.round++
		fewer.ranks--
		for fault, count := range map[string]int64{
			"an earlier round's result": c.wrong(later, s),
			"a rank too many":           c.wrong(fewer, s),
			"another block":             c.wrong(n, span[float32]{s.data, allRanks, 2}),
			"a shift":                   c.wrong(n, span[float32]{s.data[1024:], allRanks, 1}),
		} {
			if op == "prod" && fault == "a rank too many" {
				continue // the factors only move to other ranks
			}
			if count < 500 {
				t.Errorf("%s: %s makes only %d elements wrong", op, fault, count)
			}
		}
		s.data[0], s.data[4999] = float32(math.NaN()), s.data[4999]*1.001
		if got := c.wrong(n, s); got != 2 {
			t.Errorf("%s: %d elements are wrong, want 2", op, got)
		}
	}
}

// bfloat16 has the fewest bits, so what is exact in it is exact in every float.
func TestInputsAreExactInAnyOrder(t *testing.T) {
	c := half(weft.ToBFloat16, weft.BFloat16.Float32)
	random := rand.New(rand.NewPCG(1, 2))
	for _, ranks := range []int{1, 2, 3, 100, 128, 129, 256, 257, 4096} {
		for op, apply := range map[string]func(a, b float64) float64{
			"sum":  func(a, b float64) float64 { return a + b },
			"prod": func(a, b float64) float64 { return a * b },
		} {
			n := numbers{ranks: ranks, op: op, precision: 8}
			for i := range 50 {
				order := random.Perm(ranks)
				got := c.from(n.value(order[0], 0, i))
				for _, rank := range order[1:] {
					got = c.from(apply(c.to(got), n.value(rank, 0, i)))
				}
				if want := n.value(allRanks, 0, i); c.to(got) != want {
					t.Fatalf("%s over %d ranks gives %v, want %v", op, ranks, c.to(got), want)
				}
			}
		}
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
