package transport

import (
	"context"

	"github.com/weftccl/weft/transport/internal/negotiate"
)

// Choice says which transport carries a link.
type Choice struct {
	Transport string

	// PassedOver gives the reason for each transport that ranks higher.
	PassedOver map[string]string
}

// Connect makes a connection by the best transport that works for both ends, in
// the First end's order. Both ends call it.
//
// The registry owns the bytes of link.Side from here on, and sets link.Fallback
// itself. The caller closes Side after it has closed the Conn, or after an
// error; that ends any read still waiting on it.
func (r *Registry) Connect(ctx context.Context, link Link) (Conn, Choice, error) {
	end := negotiate.Link[Conn]{
		Side: link.Side, First: link.First, Key: link.Key, Peer: link.Peer,
		Try: func(ctx context.Context, a negotiate.Attempt[Conn]) (Conn, error) {
			own := link
			own.Side = a.Side
			own.Key = a.Key
			own.Fallback = a.Fallback
			return r.Endpoint(a.Transport).Connect(ctx, own)
		},
		Chosen:   func(c negotiate.Choice) { r.logChoice(link.Peer, c) },
		NoneLeft: r.blameSetting,
	}
	for _, e := range r.entries {
		offer := negotiate.Offer{Name: e.name}
		if e.err != nil {
			offer.Unusable = "unusable: " + e.err.Error()
		}
		end.Offers = append(end.Offers, offer)
	}
	conn, c, err := end.Connect(ctx)
	return conn, Choice{c.Transport, c.PassedOver}, err
}

// logChoice warns once of each kind of downgrade, not once for every peer.
func (r *Registry) logChoice(peer string, c negotiate.Choice) {
	for _, name := range c.Downgrades {
		log := r.log.Warn
		if _, again := r.warned.LoadOrStore([2]string{name, c.Transport}, true); again {
			log = r.log.Info
		}
		log("falling back to a slower transport", "peer", peer, "using", c.Transport,
			"instead_of", name, "reason", c.PassedOver[name])
	}
	r.log.Debug("connected", "peer", peer, "transport", c.Transport)
}
