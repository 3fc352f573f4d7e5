//go:build !linux || !(amd64 || arm64) || nodlopen

package dl

import "errors"

var errOff = errors.New("this build loads no libraries: that takes Linux on amd64 or arm64, without the build tag nodlopen")

func open(string, bool) (Library, error) { return 0, errOff }

func (Library) lookUp(string) (uintptr, error) { return 0, errOff }

func bindFunc(any, uintptr) {}

// Call is out of reach in this build, which finds no function.
func Call(uintptr, ...uintptr) uintptr { return 0 }

// Callback is out of reach in this build, which loads nothing to call back.
func Callback(any) uintptr { return 0 }
