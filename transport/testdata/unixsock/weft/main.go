// Command weft is the weft command with one more transport.
package main

import (
	"os"

	_ "example.com/unixsock"

	"github.com/weftccl/weft/cmd/weftcmd"
)

func main() { os.Exit(weftcmd.Main()) }
