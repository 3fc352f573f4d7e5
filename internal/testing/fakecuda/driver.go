// Package fakecuda stands in for the CUDA driver where there is no GPU.
//
// It is at least as strict as the real one. Its streams run on goroutines of their own,
// after random delays. The addresses that it gives out fault if the processor touches
// them. The calls that can deadlock on a GPU can deadlock here.
package fakecuda

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/host/cuda"
)

// Options describe the machine. The zero value is four GPUs that reach each other.
type Options struct {
	Devices int
	BusIDs  []string // of the first devices
	Seed    uint64

	MaxDelay time.Duration // before one operation in eight: 200 µs if zero, and none if negative
	Queue    int           // how many operations a stream takes before the caller waits: 1024 if zero

	GPUDirect, DMABuf bool

	MostPinned int // bytes, unless it is zero

	RefusePin, RefuseAlloc bool
	RefusePeer             bool // no device reaches another, and every Import fails
	IdleListed             bool // the kernel of ptx.Listed copies nothing
	WrongImports           bool // Import succeeds, and shows other memory
}

// Usage counts the bytes that users of Open hold, on all devices together.
type Usage struct {
	Device, PeakDevice int
	Pinned, PeakPinned int

	Imports                   int // open now
	Copies, Launches, Signals int // enqueued or captured so far
}

// Driver is a [cuda.Driver].
type Driver struct {
	mu       sync.Mutex
	progress sync.Cond // of any stream
	options  Options
	usage    Usage
	faults   []error
	closed   bool

	loaded  map[int]bool // the devices that have their kernels
	open    int
	regions []*region
	handles uintptr
	streams map[cuda.Stream]*stream
	events  map[cuda.Event]*event
	graphs  map[uintptr]*graph
}

// variable carries the options to child processes.
const variable = "FAKECUDA"

func init() {
	var o Options
	if json.Unmarshal([]byte(os.Getenv(variable)), &o) == nil {
		cuda.Substitute(New(o))
	}
}

// Env returns the variable under which a program that imports this package has a stand-in.
func Env(o Options) string { return variable + "=" + o.encode() }

func (o Options) encode() string {
	text, _ := json.Marshal(o)
	return string(text)
}

// Install makes [cuda.Load] return a new stand-in until the test ends, here and in children that
// inherit the environment. Then it fails the test for any fault or leak. The test cannot be parallel.
func Install(tb testing.TB, o Options) *Driver {
	tb.Helper()
	tb.Setenv(variable, o.encode())
	d := New(o)
	undo := cuda.Substitute(d)
	tb.Cleanup(func() {
		undo()
		if err := d.Close(); err != nil {
			tb.Errorf("the stand-in driver: %v", err)
		}
	})
	return d
}

// New makes a driver.
func New(o Options) *Driver {
	o.Devices = cmp.Or(o.Devices, len(o.BusIDs), 4)
	o.MaxDelay = cmp.Or(o.MaxDelay, 200*time.Microsecond)
	o.Queue = cmp.Or(o.Queue, 1024)
	d := &Driver{
		options: o, handles: firstHandle, loaded: map[int]bool{},
		streams: map[cuda.Stream]*stream{}, events: map[cuda.Event]*event{}, graphs: map[uintptr]*graph{},
	}
	d.progress.L = &d.mu
	return d
}

// Set changes what the driver refuses from now on.
func (d *Driver) Set(change func(*Options)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(&d.options)
}

// Usage returns the counts so far.
func (d *Driver) Usage() Usage {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.usage
}

// Faults returns and forgets what would have crashed a GPU, or broke a rule of [cuda.GPU].
func (d *Driver) Faults() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := errors.Join(d.faults...)
	d.faults = nil
	return err
}

func (d *Driver) fault(err error) error {
	if len(d.faults) < 8 {
		d.faults = append(d.faults, err)
	}
	return err
}

// Leaks lists what users of Open still hold, and the streams that still have work.
func (d *Driver) Leaks() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	var streams, waiting, events int
	for _, s := range d.streams {
		streams += count(s.counted)
		waiting += count(!s.end().reached())
	}
	for _, e := range d.events {
		events += count(e.counted)
	}
	var leaks []error
	for what, n := range map[string]int{
		"bytes of device memory": d.usage.Device, "pinned bytes": d.usage.Pinned, "imports": d.usage.Imports,
		"open GPUs": d.open, "streams": streams, "streams that still wait": waiting, "events": events,
	} {
		if n != 0 {
			leaks = append(leaks, fmt.Errorf("left behind: %d %s", n, what))
		}
	}
	return errors.Join(leaks...)
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

// Close gives what is freed in the background some seconds, stops the streams, and returns the faults and leaks.
func (d *Driver) Close() error {
	leaks := d.Leaks()
	for start := time.Now(); leaks != nil && time.Since(start) < 5*time.Second; leaks = d.Leaks() {
		time.Sleep(time.Millisecond)
	}
	err := errors.Join(d.Faults(), leaks)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.progress.Broadcast()
	for _, s := range d.streams {
		s.work.Broadcast()
	}
	return err
}

func (d *Driver) Version() int { return 13000 }

func (d *Driver) Devices() ([]cuda.Device, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	devices := make([]cuda.Device, d.options.Devices)
	for i := range devices {
		devices[i] = d.describe(i)
	}
	return devices, nil
}

func (d *Driver) describe(ordinal int) cuda.Device {
	device := cuda.Device{
		Ordinal: ordinal, Name: "Stand-in GPU", BusID: fmt.Sprintf("00f0:%02x:00.0", ordinal+1), Bytes: 16 << 30,
		GPUDirect: d.options.GPUDirect, DMABuf: d.options.DMABuf,
	}
	if ordinal < len(d.options.BusIDs) {
		device.BusID = d.options.BusIDs[ordinal]
	}
	copy(device.UUID[:], device.BusID)
	return device
}

func (d *Driver) has(ordinal int) bool { return ordinal >= 0 && ordinal < d.options.Devices }

func (d *Driver) CanAccess(ordinal, peer int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.has(ordinal) && d.has(peer) && (ordinal == peer || !d.options.RefusePeer)
}

func (d *Driver) Open(ordinal int) (cuda.GPU, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.has(ordinal) {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d", ordinal, d.options.Devices)
	}
	if !d.loaded[ordinal] {
		d.drain(ordinal)
		d.loaded[ordinal] = true
	}
	d.open++
	return &gpu{d: d, ordinal: ordinal, counted: true}, nil
}

// OpenUncounted opens a device for the test itself: nothing is counted or refused, and no kernels are loaded.
func (d *Driver) OpenUncounted(ordinal int) cuda.GPU { return &gpu{d: d, ordinal: ordinal} }
