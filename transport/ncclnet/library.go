package ncclnet

import (
	"cmp"
	"fmt"
	"sync"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
)

const (
	oldestVersion = 8
	newestVersion = 12
)

// An entry is a word of the plugin's table. All versions share this order.
type entry int

const (
	entryName entry = iota
	entryInit
	entryDevices
	entryGetProperties
	entryListen
	entryConnect
	entryAccept
	entryRegMr
	entryRegMrDmaBuf
	entryDeregMr
	entryIsend
	entryIrecv
	entryIflush
	entryTest
	entryCloseSend
	entryCloseRecv
	entryCloseListen
	_             // getDeviceMr
	_             // irecvConsumed
	_             // makeVDevice, from version 9
	entryFinalize // from version 11
)

var entryNames = [...]string{
	entryInit: "init", entryDevices: "devices", entryGetProperties: "getProperties",
	entryListen: "listen", entryConnect: "connect", entryAccept: "accept",
	entryRegMr: "regMr", entryDeregMr: "deregMr", entryIsend: "isend", entryIrecv: "irecv",
	entryRegMrDmaBuf: "regMrDmaBuf", entryIflush: "iflush",
	entryTest: "test", entryCloseSend: "closeSend", entryCloseRecv: "closeRecv",
	entryCloseListen: "closeListen", entryFinalize: "finalize",
}

var resultNames = [...]string{
	1: "a CUDA error", 2: "a system error", 3: "an internal error", 4: "an invalid argument",
	5: "invalid usage", 6: "a remote error", 7: `"in progress"`, 8: "a timeout",
}

// A library is a loaded plugin. Before version 11 it has no way to be shut down.
type library struct {
	file    string
	version int
	table   uintptr

	// mu covers every call and the scratch below. Plugins may share state
	// between connections without a lock, as NCCL drives them from one thread.
	mu      sync.Mutex
	args    [8]uintptr
	in, out [4]uintptr // arguments passed by address, and results

	thread thread // makes every call that is off the data path

	started  bool
	startErr error
}

var libraries = struct {
	sync.Mutex
	byHandle map[dl.Library]*library
}{byHandle: map[dl.Library]*library{}}

// load opens file and finds its newest table.
func load(file string) (*library, error) {
	libraries.Lock()
	defer libraries.Unlock()
	handle, err := dl.Open(file)
	if err != nil {
		return nil, fmt.Errorf("cannot load the plugin %s: %w", file, err)
	}
	if l := libraries.byHandle[handle]; l != nil {
		return l, nil
	}
	var other string
	for version := newestVersion + 8; version >= 2; version-- {
		table := handle.Symbol(tableName(version))
		if table == 0 {
			continue
		}
		if version < oldestVersion || version > newestVersion {
			other = fmt.Sprintf(", only version %d", version)
			continue
		}
		l := &library{file: file, version: version, table: table}
		libraries.byHandle[handle] = l
		return l, nil
	}
	return nil, fmt.Errorf("%s exports no ncclNetPlugin_v%d to _v%d%s; use a plugin built for NCCL 2.20 to 2.30",
		file, oldestVersion, newestVersion, other)
}

func tableName(version int) string { return fmt.Sprintf("ncclNetPlugin_v%d", version) }

// init follows a table that the plugin fills in the wrong place. In a program that is
// linked with weft's C library, the loader binds the plugin's name for it to weft's.
func (l *library) init(args ...uintptr) error {
	bound := cmp.Or(dl.Process.Symbol(tableName(l.version)), l.table)
	devices := dl.At[uintptr](bound, 8*int(entryDevices))
	before := *devices
	err := l.call(entryInit, args...)
	if *devices != before {
		l.table = bound
	}
	return err
}

// word reads the table afresh each time: a plugin may fill it during init.
func (l *library) word(e entry) uintptr { return *dl.At[uintptr](l.table, 8*int(e)) }

// call runs one entry, with l.mu held. Addresses among args must be of memory
// that cannot move: the heap or a mapping, never a goroutine's stack.
func (l *library) call(e entry, args ...uintptr) error {
	fn := l.word(e)
	if fn == 0 {
		return fmt.Errorf("the plugin %s has no %s function", l.file, entryNames[e])
	}
	l.out = [4]uintptr{}
	n := copy(l.args[:], args)
	warnings := pluginLog.warnings.Load()
	var code uint32
	switch e {
	case entryIsend, entryIrecv, entryIflush, entryTest:
		code = uint32(dl.Call(fn, l.args[:n]...))
	default:
		code = l.thread.call(fn, l.args[:n])
	}
	if code == 0 {
		return nil
	}
	what := fmt.Sprintf("code %d", int32(code))
	if int(code) < len(resultNames) {
		what = resultNames[code]
	}
	if pluginLog.warnings.Load() != warnings {
		what += ": " + *pluginLog.lastWarning.Load()
	}
	return fmt.Errorf("%s of the plugin %s failed with %s", entryNames[e], l.file, what)
}

func address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// addressOf does not touch b, as the nil check of &b[0] might.
func addressOf(b []byte) uintptr { return address(unsafe.SliceData(b)) }
