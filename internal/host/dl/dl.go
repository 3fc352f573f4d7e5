// Package dl loads C libraries at run time and calls them, without cgo.
//
// It builds everywhere. Off Linux on amd64 and arm64, and with the build tag
// nodlopen, every Open fails, so its users need no build tags of their own.
package dl

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Library is a loaded library. None is ever unloaded, since it may have started
// threads or registered callbacks. Opening one twice gives equal values.
type Library uintptr

// Process searches the program and all that it has loaded globally.
const Process Library = 0

// Open loads a library by path or by name, and resolves all its symbols now.
func Open(file string) (Library, error) { return open(file, false) }

// OpenGlobal is Open for a library whose own plugins need its symbols.
func OpenGlobal(file string) (Library, error) { return open(file, true) }

// Symbol returns the address of a function or variable, or 0 if there is none.
func (l Library) Symbol(name string) uintptr {
	address, _ := l.lookUp(name)
	return address
}

// Bind looks up symbols that must exist. Each target is a *uintptr, which gets
// the address for [Call], or a pointer to a func variable of the C function's
// shape. A func converts strings and pointers, but allocates on every call.
func (l Library) Bind(targets map[string]any) error {
	for name, target := range targets {
		address, err := l.lookUp(name)
		if err != nil {
			return err
		}
		if raw, ok := target.(*uintptr); ok {
			*raw = address
		} else {
			bindFunc(target, address)
		}
	}
	return nil
}

// At points into memory that C owns.
func At[T any](base uintptr, offset int) *T {
	return (*T)(unsafe.Add(*(*unsafe.Pointer)(unsafe.Pointer(&base)), offset))
}

// String copies a C string. NULL gives "".
func String(address uintptr) string { return unix.BytePtrToString(At[byte](address, 0)) }

// SearchPath asks the dynamic loader where it looks: the program's run path and
// the system's folders.
func SearchPath() []string {
	const searchInfo, searchInfoSize = 4, 5 // requests of dlinfo(3)
	dlinfo := Process.Symbol("dlinfo")
	program, err := Open("")
	if dlinfo == 0 || err != nil {
		return nil
	}
	// The answer is its size, a count, and two words for each folder.
	info := make([]uintptr, 4)
	if int32(Call(dlinfo, uintptr(program), searchInfoSize, uintptr(unsafe.Pointer(&info[0])))) != 0 {
		return nil
	}
	info = slices.Concat(info, make([]uintptr, info[0]/8))
	if int32(Call(dlinfo, uintptr(program), searchInfo, uintptr(unsafe.Pointer(&info[0])))) != 0 {
		return nil
	}
	text := unsafe.Pointer(&info[0])
	dirs := make([]string, uint32(info[1]))
	for i := range dirs {
		dirs[i] = unix.BytePtrToString((*byte)(unsafe.Add(text, info[2+2*i]-uintptr(text))))
	}
	return dirs
}
