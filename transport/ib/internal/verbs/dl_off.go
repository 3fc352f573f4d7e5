//go:build !linux || !(amd64 || arm64) || nodlopen

package verbs

import "errors"

var errNoLoader = errors.New("this build loads no libraries: verbs need Linux on amd64 or arm64, without the tag nodlopen")

func dlopen(string) (uintptr, error) { return 0, errNoLoader }

func dlsym(uintptr, string) (uintptr, error) { return 0, errNoLoader }

// call is out of reach, since no library ever loads.
func call(uintptr, ...uintptr) uintptr { return 0 }
