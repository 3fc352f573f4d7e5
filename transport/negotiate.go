package transport

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
)

// discardTimeout bounds the Close of a connection that the peer did not make.
const discardTimeout = 100 * time.Millisecond

// Choice says which transport carries a link.
type Choice struct {
	Transport string

	// PassedOver gives the reason for each transport that ranks higher.
	PassedOver map[string]string
}

// offer is what one end says about one of its transports.
type offer struct {
	Name     string `json:"name"`
	Unusable string `json:"unusable,omitempty"`
}

// negotiation is one link on its way to a transport.
type negotiation struct {
	*Registry
	link Link
	side *side
}

// Connect makes a connection by the best transport that works for both ends, in
// the First end's order. Both ends call it.
//
// The registry owns the bytes of link.Side from here on, and sets link.Fallback
// itself. The caller closes Side after it has closed the Conn, or after an
// error; that ends any read still waiting on it.
func (r *Registry) Connect(ctx context.Context, link Link) (Conn, Choice, error) {
	n := &negotiation{Registry: r, link: link, side: newSide(link.Side)}
	theirs, err := n.swapOffers(ctx)
	if err != nil {
		return nil, Choice{}, fmt.Errorf("agree on a transport with %s: %w", link.Peer, err)
	}
	return n.connect(ctx, "", n.rank(theirs))
}

func (r *Registry) offers() []offer {
	offers := make([]offer, len(r.entries))
	for i, e := range r.entries {
		offers[i].Name = e.name
		if e.err != nil {
			offers[i].Unusable = clip("unusable: " + e.err.Error())
		}
	}
	return offers
}

func (n *negotiation) swapOffers(ctx context.Context) ([]offer, error) {
	mine, err := json.Marshal(n.offers())
	if err != nil {
		return nil, err
	}
	answer, err := n.side.open("offers", nil).swapOutcomes(ctx, outcome{text: string(mine)})
	if err != nil {
		return nil, err
	}
	var theirs []offer
	if err := json.Unmarshal([]byte(answer.text), &theirs); err != nil {
		return nil, fmt.Errorf("its list of transports is garbled: %w", err)
	}
	return theirs, nil
}

// candidate is a transport that one end or both know of.
type candidate struct {
	name     string
	reason   string // why it cannot be tried; empty if it can
	oneSided bool   // exactly one end could use it
}

// rank merges the two ends' offers into one list that both compute alike.
func (n *negotiation) rank(theirs []offer) []candidate {
	mine := n.offers()
	order := slices.Concat(mine, theirs)
	if !n.link.First {
		order = slices.Concat(theirs, mine)
	}
	var ranked []candidate
	for _, o := range order {
		if slices.ContainsFunc(ranked, func(c candidate) bool { return c.name == o.Name }) {
			continue
		}
		here, there := unusable(mine, o.Name), unusable(theirs, o.Name)
		c := candidate{name: o.Name, reason: here, oneSided: (here == "") != (there == "")}
		if here == "" && there != "" {
			c.reason = fmt.Sprintf("at %s: %s", n.link.Peer, there)
		}
		ranked = append(ranked, c)
	}
	return ranked
}

func unusable(offers []offer, name string) string {
	for _, o := range offers {
		if o.Name == name {
			return clip(o.Unusable)
		}
	}
	return "not built into the program"
}

// connect tries the candidates in turn. The path names this round alike on
// both ends, and sets its streams and keys apart from every other round's.
func (n *negotiation) connect(ctx context.Context, path string, ranked []candidate) (Conn, Choice, error) {
	choice := Choice{PassedOver: map[string]string{}}
	var downgrades []string
	none := fmt.Errorf("no transport reaches %s", n.link.Peer)
	for i, c := range ranked {
		reason, downgrade := errors.New(c.reason), c.oneSided
		if c.reason == "" {
			conn, result, err := n.attempt(ctx, path+"/"+c.name, c.name, ranked[i+1:])
			switch result {
			case connected:
				choice.Transport = c.name
				n.logChoice(choice, downgrades)
				return conn, choice, nil
			case gaveUp:
				return nil, choice, fmt.Errorf("connect to %s by %s: %w", n.link.Peer, c.name, err)
			default:
				reason, downgrade = err, result == failed
			}
		}
		choice.PassedOver[c.name] = reason.Error()
		none = fmt.Errorf("%w; %s: %w", none, c.name, reason)
		if downgrade {
			downgrades = append(downgrades, c.name)
		}
	}
	return nil, choice, n.blameSetting(none)
}

