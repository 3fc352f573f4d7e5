// Package negotiate lets the two ends of a link agree on a transport.
//
//  1. Each end sends its offers, and both merge the two lists into one order.
//  2. Both attempt the first transport that both can use, and send their outcome.
//  3. Unless both connected or one gave up, they go on to the next.
//
// Each attempt has its own key and its own stream. So what a failed one left
// unread cannot reach the next, and a fallback can connect while the first
// transport still uses its stream.
//
// Package transport imports this one, hence the type parameter for its Conn.
package negotiate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/transport/internal/mux"
)

// Bounds on what goes to, or comes from, the peer.
const (
	maxMessage = 256 << 10
	maxReason  = 2000
)

// Conn is what negotiation needs of a connection.
type Conn interface {
	Close(context.Context) error
}

// Offer is what one end says about one of its transports.
type Offer struct {
	Name     string
	Unusable string // why; empty if it can be used
}

// Link is one end's view of the link. See transport.Link for the first four fields.
type Link[C Conn] struct {
	Side  io.ReadWriter
	First bool
	Key   [32]byte
	Peer  string

	Offers []Offer // best first

	// Try runs one transport's Connect.
	Try func(context.Context, Attempt[C]) (C, error)

	// Chosen hears of each connection that is made, by a fallback too.
	Chosen func(Choice)

	// NoneLeft wraps the error which says that every transport was passed over.
	NoneLeft func(error) error

	streams *mux.Mux
}

// Choice says which transport connected, and why not those that rank higher.
type Choice struct {
	Transport  string
	PassedOver map[string]string
	Downgrades []string // those passed over that failed, or that one end could have used
}

// candidate is a transport that one end or both know of.
type candidate struct {
	name     string
	reason   string // why it cannot be tried; empty if it can
	oneSided bool   // exactly one end could use it
}

// Connect runs on both ends at once.
func (l *Link[C]) Connect(ctx context.Context) (none C, _ Choice, _ error) {
	l.streams = mux.New(l.Side)
	for i := range l.Offers {
		l.Offers[i].Unusable = clip(l.Offers[i].Unusable)
	}
	theirs, err := l.swapOffers(ctx)
	if err != nil {
		return none, Choice{}, fmt.Errorf("agree on a transport with %s: %w", l.Peer, err)
	}
	return l.tryEach(ctx, "", l.merge(theirs))
}

func (l *Link[C]) swapOffers(ctx context.Context) (theirs []Offer, _ error) {
	stream := l.streams.Open("offers")
	defer context.AfterFunc(ctx, func() { stream.Abort(ctx.Err()) })()
	sent := make(chan error, 1)
	go func() { sent <- wire.WriteJSON(stream, l.Offers) }() // the side stream need not buffer
	if err := wire.ReadJSON(stream, maxMessage, &theirs); err != nil {
		stream.Abort(err)
		return nil, err
	}
	return theirs, <-sent
}

// merge gives both ends the same list: the First end's offers, then the other's.
func (l *Link[C]) merge(theirs []Offer) []candidate {
	order := slices.Concat(l.Offers, theirs)
	if !l.First {
		order = slices.Concat(theirs, l.Offers)
	}
	var merged []candidate
	for _, o := range order {
		if slices.ContainsFunc(merged, func(c candidate) bool { return c.name == o.Name }) {
			continue
		}
		here, there := unusable(l.Offers, o.Name), unusable(theirs, o.Name)
		c := candidate{name: o.Name, reason: here, oneSided: (here == "") != (there == "")}
		if here == "" && there != "" {
			c.reason = fmt.Sprintf("at %s: %s", l.Peer, clip(there))
		}
		merged = append(merged, c)
	}
	return merged
}

func unusable(offers []Offer, name string) string {
	for _, o := range offers {
		if o.Name == name {
			return o.Unusable
		}
	}
	return "not built into the program"
}

// tryEach attempts the candidates in turn. Both ends give the round the same
// name, which sets its streams and keys apart from every other round's.
func (l *Link[C]) tryEach(ctx context.Context, round string, candidates []candidate) (none C, _ Choice, _ error) {
	choice := Choice{PassedOver: map[string]string{}}
	reasons := fmt.Errorf("no transport reaches %s", l.Peer)
	for i, c := range candidates {
		reason := errors.New(c.reason)
		downgrade := c.oneSided
		if c.reason == "" {
			conn, result, err := l.attempt(ctx, round+"/"+c.name, c.name, candidates[i+1:])
			switch result {
			case connected:
				choice.Transport = c.name
				l.Chosen(choice)
				return conn, choice, nil
			case gaveUp:
				return none, choice, fmt.Errorf("connect to %s by %s: %w", l.Peer, c.name, err)
			}
			reason = err
			downgrade = result == failed
		}
		choice.PassedOver[c.name] = reason.Error()
		reasons = fmt.Errorf("%w; %s: %w", reasons, c.name, reason)
		if downgrade {
			choice.Downgrades = append(choice.Downgrades, c.name)
		}
	}
	return none, choice, l.NoneLeft(reasons)
}

func (l *Link[C]) fallback(id string, rest []candidate) func(context.Context) (C, error) {
	if !slices.ContainsFunc(rest, func(c candidate) bool { return c.reason == "" }) {
		return nil
	}
	var calls atomic.Uint64
	return func(ctx context.Context) (C, error) {
		conn, _, err := l.tryEach(ctx, fmt.Sprintf("%s#%d", id, calls.Add(1)), rest)
		return conn, err
	}
}

func clip(reason string) string { return human.Clip(reason, maxReason) }
