package weftcmd

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/tools/doctor"
)

func newDoctorCommand() *cobra.Command {
	var root string
	var strict bool
	var format *format
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host or, run as a job, find the slow link",
		Long: `Check this host's settings, devices, GIDs, plugin, GPUs, shared memory, limits and
PCI links, and give a remedy for each finding.

Started by a launcher on several hosts, it checks them all, measures latency and
bandwidth on each rail beside what the topology predicts, and names the outlier.
Rank 0 prints the report.

The exit status is 1 if there is a problem that would stop a job.`,
		Example: "  weft doctor\n  srun -N 16 --ntasks-per-node 1 weft doctor",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := examine(cmd, root)
			if report == nil {
				return err
			}
			if err := format.write(cmd.OutOrStdout(), report, report.WriteText); err != nil {
				return err
			}
			if report.Count(doctor.Problem) > 0 || strict && report.Count(doctor.Warning) > 0 {
				return errors.New("the check failed; see the remedies in the report")
			}
			return nil
		},
	}
	addPathFlag(cmd, "root", "check the devices and PCI links in this `folder`, which holds sys/ and proc/", func(path string) { root = path })
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with status 1 on a warning too")
	format = addFormatFlag(cmd)
	return cmd
}

func examine(cmd *cobra.Command, root string) (*doctor.Report, error) {
	if root != "" {
		snapshot, err := openSnapshot(root)
		if err != nil {
			return nil, err
		}
		return doctor.CheckSnapshot(snapshot, os.Environ()), nil
	}
	job, err := launch.Detect(os.Getenv)
	if err != nil {
		return nil, err
	}
	if job.Size > 1 {
		return doctor.CheckJob(cmd.Context(), job, os.Environ(), cmd.ErrOrStderr()), nil
	}
	return doctor.CheckHost(cmd.Context(), os.Environ()), nil
}
