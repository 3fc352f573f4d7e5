//go:build linux

package ib

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib/internal/ports"
	"github.com/weftccl/weft/transport/ib/internal/verbs"
)

type adapter struct {
	name   string
	index  int
	device *verbs.Device
	gpu    transport.GPUAccess
	role   role // under the endpoint's registering

	mu      sync.Mutex
	staging *pinned // nil until first used
}

// role says which registered buffers an adapter gets.
type role int

const (
	standingBy role = iota // none
	asSpare                // those of GPUs, which cannot be staged
	fully                  // all
)

func (a *adapter) close() error {
	var err error
	if a.staging != nil {
		err = a.staging.Close()
	}
	return errors.Join(err, a.device.Close())
}

// port is a port that was usable when the endpoint opened, or only down.
type port struct {
	adapter *adapter
	number  int
	device  int  // its index among the endpoint's devices
	late    bool // it was down, so no plan names it
	near    bool
	gbs     float64

	expected bool // it is late, but has a cable or was asked for

	// outage is replaced at each event after which its queue pairs are no good.
	outage atomic.Pointer[error]

	mu      sync.Mutex
	address address
	read    time.Time
}

// name is the adapter's, with the number for any port but the first.
func (p *port) name() string {
	if p.number == 1 {
		return p.adapter.name
	}
	return fmt.Sprintf("%s:%d", p.adapter.name, p.number)
}

// address is what a peer must know about a port. One that has never been up has no GIDs.
type address struct {
	Name     string
	Down     string `json:",omitempty"` // why it cannot be used now
	Near     bool
	Late     bool `json:",omitempty"` // no plan names it
	GBs      float64
	Ethernet bool
	Bonded   bool
	NeedsGRH bool
	LID      uint16
	MTU      uint32
	MaxWrite int
	GIDs     []gid
}

type gid struct {
	ports.GID
	Subnet netip.Prefix // of its interface, if known
}

// Limits on a port's largest message. The lower leaves room for any frame.
const (
	minWrite = 64 << 10
	maxWrite = 1 << 30
)

func (a *address) check() error {
	switch {
	case a.Down != "" && len(a.GIDs) == 0: // it is in no pair
	case a.MTU < 1 || a.MTU > 5:
		return fmt.Errorf("unknown MTU code %d", a.MTU)
	case a.MaxWrite < minWrite || a.MaxWrite > maxWrite:
		return fmt.Errorf("its largest message is %d bytes", a.MaxWrite)
	case len(a.GIDs) == 0:
		return errors.New("no GID")
	}
	return nil
}

// addPort opens the port, and corrects found by what the library says.
func (e *endpoint) addPort(lib *verbs.Library, found *ports.Port, device int) error {
	var subnets []netip.Prefix
	if found.Problem == nil {
		subnets = e.machine.complete(found)
	}
	if found.Problem != nil && !isDown(*found) {
		return found.Problem
	}
	i := slices.IndexFunc(e.adapters, func(a *adapter) bool { return a.name == found.Adapter })
	if i < 0 {
		device, err := lib.Open(found.Adapter)
		if err != nil {
			return err
		}
		i = len(e.adapters)
		e.adapters = append(e.adapters, &adapter{name: found.Adapter, index: i, device: device, gpu: gpuAccess(e.machine.tree(), device)})
	}
	p := &port{adapter: e.adapters[i], number: found.Number, device: device}
	if found.Problem == nil {
		found.Problem = e.query(p, found, subnets)
	}
	if isDown(*found) {
		p.late = true
		p.expected = found.Cabled || found.Named
		p.address = address{Name: p.name(), Down: found.Problem.Error()}
	} else if found.Problem != nil {
		return found.Problem
	}
	e.ports = append(e.ports, p)
	return nil
}

