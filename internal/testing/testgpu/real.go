package testgpu

import (
	"cmp"
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/dl"
)

// Call calls a function of the real driver.
//
//go:uintptrescapes
func Call(name string, args ...uintptr) error {
	lib, err := dl.Open("libcuda.so.1")
	if err != nil {
		return err
	}
	var function uintptr
	if err := lib.Bind(map[string]any{name: &function}); err != nil {
		return err
	}
	if code := int32(dl.Call(function, args...)); code != 0 {
		return fmt.Errorf("%s: CUDA error %d", name, code)
	}
	return nil
}

type realGraphs struct{}

func (realGraphs) BeginCapture(s cuda.Stream) error {
	const global = 0
	return Call("cuStreamBeginCapture_v2", uintptr(s), global)
}

// EndCapture keeps only the executable, as PyTorch does.
func (realGraphs) EndCapture(s cuda.Stream) (uintptr, error) {
	var graph, executable uintptr
	if err := Call("cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(&graph))); err != nil {
		return 0, err
	}
	err := Call("cuGraphInstantiateWithFlags", uintptr(unsafe.Pointer(&executable)), graph, 0)
	return executable, cmp.Or(err, Call("cuGraphDestroy", graph))
}

func (realGraphs) Replay(graph uintptr, s cuda.Stream) error {
	return Call("cuGraphLaunch", graph, uintptr(s))
}

func (realGraphs) DestroyGraph(graph uintptr) error { return Call("cuGraphExecDestroy", graph) }
