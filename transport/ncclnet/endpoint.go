package ncclnet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/weftccl/weft/transport"
)

const (
	assumedGBs = 1.25 // 10 Gbit/s, for a device that gives no speed

	// A plugin moves only when it is called, and offers nothing to sleep on. So
	// connections that nobody polls are advanced at this interval.
	progressEvery = 10 * time.Millisecond
)

type endpoint struct {
	options Options
	log     *slog.Logger
	plugin  *plugin
	devices []transport.Device
	maxSlot []uint32 // the longest message that each takes

	mu          sync.Mutex
	conns       map[*conn]bool
	running     bool // the progress goroutine has started and not ended
	progressing sync.WaitGroup
	stop        func() error

	registering   sync.Mutex // taken before a connection's
	registrations map[*registration]bool
	carriers      map[*conn]bool // those with rings for GPU memory
}

func (h host) Open(_ context.Context, env transport.Env) (transport.Endpoint, error) {
	file, err := h.FindPlugin(env.Log)
	if err != nil {
		return nil, err
	}
	if env.Encrypt == transport.EncryptAlways {
		return nil, h.options.blame(fmt.Errorf("the plugin %s does not encrypt, and WEFT_ENCRYPT is always", file))
	}
	pluginLog.to.Store(env.Log)
	if h.options.Plugin == "" {
		pluginLog.probing.Add(1)
		defer pluginLog.probing.Add(-1)
	}
	lib, err := load(file)
	if err != nil {
		return nil, h.options.blame(err)
	}
	p, err := lib.start()
	if err != nil {
		return nil, h.options.blame(err)
	}
	e := &endpoint{
		options: h.options, log: env.Log, plugin: p, conns: map[*conn]bool{}, stop: sync.OnceValue(p.stop),
		registrations: map[*registration]bool{}, carriers: map[*conn]bool{},
	}
	if err := e.findDevices(env); err != nil {
		return nil, h.options.blame(errors.Join(err, e.stop()))
	}
	env.Log.Info("loaded an NCCL net plugin", "name", p.name, "file", file, "version", p.version)
	return e, nil
}

func (e *endpoint) findDevices(env transport.Env) error {
	all, err := e.plugin.devices()
	if err != nil {
		return err
	}
	var usable []transport.Device
	var numbers []int
	for i, props := range all {
		d := e.describe(i, props)
		e.devices = append(e.devices, d)
		e.maxSlot = append(e.maxSlot, uint32(min(cmp.Or(props.maxMessage, slotSize), slotSize)))
		if d.Used {
			usable = append(usable, d)
			numbers = append(numbers, i)
		}
	}
	if usable == nil {
		err := fmt.Errorf("the plugin %s has no usable device: %s %s", e.plugin.file, e.devices[0].Name, e.devices[0].Reason)
		return &transport.NoDeviceError{Devices: e.devices, Err: err}
	}
	env.Place(usable)
	for i, number := range numbers {
		e.devices[number] = usable[i]
	}
	return nil
}

func (e *endpoint) describe(number int, props properties) transport.Device {
	d := transport.Device{
		Name: props.name, Port: max(props.port, 0), PCIPath: props.pciPath, GBs: float64(props.mbps) / 8000,
		Details: map[string]any{"plugin": e.plugin.name, "plugin_file": e.plugin.file, "plugin_version": e.plugin.version},
	}
	// Counters go by name, and a plugin may list one interface several times.
	if d.Name == "" || slices.ContainsFunc(e.devices, func(other transport.Device) bool { return other.Name == d.Name }) {
		d.Name = fmt.Sprintf("%s#%d", d.Name, number)
	}
	if props.mbps <= 0 {
		d.GBs, d.Assumed = assumedGBs, true
	}
	switch {
	case !props.hostMemory:
		d.Reason = "works only with a GPU"
	case props.maxMessage != 0 && props.maxMessage < minSlotSize:
		d.Reason = fmt.Sprintf("takes only %d bytes a message, and weft needs %d", props.maxMessage, minSlotSize)
	default:
		d.GPU = props.gpu
		d.Used, d.Reason = true, fmt.Sprintf("offered by the plugin %s (%s)", e.plugin.name, e.plugin.file)
	}
	return d
}

func (e *endpoint) Devices() []transport.Device { return slices.Clone(e.devices) }

func (e *endpoint) Close() error {
	e.mu.Lock()
	clear(e.conns)
	e.mu.Unlock()
	e.progressing.Wait()
	e.registering.Lock()
	registrations := slices.Collect(maps.Keys(e.registrations))
	e.registering.Unlock()
	var err error
	for _, r := range registrations {
		err = errors.Join(err, r.Close())
	}
	return errors.Join(err, e.stop())
}

func (e *endpoint) adopt(c *conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.conns[c] = true
	if !e.running {
		e.running = true
		e.progressing.Go(e.progress)
	}
}

func (e *endpoint) forget(c *conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.conns, c)
}

// progress runs while there are connections.
func (e *endpoint) progress() {
	for running := true; running; {
		time.Sleep(progressEvery)
		e.mu.Lock()
		for c := range e.conns {
			c.progress()
		}
		running = len(e.conns) > 0
		e.running = running
		e.mu.Unlock()
	}
}
