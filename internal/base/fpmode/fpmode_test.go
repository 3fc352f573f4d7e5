package fpmode

import (
	"math"
	"runtime"
	"testing"
)

var operands = []float64{1, 0x1p-60, math.SmallestNonzeroFloat64}

// sums has bits that each way of rounding or flushing changes.
func sums() [3]uint64 {
	one := operands[0]
	small := operands[1]
	tiny := operands[2]
	return [3]uint64{math.Float64bits(one + small), math.Float64bits(one - small), math.Float64bits(tiny + tiny)}
}

func TestDefault(t *testing.T) {
	want := sums()
	for _, name := range []string{"flush to zero", "round up", "round down", "round to zero"} {
		mode, ok := Unusual[name]
		if !ok {
			t.Skip("no mode can be set on " + runtime.GOARCH)
		}
		var outside, inside [3]uint64
		kept := With(mode, func() {
			outside = sums()
			defer Default().Restore()
			runtime.Gosched()
			inside = sums()
		})
		if outside == want || inside != want || !kept {
			t.Errorf("%s: %x in that mode and %x in the default, which should be %x; mode kept: %v", name, outside, inside, want, kept)
		}
	}
}

func BenchmarkDefault(b *testing.B) {
	for b.Loop() {
		Default().Restore()
	}
}

func TestEarly(t *testing.T) {
	want := sums()
	for name, mode := range Unusual {
		var e Early
		var inside [3]uint64
		taken := With(mode, func() {
			e.Begin()
			defer e.Cancel()
			defer e.Default().Restore()
			inside = sums()
		})
		cancelled := With(mode, func() {
			e.Begin()
			e.Cancel()
		})
		if inside != want || !taken || !cancelled {
			t.Errorf("%s: %x, want %x; mode kept after Default: %v, after Cancel: %v", name, inside, want, taken, cancelled)
		}
	}
}
