package weftcmd

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/tools/bench"
	"github.com/weftccl/weft/internal/tools/spawn"
)

type benchCommand struct {
	bench.Options
	ranks, factor    int
	first, last      human.Size
	format           *format
	plot, cpuProfile string
}

func newBenchCommand() *cobra.Command {
	b := benchCommand{Options: bench.Options{LoopTime: 20 * time.Millisecond}, first: 8, last: 128 << 20}
	cmd := &cobra.Command{
		Use:   "bench [-n N] [flags]",
		Short: "Time and check collectives over a range of sizes",
		Long: `Time and check collectives over a range of sizes.

With -n, weft starts that many ranks on this host. Without it, this process is
one rank of a job that torchrun, mpirun, mpiexec, srun or weft run started.

A row's time is the slowest rank's mean over a loop of back-to-back calls, and
the median of several loops. Every element is checked after every loop. The
columns mean what they do in nccl-tests.

Collectives: allreduce, reduce, reducescatter, broadcast, allgather, gather,
             scatter, alltoall, alltoallv, barrier, pingpong
Types:       int8 to int64, uint8 to uint64, float16, bfloat16, float32, float64
Ops:         sum, prod, min, max, avg`,
		Example: `  weft bench -n 2
  weft bench -n 4 -c allgather,reducescatter -d bfloat16 -b 1K -e 64M -f 4 --plot bench.svg
  WEFT_TRANSPORT=socket weft bench -n 2 --sizes 8,1M --format json
  weft bench -n 8 --device cuda
  srun -N 4 --ntasks-per-node 8 weft bench`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return b.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntVarP(&b.ranks, "ranks", "n", 0, "start this many ranks on this host")
	flags.VarP(&b.first, "min-bytes", "b", "smallest size")
	flags.VarP(&b.last, "max-bytes", "e", "largest size")
	flags.IntVarP(&b.factor, "factor", "f", 2, "ratio of each size to the one before")
	flags.Var((*human.SizeList)(&b.Sizes), "sizes", "measure just these sizes, as in 8,64K,16M")
	flags.StringSliceVarP(&b.Collectives, "collective", "c", []string{"allreduce"}, "collectives, or all")
	flags.StringSliceVarP(&b.Types, "type", "d", []string{"float32"}, "element types, or all")
	flags.StringSliceVarP(&b.Ops, "op", "o", []string{"sum"}, "reductions, or all")
	flags.IntVarP(&b.Root, "root", "r", 0, "root of the collectives that have one")
	flags.StringVar(&b.Device, "device", "cpu", "where the buffers are: cpu, cuda for the GPU that the local rank picks, or cuda:N")
	flags.BoolVar(&b.InPlace, "in-place", false, "use one buffer for input and output")
	flags.BoolVar(&b.Alloc, "alloc", false, "take the buffers from weft.Alloc; implies --rewrite")
	flags.BoolVar(&b.Rewrite, "rewrite", false, "rewrite the input before each call, and time the calls one by one")
	flags.IntVar(&b.Loops, "loops", 3, "timed loops for each row")
	flags.Var((*duration)(&b.LoopTime), "loop-time", "length of a timed loop")
	b.format = addFormatFlag(cmd)
	flags.StringVar(&b.plot, "plot", "", "draw latency and bus bandwidth in `FILE.svg`")
	flags.StringVar(&b.cpuProfile, "cpuprofile", "", "write rank 0's CPU profile to FILE, and rank R's to FILE.R")
	flags.Lookup("cpuprofile").Hidden = true
	for _, sweep := range []string{"min-bytes", "max-bytes", "factor"} {
		cmd.MarkFlagsMutuallyExclusive("sizes", sweep)
	}
	return cmd
}

// benchChild marks the ranks that -n starts, which get the same arguments.
const benchChild = "_WEFT_BENCH_RANK"

func (b *benchCommand) run(cmd *cobra.Command) (err error) {
	if b.plot != "" && !strings.HasSuffix(strings.ToLower(b.plot), ".svg") {
		return fmt.Errorf("--plot %q: the picture is SVG, so name a .svg file", b.plot)
	}
	if len(b.Sizes) == 0 {
		if !cmd.Flags().Changed("max-bytes") {
			b.last = max(b.last, b.first)
		} else if !cmd.Flags().Changed("min-bytes") {
			b.first = min(b.first, b.last)
		}
		b.Distinct = true
		if b.Sizes, err = bench.Sweep(b.first, b.last, b.factor); err != nil {
			return err
		}
	}
	if cmd.Flags().Changed("ranks") && os.Getenv(benchChild) == "" {
		return b.spawn(cmd)
	}
	return b.rank(cmd)
}

func (b *benchCommand) spawn(cmd *cobra.Command) error {
	// Say once what every rank would say.
	if err := cmp.Or(b.Check(max(b.ranks, 1)), new(weft.Config).ReadSettings(settings.Quiet(os.Getenv))); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return spawn.Job{
		Command: append([]string{self}, os.Args[1:]...), Ranks: b.ranks, Env: []string{benchChild + "=1"},
		PlainStdout: true, Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(),
	}.Run(cmd.Context())
}

func (b *benchCommand) rank(cmd *cobra.Command) (err error) {
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	if err := b.Check(cfg.Size); err != nil {
		return err
	}
	report := bench.Report{W: io.Discard, JSON: b.format.name == "json"}
	if cfg.Rank == 0 {
		report.W = cmd.OutOrStdout()
		// Better to hear of a missing folder before the measurements than after.
		if _, err := os.Stat(filepath.Dir(b.plot)); err != nil {
			return fmt.Errorf("--plot: %w", err)
		}
	}
	comm, err := weft.Join(cmd.Context(), cfg)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, comm.Close()) }()
	if b.cpuProfile != "" {
		stop, err := startProfile(b.cpuProfile, cfg.Rank)
		if err != nil {
			return err
		}
		defer stop()
	}
	err = bench.Run(cmd.Context(), comm, &b.Options, report.Add)
	if err = errors.Join(err, report.End()); err == nil && b.plot != "" && cfg.Rank == 0 {
		return os.WriteFile(b.plot, report.Plot(), 0o666)
	}
	return err
}

func startProfile(path string, rank int) (stop func(), err error) {
	if rank != 0 {
		path = fmt.Sprintf("%s.%d", path, rank)
	}
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(file); err != nil {
		file.Close()
		return nil, err
	}
	return func() {
		pprof.StopCPUProfile()
		file.Close()
	}, nil
}
