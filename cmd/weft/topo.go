package main

import (
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/topoview"
)

func newTopoCommand() *cobra.Command {
	var xml, root, format string
	cmd := &cobra.Command{
		Use:   "topo",
		Short: "Show a machine's NUMA nodes, switches, GPUs and NICs, with the bandwidth of each link",
		Long: `Show a machine's NUMA nodes, switches, GPUs and NICs, with the bandwidth of each link.

With --xml or --root it uses that alone, as written. Otherwise it reads this
machine, and merges WEFT_TOPO_FILE (or NCCL_TOPO_FILE) with what it finds.`,
		Example: `  weft topo
  weft topo --xml vendor.xml --format svg > machine.svg
  weft topo --format xml > topo.xml    # to correct, for WEFT_TOPO_FILE or NCCL_TOPO_FILE`,
		Args:    cobra.NoArgs,
		PreRunE: refuseEmptySource,
		RunE: func(cmd *cobra.Command, _ []string) error {
			g, _, err := loadMachine(xml, root)
			if err != nil {
				return err
			}
			var data []byte
			switch strings.ToLower(format) {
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
			default:
				err = fmt.Errorf("--format %q: want text, json, xml, dot or svg", format)
			}
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(data)
			return err
		},
	}
	cmd.Flags().StringVar(&xml, "xml", "", "read this NCCL or RCCL topology `file`")
	cmd.Flags().StringVar(&root, "root", "", "read this `folder`, which holds sys/ and proc/")
	cmd.Flags().StringVar(&format, "format", "text", "text, json, xml, dot or svg")
	return cmd
}

// loadMachine reads a machine and the settings, and logs the machine's notes as a job would.
func loadMachine(xml, root string) (*graph.Graph, weft.Config, error) {
	cfg := weft.Config{Log: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))}
	if err := cfg.ReadSettings(os.Getenv); err != nil {
		return nil, cfg, err
	}
	g, err := topoview.Load(xml, root, os.Getenv)
	if err == nil {
		g.Log(cfg.Log)
	}
	return g, cfg, err
}

// refuseEmptySource stops an unset shell variable, as in --xml "$FILE", from
// passing this machine off as the one asked for.
func refuseEmptySource(cmd *cobra.Command, _ []string) error {
	for _, name := range []string{"xml", "root"} {
		flag := cmd.Flags().Lookup(name)
		if flag == nil || !flag.Changed {
			continue
		}
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(interface{ GetSlice() []string }); ok {
			values = list.GetSlice()
		}
		if slices.Contains(values, "") {
			return fmt.Errorf("--%s is empty; give a path, or leave it out to read this machine", name)
		}
	}
	return nil
}
