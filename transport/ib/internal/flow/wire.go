package flow

import "sync/atomic"

// Wire carries a session's writes. Writes on one queue pair arrive in order.
type Wire interface {
	// QPs never changes, and matches the peer's list by position.
	QPs() []QP

	// Room says that the queue pair takes one more Post.
	Room(qp int) bool

	// Post queues a write. Flush starts those queued, and reports any failure.
	Post(w *Write)
	Flush() error

	// Busy says that a flushed frame needs more polling to leave this end.
	Busy() bool

	// Poll reports a bounded number of events to s.Arrived and s.Written.
	Poll(s *Session) error
}

// Write copies Src to Addr at the peer.
type Write struct {
	QP        int
	Src       []byte
	LocalKey  uint32
	Addr      uint64
	RemoteKey uint32
	GPU       bool // the CPU must not read Src

	Imm     uint32
	WithImm bool   // pass Imm to the peer's Arrived once the bytes are there
	Token   uint32 // unless 0, pass it to Written once Src is free again
}

// QP describes one queue pair, or a stream that stands in for one.
type QP struct {
	Weight   float64 // its share of the bulk data
	MaxWrite int
	Counter  *Counter

	// AnyMemory says that it needs no registered memory, and no more fields.
	AnyMemory bool

	Adapter       int  // selects among a Region's Pinned
	Session, Pool Keys // of this end's memory
	PeerAddr      uint64
	PeerKey       uint32 // with PeerAddr, the peer's session memory
}

// Keys give one adapter access to registered memory.
type Keys struct {
	Local, Remote uint32
}

// Counter counts payload bytes.
type Counter struct {
	Sent, Received atomic.Uint64
}
