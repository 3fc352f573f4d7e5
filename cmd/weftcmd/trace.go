package weftcmd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/base/trace"
)

func newTraceCommand() *cobra.Command {
	var output string
	var format *format
	cmd := &cobra.Command{
		Use:   "trace DIR",
		Short: "Merge a job's traces and name the rank that the others wait for",
		Long: `Reads the traces that a job wrote with WEFT_TRACE=DIR, says which rank the others
wait for, and merges them into one file for the Perfetto trace viewer. If the hosts
share no file system, first copy their rank-N.json files into one folder.`,
		Example: "  WEFT_TRACE=traces weft run -n 4 ./train\n  weft trace traces",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("trace needs one folder, the one that WEFT_TRACE named, as in: weft trace traces")
			}
			job, err := trace.Load(args[0])
			if err != nil {
				return err
			}
			if err := format.write(cmd.OutOrStdout(), job, job.WriteText); err != nil {
				return err
			}
			if output == "" {
				output = filepath.Join(args[0], "merged.json")
			}
			if err := mergeInto(output, job); err != nil {
				return fmt.Errorf("merge the traces: %w (--output names another file)", err)
			}
			fmt.Fprintf(cmd.ErrOrStderr(), "\nOpen %s in Perfetto to see every call.\n", output)
			return nil
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "where the merged trace goes (default DIR/merged.json)")
	format = addFormatFlag(cmd)
	return cmd
}

func mergeInto(path string, job *trace.Job) error {
	if job.Reads(path) {
		return fmt.Errorf("%s is a rank's own trace", path)
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(job.Merge(file), file.Close())
}
