package weftcmd

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/tools/spawn"
)

func newRunCommand() *cobra.Command {
	var job spawn.Job
	cmd := &cobra.Command{
		Use:   "run -n N [flags] COMMAND [ARG...]",
		Short: "Start N ranks of a program on this host",
		Long: `Start N ranks of a program on this host.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and
MASTER_PORT, a fresh WEFT_JOB_ID, and a fresh WEFT_TOKEN unless one is set. Each
line of output gets its rank as a prefix. Signals are passed on. When a rank
fails, the others are stopped, and weft exits with the status of that first failure.

With --restarts, a rank that fails is started again with WEFT_REPLACEMENT=1, and
the others keep running. Its Join waits until they let it in with Grow.

For several hosts, use torchrun, mpirun, mpiexec or srun.`,
		Example: `  weft run -n 4 ./train --epochs 3
  weft run -n 4 --keep-going ./train    # survivors outlive a dead rank
  weft run -n 4 --restarts 3 ./train    # up to 3 dead ranks are replaced`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if !cmd.Flags().Changed("ranks") || len(args) == 0 {
				return errors.New("run needs a number of ranks and a program, as in: weft run -n 2 ./train")
			}
			job.Command = args
			job.Stdout, job.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
			// A rank runs in the background of a terminal, where reading would stop it.
			if info, err := os.Stdin.Stat(); err == nil && info.Mode()&os.ModeCharDevice == 0 {
				job.Stdin = os.Stdin
			}
			return job.Run(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows the program is the program's
	flags.IntVarP(&job.Ranks, "ranks", "n", 0, "number of ranks to start")
	flags.BoolVar(&job.KeepGoing, "keep-going", false, "let the other ranks run on when one fails")
	flags.IntVar(&job.Restarts, "restarts", 0, "replace up to `N` ranks that fail, and leave the rest running")
	flags.BoolVar(&job.PlainStdout, "no-prefix", false, "do not put the rank before each line of standard output")
	return cmd
}
