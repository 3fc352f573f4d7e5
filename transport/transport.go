// Package transport defines what a weft back end implements, and the registry
// that picks one for each pair of ranks.
//
// A [Transport] is opened once for each rank, which gives an [Endpoint]. The
// endpoint makes a [Conn] to each peer on first use. Data moves by posting
// caller-owned [Request] values on the Conn and polling it.
package transport

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"time"
)

// Transport is a way to move bytes between ranks.
type Transport interface {
	// Name is the short lower-case word that WEFT_TRANSPORT selects it by.
	Name() string

	// Open finds the devices and claims what connections will share. Its error
	// is the reason that the registry gives for passing the transport over,
	// unless it wraps a *SettingError, which stops start-up.
	Open(ctx context.Context, env Env) (Endpoint, error)
}

// Env is what a rank tells its transports about itself.
type Env struct {
	// Log is never nil when the registry opens a transport.
	Log *slog.Logger

	// Loopback says that the job must not leave, or listen outside, this host.
	Loopback bool

	Encrypt Encryption

	// PeerTimeout is the longest outage that the job outlasts, so Connect should
	// keep trying for that long. Zero means 30 seconds.
	PeerTimeout time.Duration

	// Place fills in PathGBs and Near from the topology graph, and corrects GBs
	// where a topology file gives a speed. A transport calls it in Open, on the
	// devices that it can use. It is never nil when the registry opens one.
	Place func(devices []Device)
}

// Endpoint is an open transport. Its methods are safe for concurrent use.
type Endpoint interface {
	// Devices lists what was found, used or not, in a stable order.
	Devices() []Device

	// Connect runs on both ends at once and may block until ctx ends. It proves
	// the path before it returns. After an error on either end the registry
	// closes what the other end made and tries the next transport, unless the
	// error wraps a *SettingError or EMFILE. The Conn outlives ctx.
	Connect(ctx context.Context, link Link) (Conn, error)

	// Close is called after every Conn is closed. It leaves no descriptor,
	// goroutine or mapping behind.
	Close() error
}

// Device is one interface, adapter port or other path to peers.
type Device struct {
	Name    string
	Port    int     // port of an RDMA adapter, from 1; otherwise 0
	PCIPath string  // sysfs folder of its PCI function, if it has one
	GBs     float64 // its own speed, in GB/s each way
	Assumed bool    // GBs is a default, not a reading

	PathGBs float64 // GBs, limited by the narrowest link between it and this rank
	Near    bool    // it carries this rank's links that name no Devices

	GPU GPUAccess // 0 unless the endpoint is a [GPURegistrar]

	Used   bool
	Reason string // why it is used or passed over

	// Details holds what only this transport knows, such as "gid_index".
	// Values are strings, numbers or booleans.
	Details map[string]any
}

// Link describes the connection to make.
type Link struct {
	// Side is a reliable, authenticated byte stream to the peer's Connect, for
	// swapping addresses and handles. Reads fail when the peer's Connect has
	// failed or ctx has ended. If both ends succeed, it stays open until the
	// Conn is closed. From the registry it is also an io.Closer: closing it ends
	// this end's reads at once and gives the peer io.EOF.
	Side io.ReadWriter

	// First is true on exactly one end.
	First bool

	// Key is a secret that only the two ends know, fresh for this link. Data
	// connections prove that they hold it, with [Link.Prove]; it is never sent.
	Key [32]byte

	// Peer names the other end in messages, such as "rank 3 on node7".
	Peer string

	// SameHost says that both ends claim to be on one host. A claim alone is no
	// reason to leave traffic unprotected.
	SameHost bool

	// Devices are those of this end that should carry the link, as its plan chose
	// them. Each end names its own. A transport goes by [Link.Chosen].
	Devices []Device

	// Workers is how many threads this end can spare for the link's long messages, up
	// to MaxWorkers. Under 2, the driver does all the work. A transport may ignore it.
	Workers int

	// Oversubscribed says that ranks outnumber cores, so the peer may often not be running.
	Oversubscribed bool

	// Fallback connects the same two ends by the next transport that both have.
	// Both must call it. It is nil when there is none.
	Fallback func(ctx context.Context) (Conn, error)
}

