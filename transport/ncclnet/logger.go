package ncclnet

import (
	"context"
	"log/slog"
	"math"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"

	"golang.org/x/sys/unix"
)

// pluginLog is where plugins' messages go. The logger that a plugin calls has
// no context argument, so the endpoint opened last gets them all.
var pluginLog struct {
	to atomic.Pointer[slog.Logger]

	// probing lowers warnings while a plugin that nobody named is tried.
	probing atomic.Int32

	// The last warning explains the error code that follows it.
	warnings    atomic.Uint64
	lastWarning atomic.Pointer[string]
}

// The logger is variadic, which Go cannot declare. So the callback takes every
// place where the calling convention may put an argument, and hands them to
// vsnprintf as a va_list.
const (
	fixedArgs  = 5 // level, flags, file, line, format
	floatArgs  = 8
	stackWords = 40
)

// spareRegisters is how many integer registers the fixed arguments leave.
var spareRegisters = map[string]int{"amd64": 1, "arm64": 3}[runtime.GOARCH]

// callbacks are made once, since a process can have only 2000 of them.
var callbacks = sync.OnceValues(func() (logger, profiler uintptr) {
	word, float := []reflect.Type{reflect.TypeFor[uintptr]()}, []reflect.Type{reflect.TypeFor[float64]()}
	params := slices.Concat(slices.Repeat(word, fixedArgs), slices.Repeat(float, floatArgs), slices.Repeat(word, spareRegisters+stackWords))
	logFunc := reflect.MakeFunc(reflect.FuncOf(params, nil, false), func(args []reflect.Value) []reflect.Value {
		logFromPlugin(args)
		return nil
	})
	return dl.Callback(logFunc.Interface()), dl.Callback(func() uintptr { return 0 })
})

var vsnprintf = sync.OnceValue(func() uintptr { return dl.Process.Symbol("vsnprintf") })

func logFromPlugin(args []reflect.Value) {
	const warn, info, abort = 2, 3, 4
	log := pluginLog.to.Load()
	level := slog.LevelDebug
	switch int32(args[0].Uint()) {
	case warn, abort:
		level = slog.LevelWarn
	case info:
		level = slog.LevelInfo
	}
	if level < slog.LevelWarn && !log.Enabled(context.Background(), level) {
		return
	}
	text := strings.TrimSpace(format(uintptr(args[4].Uint()), args[fixedArgs:]))
	if level == slog.LevelWarn {
		pluginLog.lastWarning.Store(&text)
		pluginLog.warnings.Add(1)
		if pluginLog.probing.Load() > 0 {
			level = slog.LevelInfo
		}
	}
	log.Log(context.Background(), level, text, "transport", name)
}

// A vaFrame is a va_list with the memory that it points into.
type vaFrame struct {
	text   [2048]byte
	stack  [stackWords]uintptr
	ints   [6]uintptr // the registers, filled from the end
	floats [floatArgs][2]uint64
	list   [4]uintptr
}

func format(cFormat uintptr, args []reflect.Value) string {
	// A format that could read past the captured words is logged as it is.
	plain := dl.String(cFormat)
	if vsnprintf() == 0 || strings.Count(plain, "%")+strings.Count(plain, "*") > stackWords || plain == "" {
		return plain
	}
	f := new(vaFrame)
	var pin runtime.Pinner // and so on the heap, where addresses hold
	pin.Pin(f)
	defer pin.Unpin()
	for i := range f.floats {
		f.floats[i][0] = math.Float64bits(args[i].Float())
	}
	words := args[floatArgs:]
	for i, arg := range words[:spareRegisters] {
		f.ints[len(f.ints)-spareRegisters+i] = uintptr(arg.Uint())
	}
	for i, arg := range words[spareRegisters:] {
		f.stack[i] = uintptr(arg.Uint())
	}
	offsets := func(ints, floats int) uintptr { return uintptr(uint32(ints)) | uintptr(uint32(floats))<<32 }
	if runtime.GOARCH == "amd64" {
		f.list = [4]uintptr{offsets(8*fixedArgs, 8*len(f.ints)), address(&f.stack), address(&f.ints)}
	} else { // arm64 counts back from the end of each set of registers
		f.list = [4]uintptr{address(&f.stack), address(&f.floats), address(&f.list), offsets(-8*spareRegisters, -16*floatArgs)}
	}
	dl.Call(vsnprintf(), uintptr(unsafe.Pointer(&f.text)), uintptr(len(f.text)), cFormat, uintptr(unsafe.Pointer(&f.list)))
	return unix.ByteSliceToString(f.text[:])
}
