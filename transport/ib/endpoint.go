//go:build linux

package ib

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/host/wait"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/flow"
	"github.com/weftccl/weft/transport/ib/internal/ports"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

const (
	// progressEvery is how often connections that nobody polls are advanced.
	progressEvery = 100 * time.Millisecond

	fastestGBs = 100 // XDR
)

type endpoint struct {
	opts     Options
	log      *slog.Logger
	machine  machine
	devices  []transport.Device
	adapters []*adapter
	ports    []*port // in the order of devices

	peerTimeout time.Duration
	hidesPages  bool // the library keeps registered pages from a forked child

	lowLimit bool // the memory-lock limit is low
	locked   atomic.Int64
	staging  []byte
	pool     *flow.Pool
	regions  flow.Regions

	mu    sync.Mutex
	conns map[*conn]struct{}

	registering   sync.Mutex // taken before mu, and before any connection's
	registrations map[*registration]struct{}

	closing sync.RWMutex // held for reading while the adapters must stay open
	closed  bool

	stop        chan struct{}
	progressing sync.WaitGroup
}

var (
	_ transport.Registrar   = (*endpoint)(nil)
	_ transport.DeviceMeter = (*endpoint)(nil)
)

// open looks at sysfs first, so a machine without RDMA never loads the library.
func open(m machine, library string, opts Options, env transport.Env) (*endpoint, error) {
	e := &endpoint{
		opts: opts, log: cmp.Or(env.Log, slog.Default()), machine: m, peerTimeout: cmp.Or(env.PeerTimeout, 30*time.Second),
		conns: map[*conn]struct{}{}, registrations: map[*registration]struct{}{}, stop: make(chan struct{}),
	}
	found, err := scan(m, &e.opts, e.log)
	if err != nil {
		return nil, err
	}
	unusable := whyUnusable(found, &e.opts)
	if unusable != nil && (errs.IsSetting(unusable) || !slices.ContainsFunc(found, isDown)) {
		return nil, &transport.NoDeviceError{Devices: describe(found, e.log), Err: m.explain(unusable)}
	}
	if err := e.start(found, library, env.Place); err != nil {
		for i := range found {
			found[i].Problem = cmp.Or(found[i].Problem, err)
		}
		if unusable == nil {
			e.log.Warn("this host has an active RDMA port, but cannot use it", "cause", err)
		}
		return nil, &transport.NoDeviceError{Devices: describe(found, e.log), Err: errors.Join(cmp.Or(unusable, err), e.Close())}
	}
	return e, nil
}

func (e *endpoint) start(found []ports.Port, library string, place func([]transport.Device)) error {
	lib, err := verbs.Load(library)
	if err != nil {
		return fmt.Errorf("cannot load libibverbs (Debian's libibverbs1, or rdma-core): %w", err)
	}
	if e.hidesPages, err = lib.ProtectFromFork(); err != nil {
		return err
	}
	var unopened []*ports.Port
	for i := range found {
		p := &found[i]
		if p.Problem != nil && !isDown(*p) {
			continue
		}
		if err := e.addPort(lib, p, i); err != nil && !isDown(*p) {
			p.Problem = fmt.Errorf("cannot open it: %w", err)
			unopened = append(unopened, p)
		}
	}
	if err := whyUnusable(found, &e.opts); err != nil && (unopened != nil || e.ports == nil) {
		return err
	}
	for _, p := range unopened {
		e.log.Warn("passing over an active RDMA port", "port", p.String(), "cause", p.Problem)
	}
	e.devices = describe(found, e.log)
	for _, p := range e.ports {
		d := &e.devices[p.device]
		d.GPU = p.adapter.gpu
		d.Details["gpudirect"] = d.GPU.String()
	}
	e.place(place)
	if err := e.makePool(); err != nil {
		return err
	}
	for _, a := range e.adapters {
		if err := a.device.Watch(func(event verbs.Event) { e.handleEvent(a, event) }); err != nil {
			return err
		}
	}
	e.progressing.Go(e.progress)
	return nil
}

// place asks the topology graph which ports should carry this rank's traffic.
func (e *endpoint) place(place func([]transport.Device)) {
	up := filter(e.ports, func(p *port) bool { return !p.late })
	late := filter(e.ports, func(p *port) bool { return p.late })
	for i, d := range e.rate(up, place) {
		p := up[i]
		e.devices[p.device] = d
		p.near = d.Near
		p.gbs = cmp.Or(d.PathGBs, d.GBs, ports.Assumed.GBs())
		if d.Near {
			p.adapter.role = fully
		}
	}
	if len(late) == 0 {
		return
	}
	// Rated apart, since a port that may have no cable must not displace one that works.
	for i, d := range e.rate(slices.Concat(up, late), place)[len(up):] {
		late[i].near = d.Near
		late[i].gbs = cmp.Or(d.PathGBs, d.GBs)
	}
}

func (e *endpoint) rate(ports []*port, place func([]transport.Device)) []transport.Device {
	var fastest float64
	var devices []transport.Device
	for _, p := range ports {
		d := e.devices[p.device]
		if p.late { // the speed that it shows means nothing
			d.GBs = cmp.Or(fastest, fastestGBs)
			d.PathGBs = d.GBs
		}
		fastest = max(fastest, d.GBs)
		devices = append(devices, d)
	}
	if place != nil && devices != nil {
		place(devices)
	}
	anyNear := slices.ContainsFunc(devices, func(d transport.Device) bool { return d.Near })
	for i := range devices {
		devices[i].Near = devices[i].Near || !anyNear
	}
	return devices
}

func (e *endpoint) Devices() []transport.Device {
	devices := slices.Clone(e.devices)
	for i := range devices {
		devices[i].Details = maps.Clone(devices[i].Details)
	}
	return devices
}

func (e *endpoint) DeviceCounters() map[string]map[string]uint64 {
	counters := map[string]map[string]uint64{}
	for _, p := range e.ports {
		if p.hasBeenUp() {
			counters[p.name()] = portCounters(p.adapter.name, p.number)
		}
	}
	return counters
}

// progress advances the connections whose driver is away or asleep. It notices a
// failed write after its Send has returned, and frees chunks that others need.
func (e *endpoint) progress() {
	ticker := time.NewTicker(progressEvery)
	defer ticker.Stop()
	seldom := time.NewTicker(maxPauseLost)
	defer seldom.Stop()
	var conns []*conn
	for {
		select {
		case <-e.stop:
			return
		case <-seldom.C:
			e.lookForLatePorts()
		case <-ticker.C:
		}
		conns = e.appendConns(conns[:0])
		for _, c := range conns {
			c.progress()
		}
		clear(conns)
	}
}

func (e *endpoint) appendConns(conns []*conn) []*conn {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.AppendSeq(conns, maps.Keys(e.conns))
}

func (e *endpoint) Close() error {
	e.closing.Lock()
	defer e.closing.Unlock()
	if e.closed {
		return nil
	}
	e.closed = true
	e.registering.Lock()
	registrations := slices.Collect(maps.Keys(e.registrations))
	e.registering.Unlock()
	close(e.stop)
	e.progressing.Wait()

	var err error
	for _, c := range e.appendConns(nil) {
		_ = c.Close(wait.Ended) // the caller should have; their memory is about to go
	}
	for _, r := range registrations {
		err = errors.Join(err, r.Close())
	}
	for _, a := range e.adapters {
		err = errors.Join(err, a.close())
	}
	if e.staging != nil {
		err = errors.Join(err, unix.Munmap(e.staging))
	}
	return err
}