// attempt runs one transport's Connect and agrees with the peer on how it went.
func (n *negotiation) attempt(ctx context.Context, path, name string, rest []candidate) (Conn, result, error) {
	// The peer's failure must also end a Connect that is not reading Side.
	attemptCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream := n.side.open(path, cancel)
	release := context.AfterFunc(ctx, func() { stream.fail(context.Cause(ctx)) })
	defer release()

	link := n.link
	link.Side, link.Key, link.Fallback = stream, deriveKey(link.Key, path), n.fallback(path, rest)
	conn, localErr := n.Endpoint(name).Connect(attemptCtx, link)
	mine := outcomeOf(ctx, localErr)
	if localErr != nil && ctx.Err() == nil && stream.peerFailed() && !errs.IsSetting(localErr) {
		mine = outcome{result: followed}
	}
	theirs, err := stream.swapOutcomes(ctx, mine)
	if err == nil && mine.result == connected && theirs.result == connected && release() {
		return conn, connected, nil
	}

	stream.fail(errors.New("the attempt to connect has failed"))
	if localErr == nil {
		discardCtx, stop := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
		defer stop()
		_ = conn.Close(discardCtx) // The reason for discarding it is the error that matters.
	}
	switch {
	case ctx.Err() != nil:
		return nil, gaveUp, errors.Join(localErr, unlessIn(localErr, ctx.Err()))
	case mine.result == gaveUp:
		return nil, gaveUp, localErr
	case err != nil:
		return nil, gaveUp, err
	case theirs.result > mine.result && theirs.result != followed:
		return nil, theirs.result, fmt.Errorf("at %s: %s", n.link.Peer, clip(theirs.text))
	case localErr == nil || mine.result == followed:
		return nil, gaveUp, errors.New("the peer failed and gave no reason")
	default:
		return nil, mine.result, localErr
	}
}

// unlessIn returns cause, or nil if err says it already.
func unlessIn(err, cause error) error {
	if errors.Is(err, cause) {
		return nil
	}
	return cause
}

func outcomeOf(ctx context.Context, err error) outcome {
	switch {
	case err == nil:
		return outcome{result: connected}
	case ctx.Err() != nil || errs.IsSetting(err):
		return outcome{gaveUp, clip(err.Error())}
	case errors.Is(err, ErrNotApplicable):
		return outcome{declined, clip(err.Error())}
	default:
		return outcome{failed, clip(err.Error())}
	}
}

func (n *negotiation) fallback(path string, rest []candidate) func(context.Context) (Conn, error) {
	if !slices.ContainsFunc(rest, func(c candidate) bool { return c.reason == "" }) {
		return nil
	}
	var calls atomic.Uint64
	return func(ctx context.Context) (Conn, error) {
		conn, _, err := n.connect(ctx, fmt.Sprintf("%s#%d", path, calls.Add(1)), rest)
		return conn, err
	}
}

// logChoice warns once of each kind of downgrade, not once for every peer.
func (n *negotiation) logChoice(choice Choice, downgrades []string) {
	for _, name := range downgrades {
		log := n.log.Warn
		if _, again := n.warned.LoadOrStore([2]string{name, choice.Transport}, true); again {
			log = n.log.Info
		}
		log("falling back to a slower transport", "peer", n.link.Peer, "using", choice.Transport,
			"instead_of", name, "reason", choice.PassedOver[name])
	}
	n.log.Debug("connected", "peer", n.link.Peer, "transport", choice.Transport)
}

func deriveKey(key [32]byte, path string) [32]byte {
	mac := hmac.New(sha256.New, key[:])
	mac.Write([]byte("weft transport " + path))
	return [32]byte(mac.Sum(nil))
}

// clip bounds a reason that goes to, or comes from, the peer.
func clip(reason string) string {
	const limit = 2000
	if len(reason) > limit {
		return reason[:limit] + "..."
	}
	return reason
}
