package ncclnet

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
	"github.com/weftccl/weft/transport"
)

const (
	handleSize = 128 // what listen may write

	// The types of memory.
	hostPointer = 1
	gpuPointer  = 2
	dmaBuf      = 4
)

// A plugin is one use of a library, from init to finalize. Its methods hide
// the differences between versions.
type plugin struct {
	*library
	name         string
	context      uintptr // from version 11
	trafficClass int32   // the plugin may keep its address

	// The plugin reads and writes these, so they must not be on a stack.
	handle [handleSize]byte
	answer [32]uint64
}

// start runs init as NCCL does: from version 11 for each communicator, and
// before that once in a process. It never runs again after a failure.
func (l *library) start() (*plugin, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := &plugin{library: l, trafficClass: -1}
	logger, profiler := callbacks()
	l.thread.retain()
	switch {
	case l.startErr != nil:
	case l.version >= 11:
		l.startErr = l.init(address(&l.out[0]), uintptr(rand.Uint64()), address(&p.trafficClass), logger, profiler)
		p.context = l.out[0]
	case !l.started:
		l.started = true
		l.startErr = l.init(logger, profiler)
	}
	if l.startErr != nil {
		l.thread.release()
		return nil, l.startErr
	}
	p.name = dl.String(l.word(entryName))
	return p, nil
}

func (p *plugin) stop() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.thread.release()
	if p.version < 11 {
		return nil
	}
	return p.call(entryFinalize, p.context)
}

// do calls an entry that has no result but its error.
func (p *plugin) do(e entry, args ...uintptr) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.call(e, args...)
}

// properties is what weft needs to know of a device.
type properties struct {
	name, pciPath string
	mbps, port    int
	hostMemory    bool // it takes ordinary memory, with no help from a GPU
	gpu           transport.GPUAccess
	maxMessage    uint64
}

// maxDevices is far above any machine, and stops a wild count.
const maxDevices = 1024

func (p *plugin) devices() ([]properties, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.call(entryDevices, address(&p.out[0])); err != nil {
		return nil, err
	}
	count := int(int32(p.out[0]))
	if count < 1 || count > maxDevices {
		return nil, fmt.Errorf("the plugin %s reports %d devices", p.file, count)
	}
	all := make([]properties, count)
	for i := range all {
		clear(p.answer[:])
		if err := p.call(entryGetProperties, uintptr(i), address(&p.answer)); err != nil {
			return nil, err
		}
		all[i] = p.decodeProperties()
	}
	return all, nil
}

func (p *plugin) decodeProperties() properties {
	ints := (*[64]int32)(unsafe.Pointer(&p.answer))
	// Version 9 put one more int before the speed, and size limits after a list
	// of merged devices, which version 12 made longer.
	speed, limit := 9, p.answer[11]
	switch p.version {
	case 8:
		speed, limit = 8, 0
	case 12:
		limit = p.answer[13]
	}
	offload := ints[speed+5]
	var gpu transport.GPUAccess
	if ints[6]&gpuPointer != 0 {
		gpu = transport.PeerMemory
	}
	if ints[6]&dmaBuf != 0 && p.word(entryRegMrDmaBuf) != 0 {
		gpu |= transport.DMABuf
	}
	return properties{
		name: dl.String(uintptr(p.answer[0])), pciPath: dl.String(uintptr(p.answer[1])),
		mbps: int(ints[speed]), port: int(ints[speed+1]),
		hostMemory: ints[6]&hostPointer != 0 && offload == 0,
		gpu:        gpu, maxMessage: limit,
	}
}

// withContext puts the context before args where the version takes one.
func (p *plugin) withContext(args ...uintptr) []uintptr {
	if p.version < 11 {
		return args
	}
	return slices.Insert(args, 0, p.context)
}

func (p *plugin) listen(device int) (listener uintptr, handle [handleSize]byte, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.handle[:])
	if err := p.call(entryListen, p.withContext(uintptr(device), address(&p.handle), address(&p.out[0]))...); err != nil {
		return 0, handle, err
	}
	if p.out[0] == 0 {
		return 0, handle, fmt.Errorf("listen of the plugin %s returned no listener", p.file)
	}
	return p.out[0], p.handle, nil
}

// connect returns 0 until it is through. The plugin keeps its progress in
// handle, which must be the same mapped memory each time.
func (p *plugin) connect(device int, handle []byte) (comm uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	args := p.withContext(uintptr(device), address(&handle[0]), address(&p.out[0]), address(&p.out[1]))
	if p.version == 10 {
		args = slices.Insert(args, 1, address(&p.trafficClass))
	}
	return p.result(p.call(entryConnect, args...))
}

// accept returns 0 until it is through.
func (p *plugin) accept(listener uintptr) (comm uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.result(p.call(entryAccept, listener, address(&p.out[0]), address(&p.out[1])))
}

func (p *plugin) register(comm uintptr, mapped []byte) (region uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.result(p.call(entryRegMr, comm, address(&mapped[0]), uintptr(len(mapped)), hostPointer, address(&p.out[0])))
}

func (p *plugin) registerGPU(comm uintptr, m transport.GPUMemory, via transport.GPUAccess) (region uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	data, size := addressOf(m.Buf), uintptr(len(m.Buf))
	out := address(&p.out[0])
	if via == transport.DMABuf {
		return p.result(p.call(entryRegMrDmaBuf, comm, data, size, gpuPointer, uintptr(m.Offset), uintptr(m.FD), out))
	}
	return p.result(p.call(entryRegMr, comm, data, size, gpuPointer, out))
}

// isend returns 0 for "try again".
func (p *plugin) isend(comm, region uintptr, buf []byte) (request uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	const tag, profile = 0, 0
	data, size := addressOf(buf), uintptr(len(buf))
	out := address(&p.out[0])
	if p.version >= 10 {
		return p.result(p.call(entryIsend, comm, data, size, tag, region, profile, out))
	}
	return p.result(p.call(entryIsend, comm, data, size, tag, region, out))
}

// irecv returns 0 for "try again".
func (p *plugin) irecv(comm, region uintptr, buf []byte) (request uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Lists of one. Version 8 reads the size as an int: the word's low half.
	p.in = [4]uintptr{addressOf(buf), uintptr(len(buf)), region, 0}
	data, sizes := address(&p.in[0]), address(&p.in[1])
	regions, tags := address(&p.in[2]), address(&p.in[3])
	out, profiles := address(&p.out[0]), address(&p.out[1])
	if p.version >= 10 {
		return p.result(p.call(entryIrecv, comm, 1, data, sizes, tags, regions, profiles, out))
	}
	return p.result(p.call(entryIrecv, comm, 1, data, sizes, tags, regions, out))
}

// iflush returns 0 if the GPU can see buf already.
func (p *plugin) iflush(comm, region uintptr, buf []byte) (request uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.word(entryIflush) == 0 {
		return 0, nil
	}
	p.in = [4]uintptr{addressOf(buf), uintptr(len(buf)), region}
	return p.result(p.call(entryIflush, comm, 1, address(&p.in[0]), address(&p.in[1]), address(&p.in[2]), address(&p.out[0])))
}

// test must not see a request again once it is done.
func (p *plugin) test(request uintptr) (done bool, size int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	err = p.call(entryTest, request, address(&p.out[0]), address(&p.out[1]))
	return err == nil && int32(p.out[0]) != 0, int(int32(p.out[1])), err
}

// result is the first output of the call that returned err.
func (p *plugin) result(err error) (uintptr, error) {
	if err != nil {
		return 0, err
	}
	return p.out[0], nil
}
