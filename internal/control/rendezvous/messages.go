package rendezvous

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// version changes whenever anything that ranks send each other does. The start
// of a hello and the form of a refusal never change, so that it can be named.
const version = 4

const maxHello = 64 << 10

// hello is a rank's check-in.
type hello struct {
	version, size, rank int
	mesh.Peer
	nonce    string // tells a repeated hello from a second claim to the rank
	jobID    string
	settings map[string]string
	localErr string // why this rank cannot take part

	// The two ends of the check-in's connection, as the rank sees them.
	from, to netip.Addr

	unreached string // in a repeated hello, why the rank cannot reach rank 0's node

	name string // not sent; what to call a sender that has no rank
}

func (h *hello) encode() []byte {
	m := wire.Message{}.Int(h.version).Int(h.size).Int(h.rank).Text(h.Host).Text(h.nonce)
	m = mesh.AppendAddrs(m, h.Addrs).Bytes(h.Info).Bytes(h.Process).Text(h.localErr[:min(len(h.localErr), maxHello/4)]).Int(len(h.settings))
	for name, value := range h.settings {
		m = m.Text(name).Text(value)
	}
	return appendAddr(appendAddr(m.Text(h.jobID), h.from), h.to).Text(h.unreached)
}

func parseHello(b []byte) (hello, error) {
	r := wire.Read(b)
	h := hello{version: r.Below(1 << 31), size: r.Below(maxSize + 1)}
	h.rank = r.Below(h.size)
	h.Host = r.Text()
	h.nonce = r.Text()
	if h.version != version {
		return h, r.Err()
	}
	h.Addrs = mesh.ReadAddrs(r)
	h.Info = slices.Clone(r.Bytes())
	h.Process = slices.Clone(r.Bytes())
	h.localErr = r.Text()
	h.settings = map[string]string{}
	for range r.Count() {
		name := r.Text()
		h.settings[name] = r.Text()
	}
	h.jobID = r.Text()
	h.from = readAddr(r)
	h.to = readAddr(r)
	h.unreached = r.Text()
	return h, r.Err()
}

func appendAddr(m wire.Message, addr netip.Addr) wire.Message { return m.Bytes(addr.AsSlice()) }

// readAddr gives the zero address for any that is malformed.
func readAddr(r *wire.Reader) netip.Addr {
	addr, _ := netip.AddrFromSlice(r.Bytes())
	return addr
}

func (h *hello) who() string { return cmp.Or(h.name, fmt.Sprint("rank ", h.rank)) + " on " + h.Host }

// ofAnotherJob reports whether h names a job, and not the one with this id.
func (h *hello) ofAnotherJob(id string) bool { return id != "" && h.jobID != "" && h.jobID != id }

// conflict says why the sender of h cannot be in one job with rank 0.
func (h *hello) conflict(root *hello) *failure {
	differ := func(what string, theirs, ours any) *failure {
		return failuref("ranks differ in %s: %s has %v, and %s has %v", what, h.who(), theirs, root.who(), ours)
	}
	switch {
	case h.version != root.version:
		return differ("protocol version (run one release of weft everywhere)", h.version, root.version)
	case h.localErr != "":
		return &failure{rank: h.rank, host: h.Host, text: h.localErr}
	case h.size != root.size:
		return differ("world size", h.size, root.size)
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(h.settings)), maps.Keys(root.settings))
	slices.Sort(names)
	for _, name := range names {
		if theirs, ours := h.settings[name], root.settings[name]; theirs != ours {
			return differ(name, fmt.Sprintf("%s=%q", name, theirs), fmt.Sprintf("%s=%q", name, ours))
		}
	}
	return nil
}

// failure is why start-up failed, as rank 0 tells every rank.
type failure struct {
	rank int // the one at fault, or -1
	host string
	text string

	timedOut bool
}

func failuref(format string, args ...any) *failure {
	return &failure{rank: -1, text: fmt.Sprintf(format, args...)}
}

func (f *failure) Error() string {
	if f.rank < 0 {
		return f.text
	}
	return fmt.Sprintf("rank %d on %s: %s", f.rank, f.host, f.text)
}

// Is makes rank 0's deadline every rank's.
func (f *failure) Is(target error) bool { return f.timedOut && target == context.DeadlineExceeded }

func appendFailure(m wire.Message, f *failure) wire.Message {
	if f == nil {
		return m.Bool(false)
	}
	return m.Bool(true).Int(f.rank + 1).Text(f.host).Text(f.text).Bool(f.timedOut)
}

func readFailure(r *wire.Reader) *failure {
	if !r.Bool() {
		return nil
	}
	return &failure{rank: r.Below(maxSize+1) - 1, host: r.Text(), text: r.Text(), timedOut: r.Bool()}
}

// welcome answers a hello. Unless it is a refusal, the rank confirms it with an
// empty message.
type welcome struct {
	failure  *failure
	salt     []byte
	host     string
	addrs    []netip.AddrPort // of rank 0's node
	outside  netip.Addr       // what a NAT shows in place of the rank's address
	mustPoll bool             // the rank confirms with a poll, which shows that it reaches that node
}

func (w welcome) encode() []byte {
	m := mesh.AppendAddrs(appendFailure(nil, w.failure).Bytes(w.salt).Text(w.host), w.addrs)
	return appendAddr(m, w.outside).Bool(w.mustPoll)
}

func parseWelcome(b []byte) (welcome, error) {
	r := wire.Read(b)
	if f := readFailure(r); f != nil {
		return welcome{failure: f}, r.Err()
	}
	return welcome{salt: r.Bytes(), host: r.Text(), addrs: mesh.ReadAddrs(r), outside: readAddr(r), mustPoll: r.Bool()}, r.Err()
}

// What one node asks another during start-up.
const (
	askAlive  = iota // any answer will do
	askStatus        // of rank 0, with the asker's rank and nonce; the answer is a notice
	askSpread        // with a notice to act on and pass on
	askPair          // of rank 0, see checkPair
)

// notice is a message from rank 0: a failure, the table, or who is still missing.
type notice struct {
	failure *failure
	missing string

	// After a failure, the table lists only the ranks that had checked in.
	tableBytes []byte
	table      *mesh.Table

	first, end int // the ranks to pass it on to
}

func (n notice) final() bool { return n.failure != nil || n.table != nil }

func (n notice) appendTo(m wire.Message) []byte {
	return appendFailure(m, n.failure).Text(n.missing).Int(n.first).Int(n.end).Bytes(n.tableBytes)
}

func parseNotice(b []byte, size int) (n notice, err error) {
	r := wire.Read(b)
	n = notice{failure: readFailure(r), missing: r.Text(), first: r.Below(size + 1), end: r.Below(size + 1), tableBytes: r.Bytes()}
	if r.Err() != nil || len(n.tableBytes) == 0 {
		return n, r.Err()
	}
	n.table, err = mesh.ParseTable(n.tableBytes)
	if err == nil && n.table.Len() != size {
		err = wire.ErrMalformed
	}
	return n, err
}
