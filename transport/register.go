package transport

import (
	"slices"
	"sync"
)

var registered struct {
	sync.Mutex
	list []Transport
}

// Register makes a transport available to every communicator in the process.
// A back end calls it from an init function. It panics if t is nil or its name
// is taken, since both are mistakes in the program and not in its input.
func Register(t Transport) {
	if t == nil {
		panic("transport: Register of a nil transport")
	}
	registered.Lock()
	defer registered.Unlock()
	if slices.ContainsFunc(registered.list, named(t.Name())) {
		panic("transport: Register called twice for " + t.Name())
	}
	registered.list = append(registered.list, t)
}

// Registered returns the transports given to [Register], in that order.
func Registered() []Transport {
	registered.Lock()
	defer registered.Unlock()
	return slices.Clone(registered.list)
}

func named(name string) func(Transport) bool {
	return func(t Transport) bool { return t.Name() == name }
}
