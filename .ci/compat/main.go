// Command compat lists the changes from one checkout of weft to another that
// would break a program: in the exported Go API, and in weft.h.
//
//	compat OLD NEW
package main

import (
	"errors"
	"fmt"
	"os"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: compat OLD NEW")
		os.Exit(2)
	}
	if err := errors.Join(compareGo(os.Args[1], os.Args[2]), compareHeaders(os.Args[1], os.Args[2])); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
