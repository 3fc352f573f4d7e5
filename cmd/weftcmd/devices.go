package weftcmd

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/tools/devices"
)

func newDevicesCommand() *cobra.Command {
	var xml, root string
	var format *format
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "Show which transports and devices a rank would use, and why not the rest",
		Long: `Show which transports and devices a rank of a multi-host job would use under the
current settings, best first, and why not the rest. Then come the GPUs, and the
path that a buffer would take from each to the others and to the network.

With --xml or --root it judges the RDMA ports and interfaces described there, and
looks at nothing on this machine.`,
		Example: "  weft devices\n  WEFT_IB_HCA=mlx5_1 weft devices --root snapshot --format json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			list, err := listDevices(cmd.Context(), xml, root)
			if err != nil {
				return err
			}
			return format.write(cmd.OutOrStdout(), list, list.WriteText)
		},
	}
	addPathFlag(cmd, "xml", "read this NCCL or RCCL topology `file`", func(path string) { xml = path })
	addPathFlag(cmd, "root", "read this `folder`, which holds sys/ and proc/", func(path string) { root = path })
	format = addFormatFlag(cmd)
	return cmd
}

func listDevices(ctx context.Context, xml, root string) (devices.List, error) {
	var cfg weft.Config
	if err := cfg.ReadSettings(os.Getenv); err != nil {
		return nil, err
	}
	if xml != "" {
		g, err := readMachine(xml, root)
		if err != nil {
			return nil, err
		}
		return devices.FromFile(g, cfg)
	}
	if root != "" {
		snapshot, err := openSnapshot(root)
		if err != nil {
			return nil, err
		}
		return devices.FromSnapshot(snapshot, cfg)
	}
	return devices.OnThisMachine(ctx, cfg)
}
