//go:build linux && (amd64 || arm64) && !nodlopen

package dl

import (
	"runtime"

	"github.com/ebitengine/purego"
)

func open(file string, global bool) (Library, error) {
	mode := purego.RTLD_NOW
	if global {
		mode |= purego.RTLD_GLOBAL
	}
	runtime.LockOSThread() // the loader keeps its error text for each thread
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(file, mode)
	return Library(handle), err
}

func (l Library) lookUp(name string) (uintptr, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return purego.Dlsym(uintptr(l), name)
}

func bindFunc(target any, address uintptr) { purego.RegisterFunc(target, address) }

// Call runs a C function whose arguments and result are integers or pointers.
// It allocates nothing when args is an existing slice. A pointer that is made a
// uintptr in the call expression itself stays valid until Call returns.
//
//go:uintptrescapes
func Call(fn uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(fn, args...)
	return result
}

// Callback returns a C function that calls fn. A process can make only 2000.
func Callback(fn any) uintptr { return purego.NewCallback(fn) }
