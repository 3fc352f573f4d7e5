//go:build linux

package ncclexport

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/weftccl/weft/transport"
)

// Plugin answers the calls of NCCL that are off the data path. NCCL may make
// them from any thread. The network opens with the first context, and closes
// when the last context, listener and connection has gone.
type Plugin struct {
	// Configure reads the settings, each time that the network opens.
	Configure func() (Options, error)

	mu        sync.Mutex
	network   *network
	lastID    uintptr
	contexts  map[uintptr]bool
	listeners map[uintptr]*listener
	dials     map[[HandleSize]byte]*dial
	comms     map[*Queue]*comm

	memory memory
}

// A dial is a connect that NCCL has yet to collect.
type dial struct {
	done bool
	comm *comm
	err  error
}

// errMisuse marks a call that NCCL's own rules forbid.
var errMisuse = errors.New("misuse of the plugin")

func misuse(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errMisuse, fmt.Sprintf(format, args...))
}

// Answer runs one call, logs its failure or panic, and returns the code for it.
func Answer(log *slog.Logger, name string, call func() error) (result Result) {
	defer func() {
		if cause := recover(); cause != nil {
			log.Warn(fmt.Sprintf("%s: panic: %v", name, cause))
			result = InternalError
		}
	}()
	err := call()
	if err == nil {
		return OK
	}
	log.Warn(fmt.Sprintf("%s: %v", name, err))
	switch {
	case errors.Is(err, errMisuse):
		return InternalError
	case misconfigured(err):
		return InvalidUsage
	default:
		return SystemError
	}
}

func (p *Plugin) newID() uintptr {
	p.lastID++
	return p.lastID
}

// Init returns a new context.
func (p *Plugin) Init() (context uintptr, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.network == nil {
		options, err := p.Configure()
		if err != nil {
			return 0, err
		}
		if p.network, err = openNetwork(options); err != nil {
			return 0, err
		}
		p.contexts = map[uintptr]bool{}
		p.listeners = map[uintptr]*listener{}
		p.dials = map[[HandleSize]byte]*dial{}
		p.comms = map[*Queue]*comm{}
	}
	context = p.newID()
	p.contexts[context] = true
	return context, nil
}

// Finalize ends a context.
func (p *Plugin) Finalize(context uintptr) error {
	return p.release(func() bool { return remove(p.contexts, context) }, "context")
}

// release takes something away under the lock, and closes the network after the last.
func (p *Plugin) release(take func() (found bool), what string) error {
	p.mu.Lock()
	if !take() {
		p.mu.Unlock()
		return misuse("no such %s", what)
	}
	if len(p.contexts)+len(p.listeners)+len(p.comms) > 0 {
		p.mu.Unlock()
		return nil
	}
	n, dials := p.network, p.dials
	p.network, p.dials = nil, nil
	p.mu.Unlock()
	for _, d := range dials { // left by a communicator that was aborted
		if d.comm != nil {
			d.comm.close()
		}
	}
	return n.close()
}

func remove[K comparable, V any](m map[K]V, key K) (found bool) {
	_, found = m[key]
	delete(m, key)
	return found
}

// Device describes a device that NCCL may choose, and says how many there are.
func (p *Plugin) Device(number int) (_ transport.Device, count int, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkDevice(number); err != nil {
		return transport.Device{}, 0, err
	}
	return p.network.devices[number], len(p.network.devices), nil
}

func (p *Plugin) checkDevice(number int) error {
	if p.network == nil {
		return misuse("init has not been called")
	}
	if number < 0 || number >= len(p.network.devices) {
		return misuse("device %d of %d", number, len(p.network.devices))
	}
	return nil
}

// Listen returns a listener, and the handle that connects to it.
func (p *Plugin) Listen(device int) (id uintptr, handle [HandleSize]byte, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkDevice(device); err != nil {
		return 0, handle, err
	}
	l, err := p.network.listen(device)
	if err != nil {
		return 0, handle, err
	}
	id = p.newID()
	p.listeners[id] = l
	return id, l.handle.encode(), nil
}

// Accept returns nil until a peer has connected.
func (p *Plugin) Accept(id uintptr) (*Queue, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.listeners[id]
	if l == nil {
		return nil, misuse("no such listener")
	}
	return p.handOver(l.accept())
}

// Connect starts to connect, and returns nil until a later call finds it done.
func (p *Plugin) Connect(device int, encoded [HandleSize]byte) (*Queue, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkDevice(device); err != nil {
		return nil, err
	}
	if d := p.dials[encoded]; d != nil {
		if d.done {
			delete(p.dials, encoded)
		}
		return p.handOver(d.comm, d.err)
	}
	h, err := parseHandle(encoded)
	if err != nil {
		return nil, err
	}
	n := p.network
	d := new(dial)
	p.dials[encoded] = d
	n.tasks.Go(func() {
		var c *comm
		l, err := n.dial(n.ctx, device, h)
		if err == nil {
			c, err = n.newComm(l, true)
		}
		p.mu.Lock()
		wanted := p.network == n
		if wanted {
			*d = dial{true, c, err}
		}
		p.mu.Unlock()
		if !wanted && c != nil {
			c.close()
		}
	})
	return nil, nil
}

// handOver gives NCCL a connection, if there is one.
func (p *Plugin) handOver(c *comm, err error) (*Queue, error) {
	if c == nil {
		return nil, err
	}
	p.network.Log.Info("connected", "peer", c.link.peer, "transport", c.link.transport, "sending", c.sending)
	p.comms[c.queue] = c
	return c.queue, nil
}

// CloseListen leaves the connections that the listener gave as they are.
func (p *Plugin) CloseListen(id uintptr) error {
	p.mu.Lock()
	l := p.listeners[id]
	p.mu.Unlock()
	if l != nil {
		l.close()
	}
	return p.release(func() bool { return remove(p.listeners, id) }, "listener")
}

// Close abandons a connection's open requests, and frees its queue and registrations.
func (p *Plugin) Close(q *Queue) error {
	c, err := p.comm(q)
	if err != nil {
		return err
	}
	c.stop()
	defer c.free() // last, or a new queue could take the address while it is listed
	return errors.Join(p.memory.deregisterAll(c), p.release(func() bool { return remove(p.comms, q) }, "connection"))
}

func (p *Plugin) comm(q *Queue) (*comm, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.comms[q]; c != nil {
		return c, nil
	}
	return nil, misuse("no such connection")
}
