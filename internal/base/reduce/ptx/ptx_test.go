package ptx

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/testing/testenv"
)

// What the kernels compute is tested on an interpreter, and in package cuda on a GPU.

func TestAssembles(t *testing.T) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("ptxas is installed only on linux/amd64")
	}
	home, _ := os.UserHomeDir()
	ptxas := testenv.Program(t, filepath.Join(cmp.Or(os.Getenv("WEFT_TOOLS"), home+"/.cache/weft"), "ptxas/bin/ptxas"))
	source := filepath.Join(t.TempDir(), "module.ptx")
	if err := os.WriteFile(source, []byte(Module()), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, gpu := range []string{"sm_50", "sm_90"} {
		out, err := exec.Command(ptxas, "-arch", gpu, "--warn-on-spills", "--warn-on-local-memory-usage", "-o", source+".cubin", source).CombinedOutput()
		if err != nil || len(out) > 0 {
			t.Errorf("for %s: %v\n%s", gpu, err, out)
		}
	}
}

// TestInstructions looks for what would depart from the CPU's bits, or read stale memory.
func TestInstructions(t *testing.T) {
	banned := regexp.MustCompile(`\.(ftz|approx|full|sat|nc)\b|fma\.|ld\.global|(add|sub|mul|mad|div|min|max)\.f\d\d`)
	for line := range strings.Lines(Module()) {
		if banned.MatchString(line) {
			t.Fatalf("the module has %q", line)
		}
	}
}

func TestLaunchAgreesWithModule(t *testing.T) {
	_, _, threads, params := new(Launcher).Prepare(&Work{Routine: Poison}, 1)
	module := Module()
	for _, name := range Entries() {
		declaration := fmt.Sprintf(".entry %s(.param .align 8 .b8 work[%d])\n.maxntid %d\n", name, len(params), threads)
		if n := strings.Count(module, declaration); n != 1 {
			t.Errorf("%q appears %d times", declaration, n)
		}
	}
}

// everyWork has each routine with each type and op that it takes, and the given number of sources.
func everyWork(sources int) []Work {
	from, weights := make([]Operand, sources), slices.Repeat([]float64{1}, sources)
	all := []Work{{Routine: Poison, Type: reduce.Uint8}, {Routine: Copy, Type: reduce.Uint8, From: from[:1]}}
	for t := range numTypes {
		for op := range numOps {
			if reduce.For(t, op) != nil {
				all = append(all, Work{Routine: Fold, Type: t, Op: op, From: from})
			}
		}
		if t.IsFloat() {
			all = append(all, Work{Routine: Mean, Type: t, From: from, Divisor: float64(sources)}, Work{Routine: Scale, Type: t, From: from[:1], Weights: weights})
		}
	}
	return all
}

func TestEveryKernelIsChosenForItsOwnWork(t *testing.T) {
	var l Launcher
	chosen := map[int]bool{}
	for _, w := range append(everyWork(2), Work{Routine: Listed, From: make([]Operand, 1)}) {
		entry, _, _, _ := l.Prepare(&w, 1)
		chosen[entry] = true
		k := kernels[entry]
		if w.Routine == Copy || w.Routine == Poison || w.Routine == Listed {
			continue
		}
		bitwise := w.Type == reduce.Bool || w.Op >= reduce.And
		if k.bitwise != bitwise || k.mean != (w.Routine != Fold) || !bitwise && k.size != partOf(w.Type).Size() {
			t.Errorf("routine %d, %v of %v runs %s", w.Routine, w.Op, w.Type, k.name)
		}
	}
	if len(chosen) != len(kernels) {
		t.Errorf("%d of %d kernels are used", len(chosen), len(kernels))
	}
}

// TestAccessesAreAligned matters because one that is not ends the process's use of the GPU.
func TestAccessesAreAligned(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var l Launcher
	for _, w := range everyWork(3) {
		size, part := w.Type.Size(), partOf(w.Type).Size()
		for trial := range 200 {
			alike := trial%2 == 0
			shift := r.IntN(32)
			var used []uint64
			operand := func() (o Operand) {
				for v := range o {
					if !alike && r.IntN(4) == 0 {
						shift = r.IntN(32)
					}
					o[v] = uintptr(4096*(1+r.IntN(99)) + shift*part)
					if v == 0 || w.Select != 0 && w.Routine != Poison {
						used = append(used, uint64(o[v]))
					}
				}
				return o
			}
			w.Select = uintptr(4 * r.IntN(2))
			w.Bytes = size * r.IntN(1<<r.IntN(36))
			w.To, w.Out = operand(), operand()
			for i := range w.From {
				w.From[i] = operand()
			}
			entry, blocks, _, _ := l.Prepare(&w, 100)
			p, k := &l.p, kernels[entry]
			element := uint64(k.size * k.parts)
			ok := blocks >= 1 && blocks <= 400 && p.body+p.edges == uint64(w.Bytes) && p.head <= p.edges &&
				p.head%element == 0 && p.edges%element == 0 && p.body%vectorBytes == 0
			for _, address := range used {
				ok = ok && address%uint64(k.size) == 0 && (p.body == 0 || (address+p.head)%vectorBytes == 0)
			}
			if alike && size == part {
				ok = ok && p.edges < 2*vectorBytes
			}
			if !ok {
				t.Fatalf("%+v: %d blocks of %s, with a head of %d, a body of %d and edges of %d", w, blocks, k.name, p.head, p.body, p.edges)
			}
		}
	}
}

func TestPrepareAllocatesNothing(t *testing.T) {
	l, all := new(Launcher), everyWork(MaxSources)
	if n := testing.AllocsPerRun(10, func() {
		for i := range all {
			l.Prepare(&all[i], 100)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
