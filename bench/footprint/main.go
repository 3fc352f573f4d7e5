// Command footprint has real processes join, reduce and close, and prints the
// time that takes and what it costs each rank, as Markdown. It needs Linux.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/tools/bench"
	"github.com/weftccl/weft/internal/tools/spawn"
)

type scenario struct {
	ranks, perHost int
	size           human.Size
	every          bool
	idle           int // communicators
}

func main() {
	var (
		s      = scenario{size: 64 << 10}
		counts []int
		isRank bool
	)
	cmd := &cobra.Command{
		Use:   "footprint",
		Short: "Measure a job's start-up time, and each rank's memory, descriptors and traffic",
		Long: `Measure a job's start-up time, and each rank's memory, descriptors and traffic.

The time runs from the first process's start to the last one's exit. The other
columns give the median rank and the worst, beyond what the process had before
Join. Memory is peak resident memory, shared pages in full, without the caller's
buffers. Traffic is what a rank writes during Join.

With --idle, each rank splits off that many communicators, uses each in turn and
leaves them alone for three seconds. Memory is then what is still resident.`,
		Example: `  go run ./bench/footprint
  go run ./bench/footprint --per-host 8
  WEFT_TRANSPORT=socket go run ./bench/footprint -n 2,8 --size 128M --every
  go run ./bench/footprint -n 4 --size 4M --idle 200`,
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if isRank {
				return s.playRank(cmd.Context(), cmd.OutOrStdout())
			}
			fmt.Println("| ranks | seconds | memory, MiB | descriptors | start-up traffic, KiB |\n|--:|--:|--:|--:|--:|")
			for _, s.ranks = range counts {
				if err := s.measure(cmd.Context(), cmd.OutOrStdout()); err != nil {
					return err
				}
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.IntSliceVarP(&counts, "ranks", "n", []int{16, 64, 256}, "rank counts")
	flags.IntVar(&s.perHost, "per-host", 0, "give each run of this many ranks its own WEFT_HOSTID")
	flags.Var(&s.size, "size", "size of each buffer")
	flags.BoolVar(&s.every, "every", false, "make every collective, not only allreduce")
	flags.IntVar(&s.idle, "idle", 0, "measure this many communicators that were used and are now idle")
	flags.BoolVar(&isRank, "rank", false, "be one rank")
	flags.Lookup("rank").Hidden = true
	if cmd.Execute() != nil {
		os.Exit(1)
	}
}

func (s scenario) measure(ctx context.Context, w io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var out bytes.Buffer
	job := spawn.Job{
		Command: slices.Concat([]string{self, "--rank"}, os.Args[1:]), Ranks: s.ranks,
		PlainStdout: true, Stdout: &out, Stderr: os.Stderr,
	}
	start := time.Now()
	if err := job.Run(ctx); err != nil {
		return err
	}
	took := time.Since(start)
	var memory, descriptors, sent []float64
	for lines := json.NewDecoder(&out); len(memory) < s.ranks; {
		var u usage
		if err := lines.Decode(&u); err != nil {
			return err
		}
		memory = append(memory, float64(u.MemoryKiB)/1024)
		descriptors = append(descriptors, float64(u.Descriptors))
		sent = append(sent, float64(u.Written)/1024)
	}
	_, err = fmt.Fprintf(w, "| %d | %.2f | %s | %s | %s |\n", s.ranks, took.Seconds(), spread(memory, 1), spread(descriptors, 0), spread(sent, 1))
	return err
}

func spread(values []float64, digits int) string {
	return fmt.Sprintf("%.*f / %.*f", digits, bench.Median(values), digits, slices.Max(values))
}
