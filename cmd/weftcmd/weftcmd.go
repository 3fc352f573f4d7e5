// Package weftcmd is the weft command. A program that registers transports of its
// own calls [Main] to run weft bench, weft doctor and the rest with them.
package weftcmd

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/tools/spawn"
)

// Main runs the command in os.Args, and returns its exit status. Some commands start
// more copies of this program with the same arguments, which must reach Main too.
func Main() int {
	err := newRootCommand().Execute()
	if err == nil {
		return 0
	}
	// The library's errors carry the prefix already.
	fmt.Fprintln(os.Stderr, "weft:", strings.TrimPrefix(err.Error(), "weft: "))
	if failure, ok := errors.AsType[*spawn.Failure](err); ok {
		return failure.Status
	}
	return 1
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

// release is set by the linker in the Python package, whose source has no Git history.
var release string

func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
