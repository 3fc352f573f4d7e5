// Command weft starts, measures and inspects jobs that use the weft library.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/tools/spawn"
)

func main() {
	err := newRootCommand().Execute()
	if err == nil {
		return
	}
	// The library's errors carry the prefix already.
	fmt.Fprintln(os.Stderr, "weft:", strings.TrimPrefix(err.Error(), "weft: "))
	if failure, ok := errors.AsType[*spawn.Failure](err); ok {
		os.Exit(failure.Status)
	}
	os.Exit(1)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "weft",
		Short:         "Start, measure and inspect jobs that use weft's collectives",
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see '%s --help')", err, cmd.CommandPath())
	})
	root.AddCommand(
		newRunCommand(),
		newBenchCommand(),
		newTopoCommand(),
		newPlanCommand(),
		newDevicesCommand(),
		newDoctorCommand(),
		newTraceCommand(),
	)
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