// query sets the port's address from the adapter's own answers.
func (e *endpoint) query(p *port, found *ports.Port, subnets []netip.Prefix) error {
	device := p.adapter.device
	attr, err := device.QueryPort(p.number)
	switch {
	case err != nil:
		return err
	case attr.State != verbs.PortActive:
		return ports.ErrDown
	case e.opts.PKeyIndex >= max(int(attr.PkeyTblLen), 1):
		return e.opts.settingError("PKEY", e.opts.PKeyIndex,
			fmt.Errorf("want an index into the port's table of %d partitions, not a key", attr.PkeyTblLen))
	}
	found.Speed = found.Speed.Refine(ports.Reading{
		PortMbps: device.QuerySpeed(p.number), SpeedEx: attr.ActiveSpeedEx, Speed: attr.ActiveSpeed, Width: attr.ActiveWidth,
	})
	a := address{
		Name: p.name(), Ethernet: attr.LinkLayer == verbs.LinkLayerEthernet, Bonded: found.Bonded,
		NeedsGRH: attr.Flags&verbs.FlagGRHRequired != 0, LID: attr.LID,
		GBs: cmp.Or(found.Speed.GBs(), ports.Assumed.GBs()),
		MTU: attr.ActiveMTU, MaxWrite: int(min(cmp.Or(attr.MaxMsgSz, maxWrite), maxWrite)),
	}
	for i := range found.GIDs {
		raw, err := device.QueryGID(p.number, found.GIDs[i].Index)
		if err != nil {
			return err
		}
		found.GIDs[i].Addr = netip.AddrFrom16(raw)
		g := gid{GID: found.GIDs[i]}
		for _, subnet := range subnets {
			if subnet.Addr() == g.Addr.Unmap() {
				g.Subnet = subnet.Masked()
			}
		}
		a.GIDs = append(a.GIDs, g)
	}
	if err := a.check(); err != nil {
		return err
	}
	p.address = a
	p.read = time.Now()
	return nil
}

// addressOf returns the port's address, reading it afresh if it is older than
// maxAge. A link that comes back may have another GID index or LID.
func (e *endpoint) addressOf(p *port, maxAge time.Duration) address {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.read) >= maxAge {
		found := ports.Read(e.machine.tree(), p.adapter.name, p.number, e.opts.gidRule())
		var subnets []netip.Prefix
		if found.Problem == nil {
			subnets = e.machine.complete(&found)
		}
		if found.Problem == nil {
			found.Problem = e.query(p, &found, subnets)
		}
		if found.Problem != nil {
			p.address.Down = found.Problem.Error()
			p.read = time.Now()
		}
	}
	a := p.address
	if !p.late || a.GBs == 0 || a.GBs > p.gbs {
		a.GBs = p.gbs
	}
	return a
}

func (p *port) hasBeenUp() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.address.GIDs) > 0
}

// lookForLatePorts covers for an event that came before the port had an address.
func (e *endpoint) lookForLatePorts() {
	for _, p := range e.ports {
		if p.hasBeenUp() {
			continue
		}
		if attr, err := p.adapter.device.QueryPort(p.number); err == nil && attr.State == verbs.PortActive && e.addressOf(p, 0).Down == "" {
			e.portsChanged()
		}
	}
}

// handleEvent leaves a failed queue pair to its own connection, which sees the
// flushed receives. The events that it acts on may come with no completion.
func (e *endpoint) handleEvent(a *adapter, event verbs.Event) {
	e.log.Info("RDMA event", "adapter", a.name, "port", event.Port, "event", event.Text)
	if !event.Fatal && event.Port == 0 {
		return
	}
	for _, p := range e.ports {
		if p.adapter != a || event.Port != 0 && event.Port != p.number {
			continue
		}
		if event.Fatal {
			p.outage.Store(new(fmt.Errorf("%s: %s", p.name(), event.Text)))
		}
		e.addressOf(p, 0)
	}
	e.portsChanged()
}

func (e *endpoint) portsChanged() {
	for _, c := range e.appendConns(nil) {
		c.portChanged()
	}
}
