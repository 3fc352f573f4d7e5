//go:build linux

package ib

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/transport/ib/internal/flow"
)

const (
	protocolVersion = 4

	// What a peer may say.
	maxMessage = 1 << 20
	maxPorts   = 256
	maxGIDs    = 4
)

// The steps of a round, in order. Close may come in place of any of them.
const (
	stepOffer  = "offer"
	stepQueues = "queues"
	stepECE    = "ece" // only if both ends offer options
	stepReady  = "ready"
	stepProbed = "probed"
	stepResume = "resume"
	stepClose  = "close"
)

// message is what the two ends say to each other outside the data path.
type message struct {
	Step  string
	Fault string `json:",omitempty"`

	// In an offer.
	Version    int         `json:",omitempty"`
	Proof      []byte      `json:",omitempty"`
	Layout     flow.Layout `json:",omitempty"`
	QueuePairs int         `json:",omitempty"`
	Ports      []address   `json:",omitempty"`
	Expected   bool        `json:",omitempty"` // a port here is meant to come up
	Closing    bool        `json:",omitempty"` // this end waits for its last sends to arrive

	// From queues to probed: one for each pair that is probed.
	Rails []railEnd `json:",omitempty"`

	// In resume and close.
	Position flow.Position `json:",omitzero"`
	Flushed  bool          `json:",omitempty"` // all that was sent will arrive
}

func readMessage(r io.Reader) (*message, error) {
	m := new(message)
	if err := wire.ReadJSON(r, maxMessage, m); err != nil {
		return nil, err
	}
	if m.Step == stepOffer {
		return m, m.checkOffer()
	}
	return m, nil
}

func (m *message) checkOffer() error {
	if m.Version != protocolVersion {
		return fmt.Errorf("the peer speaks version %d of the verbs protocol, and this end %d", m.Version, protocolVersion)
	}
	if !m.Layout.Valid() || m.QueuePairs < 0 || m.QueuePairs > maxQueuePairs || len(m.Ports) > maxPorts {
		return errors.New("an offer out of bounds")
	}
	for _, a := range m.Ports {
		if err := a.check(); err != nil {
			return fmt.Errorf("port %q: %w", a.Name, err)
		}
		if a.GBs <= 0 || len(a.GIDs) > maxGIDs {
			return fmt.Errorf("port %q is out of bounds", a.Name)
		}
	}
	return nil
}

// side carries messages over a link's side stream.
type side struct {
	rw      io.ReadWriter
	limit   time.Duration // for the peer's answer
	writing sync.Mutex
	inbox   chan *message // closed when reading fails
	err     error         // why; set before that
	done    chan struct{}
}

func newSide(rw io.ReadWriter, limit time.Duration) *side {
	s := &side{rw: rw, limit: limit, inbox: make(chan *message, 2), done: make(chan struct{})}
	go s.read()
	return s
}

func (s *side) read() {
	defer close(s.inbox)
	for {
		m, err := readMessage(s.rw)
		if err != nil {
			s.err = fmt.Errorf("lost the side stream: %w", err)
			return
		}
		select {
		case s.inbox <- m:
		case <-s.done:
			return
		}
	}
}

// send writes from a goroutine, since a Writer knows no context.
func (s *side) send(ctx context.Context, m *message) error {
	ctx, cancel := context.WithTimeout(ctx, s.limit)
	defer cancel()
	written := make(chan error, 1)
	go func() {
		s.writing.Lock()
		defer s.writing.Unlock()
		written <- wire.WriteJSON(s.rw, m)
	}()
	select {
	case err := <-written:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// closedError is the peer's last message, come in place of the one awaited.
type closedError struct{ *message }

func (e closedError) Error() string {
	if e.Fault != "" {
		return "the peer gave up: " + e.Fault
	}
	return "the peer closed the connection"
}

// exchange sends m and returns the peer's message for the same step. If the write
// fails, the read tells why, and brings any close message that came first.
func (s *side) exchange(ctx context.Context, m *message) (*message, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.limit, fmt.Errorf("no answer on the side stream in %v", s.limit))
	defer cancel()
	_ = s.send(ctx, m)
	select {
	case reply := <-s.inbox:
		return s.expect(m.Step, reply)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// expect checks a value taken from the inbox.
func (s *side) expect(step string, m *message) (*message, error) {
	switch {
	case m == nil:
		return nil, s.err
	case m.Step == stepClose:
		return nil, closedError{m}
	case m.Step != step:
		return nil, fmt.Errorf("%w: got %.20q in place of %q", flow.ErrProtocol, m.Step, step)
	}
	return m, nil
}

// close ends the reader if the stream allows; otherwise its owner's Close does.
func (s *side) close() {
	close(s.done)
	if closer, ok := s.rw.(io.Closer); ok {
		closer.Close()
	}
}
