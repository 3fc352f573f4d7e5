// Command compare runs weft beside tuned MPI libraries and Gloo in
// alternating rounds, and prints the ratios of their times as Markdown.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/sched"
)

type options struct {
	suites, transports, collectives, peers, algos []string
	ranks                                         []int
	sizes                                         human.SizeList
	typ                                           string
	rewrite, protected                            bool

	rounds, loops    int
	loopTime, budget time.Duration
	limits           bool

	weft, revision, json, chart, distance string
	from                                  []string
	verbose                               bool
}

func main() {
	// Each run is its own process group, which Ctrl-C does not reach by itself.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Run weft beside tuned MPI libraries and Gloo",
		Long: `Run weft beside tuned MPI libraries and Gloo, on sums, with results checked.

Each round runs weft, with default settings, and each setting of each peer, in
an order that alternates. A cell's ratio is the median over the rounds of the
best peer setting's time over weft's. Settings far behind the best in a cell sit
out its later rounds.

Suites:
  allreduce    2 ranks, 8 B to 128 MiB
  ranks        the same with 4 and 8 ranks (8 and 16, given 16 cores)
  collectives  the other collectives with 2, 3 and 8 ranks, up to 16 MiB
  planner      weft's own choice beside each forced WEFT_ALGO
  alloc        weft.Alloc buffers beside ordinary ones, inputs rewritten

With --revision, the rival is another build of weft, at every power of two.

Peers are looked for on the PATH and under $WEFT_TOOLS (~/.cache/weft), where
.ci/run installs them.`,
		Example: `  go run ./bench/compare
  go run ./bench/compare -t shm -n 4 --sizes 8,64K --peers openmpi4 --rounds 3
  go run ./bench/compare -t shm -c allreduce,allgather,reducescatter -d bfloat16 --rewrite
  go run ./bench/compare -t socket --protected
  go run ./bench/compare --suite all --budget 12m --json all.json
  go run ./bench/compare --revision main --rounds 21
  go run ./bench/compare --from all.json --chart chart.svg`,
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.run(cmd.Context(), cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVarP(&o.suites, "suite", "s", []string{"allreduce"}, "suites, or all")
	flags.StringSliceVarP(&o.transports, "transport", "t", transports, "transports")
	flags.IntSliceVarP(&o.ranks, "ranks", "n", nil, "rank counts (default: the suite's)")
	flags.StringSliceVarP(&o.collectives, "collective", "c", nil, "collectives (default: the suite's)")
	flags.Var(&o.sizes, "sizes", "sizes, as in 8,64K,16M (default: the suite's)")
	flags.StringVarP(&o.typ, "type", "d", types[0], "the elements: "+strings.Join(types, " or "))
	flags.BoolVar(&o.rewrite, "rewrite", false, "rewrite the inputs before each call, as training does")
	flags.BoolVar(&o.protected, "protected", false, "have weft encrypt TCP, and then checksum it, as it does between hosts")
	flags.StringSliceVar(&o.peers, "peers", nil, "of "+strings.Join(peerNames, ", ")+" (default: those installed)")
	flags.StringVar(&o.revision, "revision", "", "compare with weft at this git revision, or with this binary of it")
	flags.StringSliceVar(&o.algos, "algos", sched.Algos(), "algorithms for the planner suite")
	flags.IntVarP(&o.rounds, "rounds", "r", 5, "rounds")
	flags.DurationVar(&o.budget, "budget", 0, "cut tables short, to 2 rounds at the least, so as to end in about this time")
	flags.IntVar(&o.loops, "loops", 1, "timed loops for each cell in each run")
	flags.DurationVar(&o.loopTime, "loop-time", 20*time.Millisecond, "length of a timed loop")
	flags.BoolVar(&o.limits, "limits", true, "measure a bare loop, or raw TCP, beside allreduce")
	flags.StringVar(&o.weft, "weft", "", "weft's binary (default: the one beside this program, else built now)")
	flags.StringVar(&o.json, "json", "", "write every sample to `FILE`, after each table")
	flags.StringVar(&o.chart, "chart", "", "draw the first two allreduce tables in `FILE.svg`")
	flags.StringSliceVar(&o.from, "from", nil, "report on these --json files, and run nothing")
	flags.StringVar(&o.distance, "distance", "", "with --from, keep the runs in which a 2-core machine's cores were near, or far")
	flags.BoolVarP(&o.verbose, "verbose", "v", false, "print each command and its times")
	cmd.MarkFlagsMutuallyExclusive("revision", "suite")
	cmd.MarkFlagsMutuallyExclusive("revision", "protected")
	return cmd
}

func (o *options) run(ctx context.Context, stdout, stderr io.Writer) error {
	if o.distance != "" && (len(o.from) == 0 || distance(o.distance) != near && distance(o.distance) != far) {
		return fmt.Errorf("--distance %q: want near or far, and --from", o.distance)
	}
	var all results
	var err error
	if len(o.from) > 0 {
		all, err = readResults(o.from, distance(o.distance), stdout)
	} else {
		all, err = o.measure(ctx, stdout, stderr)
	}
	if len(all.Tables) > 0 {
		fmt.Fprintln(stdout, all.summary())
	}
	if err == nil && o.chart != "" {
		return all.writeChart(o.chart)
	}
	return err
}

func (o *options) measure(ctx context.Context, stdout, stderr io.Writer) (all results, err error) {
	tables, err := o.tables()
	if err != nil {
		return all, err
	}
	dir, err := os.MkdirTemp("", "weft-compare-")
	if err != nil {
		return all, err
	}
	defer os.RemoveAll(dir)
	r := &runner{options: o, dir: dir, log: stderr}
	if err := r.prepare(ctx, tables); err != nil {
		return all, err
	}
	all.Setup = r.setup()
	fmt.Fprintf(stdout, "%s\n\n", all.Setup)
	end := time.Now().Add(o.budget)
	for i, t := range tables {
		if failed := r.measure(ctx, t, share(time.Until(end), tables[i:])); failed != nil {
			// The tables that follow may still be had.
			err = errors.Join(err, fmt.Errorf("%s: %w", t.title(), failed))
			if ctx.Err() != nil {
				break
			}
			fmt.Fprintf(stderr, "%s: %v\n", t.title(), failed)
			continue
		}
		t.print(stdout)
		all.Tables = append(all.Tables, t)
		if o.json != "" {
			err = errors.Join(err, all.write(o.json))
		}
	}
	return all, err
}