// Chosen reports which of an endpoint's devices should carry the link. The others
// stand by, for when those fail or do not reach the peer.
//
// They are the ones in l.Devices; or else, for a transport that the link fell back
// on, those on the same PCI functions; or else those that are Near; or else all.
func (l Link) Chosen(own []Device) []bool {
	for _, wanted := range []func(Device) bool{
		func(d Device) bool {
			return slices.ContainsFunc(l.Devices, func(named Device) bool { return named.Name == d.Name && named.Port == d.Port })
		},
		func(d Device) bool {
			return d.PCIPath != "" && slices.ContainsFunc(l.Devices, func(named Device) bool { return named.PCIPath == d.PCIPath })
		},
		func(d Device) bool { return d.Near },
	} {
		chosen := make([]bool, len(own))
		for i, d := range own {
			chosen[i] = d.Used && wanted(d)
		}
		if slices.Contains(chosen, true) {
			return chosen
		}
	}
	return slices.Repeat([]bool{true}, len(own))
}

// Conn is a duplex, ordered, reliable connection that carries messages of any
// length, zero included. One goroutine drives it at a time. Only Close may
// block, and Send, Recv, Poll and Arm allocate nothing in the steady state.
//
// The driver polls only while it has a request open. So a send that is Done
// must reach the peer, and a receive that is Done must let the peer's send
// finish, with no further call on this end.
type Conn interface {
	// Send queues a message and may finish it at once. Done means that Buf is
	// the caller's again. A send of up to EagerLimit bytes on an idle
	// connection finishes without a matching Recv; a longer one may wait for it.
	Send(r *Request)

	// Recv queues a buffer and may fill it at once. Messages match buffers in
	// posting order.
	Recv(r *Request)

	// Poll advances the open requests and sets Done on those that finish: in
	// posting order for receives, in any order for sends. It returns after a
	// bounded amount of work and reports whether any bytes moved. An error is
	// final. Messages that the peer sent before it closed are delivered first.
	Poll() (moved bool, err error)

	// Arm prepares for the driver to sleep, and appends the descriptors of which
	// one becomes ready when Poll has work. The driver polls once more, and
	// sleeps only if nothing moved. Without ok, it takes short naps instead.
	Arm(watch []Watch) (_ []Watch, ok bool)

	// Close abandons the open requests; no buffer is touched after it returns.
	// Sends that are Done still get delivered, unless the peer closes first. It
	// keeps at that until ctx ends, and returns an error if it could not.
	// A second call does nothing.
	Close(ctx context.Context) error
}

// EagerLimit is the longest message that every Conn buffers.
const EagerLimit = 4096

// Request is one send or receive. The caller owns it, clears Done before
// posting it, and leaves it alone until Done is set. Done is only ever set
// inside Send, Recv or Poll.
type Request struct {
	Buf []byte

	// Tag travels with a message: Send carries it and Recv reports it.
	Tag uint64

	// N is the length of the message received. If that is more than len(Buf),
	// the message was dropped and Buf holds anything.
	N int

	Done bool

	// GPU says that Buf is GPU memory, which the CPU must never touch. Unless it is
	// empty, it lies inside one registration. See [GPUCarrier].
	GPU bool

	next *Request
}

// Watch is a descriptor to sleep on. It always wakes the driver when it is readable:
// there is no mode for writing alone. A Conn that waits only to write, while unread
// bytes wait for a Recv, must buffer them or have Arm offer no descriptor.
type Watch struct {
	FD    int
	Write bool // wake when it is writable, as well as when it is readable
}

// Registrar is an Endpoint that moves some memory without a copy.
type Registrar interface {
	// Register pins buf until the result is closed. Requests whose Buf lies
	// inside it then skip staging.
	Register(buf []byte) (io.Closer, error)
}

// Meter is a Conn that counts its traffic.
type Meter interface {
	// Traffic may be called from any goroutine, after Close too.
	Traffic() []Traffic
}

// Traffic is what one connection has moved over one device.
type Traffic struct {
	Device         string
	Sent, Received uint64 // bytes
	Reconnects     uint64
	Damaged        uint64 // records that failed their check at this end
}

// DeviceMeter is an Endpoint whose devices keep counters of their own.
type DeviceMeter interface {
	// DeviceCounters maps each device in use to its counters, by name.
	DeviceCounters() map[string]map[string]uint64
}
