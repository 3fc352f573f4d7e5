package weftcmd

import (
	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/tools/topoview"
)

func newTopoCommand() *cobra.Command {
	var xml, root string
	var format *format
	cmd := &cobra.Command{
		Use:   "topo",
		Short: "Show a machine's NUMA nodes, switches, GPUs and NICs, with the bandwidth of each link",
		Long: `Show a machine's NUMA nodes, switches, GPUs and NICs, with the bandwidth of each link.

With --xml or --root it uses that alone, as written. Otherwise it reads this
machine, and merges WEFT_TOPO_FILE (or NCCL_TOPO_FILE) with what it finds.`,
		Example: `  weft topo
  weft topo --xml vendor.xml --format svg > machine.svg
  weft topo --format xml > topo.xml    # to correct, for WEFT_TOPO_FILE or NCCL_TOPO_FILE`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			g, _, err := loadMachine(xml, root)
			if err != nil {
				return err
			}
			var data []byte
			switch format.name {
			case "text":
				data = topoview.Text(g)
			case "json":
				data, err = topoview.JSON(g)
			case "dot":
				data = topoview.DOT(g)
			case "svg":
				data = topoview.SVG(g)
			case "xml":
				err = g.WriteXML(cmd.OutOrStdout())
			}
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(data)
			return err
		},
	}
	addPathFlag(cmd, "xml", "read this NCCL or RCCL topology `file`", func(path string) { xml = path })
	addPathFlag(cmd, "root", "read this `folder`, which holds sys/ and proc/", func(path string) { root = path })
	format = addFormatFlag(cmd, "xml", "dot", "svg")
	return cmd
}
