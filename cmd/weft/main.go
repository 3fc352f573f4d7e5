// Command weft starts, measures and inspects jobs that use the weft library.
package main

import (
	"os"

	"github.com/weftccl/weft/cmd/weftcmd"
)

func main() { os.Exit(weftcmd.Main()) }
