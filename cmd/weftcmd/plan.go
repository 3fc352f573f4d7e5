package weftcmd

import (
	"errors"
	"io"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/tools/planview"
)

func newPlanCommand() *cobra.Command {
	var (
		job    planview.Job
		files  []string
		root   string
		format *format
		sizes  human.SizeList
	)
	cmd := &cobra.Command{
		Use:   "plan",
		Short: "Show the channels, algorithms and traffic of a job on hosts like this one",
		Long: `Show the channels, algorithms and traffic of a job on hosts like this one.

With --xml or --root it uses that alone, as written. Otherwise it reads this
machine, and merges WEFT_TOPO_FILE (or NCCL_TOPO_FILE) with what it finds.`,
		Example: `  weft plan --hosts 4
  weft plan --xml dgx.xml --hosts 128 --bytes 25M
  weft plan --xml old.xml --xml new.xml --hosts 6    # two sorts of host, in turn
  weft plan --hosts 8 --location rack0,rack1         # numbered across two racks
  weft plan --xml dgx.xml --hosts 2 --format nccl-graph > graph.xml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("ranks-per-host") && job.RanksPerHost == 0 {
				return errors.New("--ranks-per-host 0: want at least 1")
			}
			if len(files) == 0 {
				files = []string{""}
			}
			for _, file := range files {
				g, cfg, err := loadMachine(file, root)
				if err != nil {
					return err
				}
				job.Machines = append(job.Machines, g)
				job.FromFile = file != "" || root == "" && cfg.TopoFile != ""
				job.Algo, job.Reproducible = cfg.Algo, cfg.Reproducible
				job.GPU.P2PDisable, job.GPU.GDRLevel = cfg.P2PDisable, cfg.NetGDRLevel
			}
			for _, size := range sizes {
				job.Sizes = append(job.Sizes, int(size))
			}
			return writePlan(cmd.OutOrStdout(), job, format.name)
		},
	}
	flags := cmd.Flags()
	flags.IntVar(&job.Hosts, "hosts", 1, "the `number` of hosts")
	flags.IntVar(&job.RanksPerHost, "ranks-per-host", 0, "the `number` of ranks on each (default: one for each GPU, else each NUMA node)")
	flags.IntVar(&job.Cores, "cores", 0, "the `number` of cores that the job has on each (default: the machine's, else one for each rank)")
	flags.Var(&sizes, "bytes", "the `sizes` of call to predict, such as 4K,25M (default: 8 to 1G)")
	flags.BoolVar(&job.Pinned, "pinned", false, "pin each rank to its GPU or NUMA node, as WEFT_DEVICE does")
	flags.StringSliceVar(&job.Locations, "location", nil, "`values` of WEFT_LOCATION, which the hosts take in turn")
	addPathFlag(cmd, "xml", "read this NCCL or RCCL topology `file`; repeat it for hosts that differ", func(path string) { files = append(files, path) })
	addPathFlag(cmd, "root", "read this `folder`, which holds sys/ and proc/", func(path string) { root = path })
	format = addFormatFlag(cmd, "svg", "nccl-graph")
	return cmd
}

func writePlan(w io.Writer, job planview.Job, format string) error {
	if format == "nccl-graph" {
		data, err := planview.NCCLGraph(job)
		if err == nil {
			_, err = w.Write(data)
		}
		return err
	}
	report, err := planview.New(job)
	if err != nil {
		return err
	}
	return map[string]func(io.Writer) error{"text": report.WriteText, "json": report.WriteJSON, "svg": report.WriteSVG}[format](w)
}
