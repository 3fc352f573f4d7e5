// Libweft is weft as one C library, so that a process holds one Go runtime:
//
//	go build -buildmode=c-shared -o libnccl-net-weft.so ./cmd/libweft
//
// Go links such a library with "-z nodelete", so dlclose leaves it mapped: the
// runtime's threads cannot be stopped.
package main

/*
#cgo CFLAGS: -O2 -std=gnu11
#include <stdlib.h>
*/
import "C"

import "unsafe"

// getenv reads the C environment. os.Getenv has a copy from when the library
// was loaded, and would miss what the host has set since.
func getenv(name string) string {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	return C.GoString(C.getenv(cName))
}

func main() {}
