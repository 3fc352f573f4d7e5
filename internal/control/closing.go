package control

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// Tally is all that one member has done with another, once it makes no more calls.
type Tally struct {
	Digest         uint64 // of its collectives
	Sent, Received uint64 // point-to-point messages

	calls report
}

// closing finds the differences that no call has shown, because nobody waited for
// anybody afterwards. Each member that closes tells its tally to the members that
// it is linked to, and learns whether they have told theirs. So of any two, the
// later to close can compare. The links connect the whole group.
type closing struct {
	*reports
	linked func(peer int) bool

	told, heard map[int]Tally
}

// tallyTimeout bounds the wait for a peer that does not answer. That peer still
// compares, unless it is closing at the same time.
const tallyTimeout = 5 * time.Second

func newClosing(p *reports, linked func(peer int) bool) *closing {
	return &closing{reports: p, linked: linked, told: map[int]Tally{}, heard: map[int]Tally{}}
}

// Announce tells the peers that this member has made its last call.
func (c *closing) Announce(tally func(peer int) Tally) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.Err() != nil {
		return
	}
	calls := c.describe(latest, briefHistory)
	for peer := range c.size {
		if _, heard := c.heard[peer]; !heard && peer != c.rank && !c.linked(peer) {
			continue
		}
		t := tally(peer)
		t.calls = calls
		c.told[peer] = t
		if peer == c.rank {
			c.heard[peer] = t
		} else {
			c.send(peer, calls.appendTo(c.message(kindTally).Uint(t.Digest).Uint(t.Sent).Uint(t.Received)))
		}
	}
}

func (c *closing) receiveTally(peer int, r *wire.Reader) {
	if t := (Tally{r.Uint(), r.Uint(), r.Uint(), readReport(r, c.size)}); r.Err() == nil {
		c.heard[peer] = t
	}
}

// Finished reports whether a member is known to need no more data: it has made its
// last call, has closed or has died.
func (c *closing) Finished(peer int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, heard := c.heard[peer]
	return heard || c.left(peer) || c.states[peer] == mesh.Dead
}

// Reconcile follows Announce. It returns a *MismatchError if this member's calls
// did not match another's, whether that shows only now or has failed the group.
func (c *closing) Reconcile() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A peer answers after it has this member's tally, and after any of its own.
	asked := map[int]uint64{}
	for peer := range c.told {
		if _, heard := c.heard[peer]; !heard && c.Err() == nil {
			asked[peer] = c.query(peer, latest, 0)
		}
	}
	c.await(context.Background(), tallyTimeout, func() bool {
		maps.DeleteFunc(asked, func(peer int, query uint64) bool { return c.theirs[peer].query >= query || c.left(peer) })
		return len(asked) == 0 || c.Err() != nil
	})
	if mismatch, ok := c.Err().(*errs.MismatchError); ok { //nolint:errorlint // a cause may be another group's failure
		return mismatch
	}
	for _, peer := range slices.Sorted(maps.Keys(c.told)) {
		if theirs, heard := c.heard[peer]; heard {
			if own, other := c.difference(peer, c.told[peer], theirs); own != "" {
				return c.identify(errs.Mismatch(c.rank, own, peer, other))
			}
		}
	}
	return nil
}

// difference puts the first difference between two tallies into words.
func (c *closing) difference(peer int, own, theirs Tally) (_, _ string) {
	sends := func(n uint64, to int) string {
		return fmt.Sprintf("Send to rank %d %s", to, human.Count(int(n), "time"))
	}
	recvs := func(n uint64, from int) string {
		return fmt.Sprintf("Recv from rank %d %s, and then Close", from, human.Count(int(n), "time"))
	}
	switch {
	case own.Sent != theirs.Received:
		return sends(own.Sent, peer), recvs(theirs.Received, c.rank)
	case own.Received != theirs.Sent:
		return recvs(own.Received, peer), sends(theirs.Sent, c.rank)
	case own.Digest == theirs.Digest:
		return "", ""
	}
	common := min(own.calls.last, theirs.calls.last)
	for seq := common - min(common, briefHistory) + 1; seq <= common+1; seq++ {
		if a, b := own.calls.call(seq), theirs.calls.call(seq); a != b && a != "" && b != "" {
			return a, b
		}
	}
	return human.Count(int(own.calls.last), "collective"), human.Count(int(theirs.calls.last), "collective") + ", not all of them the same"
}

// call returns a call of a member that has closed, or nothing if the report is too short.
func (r report) call(seq uint64) string {
	switch back := r.last - seq; {
	case seq > r.last:
		return "Close"
	case back < uint64(len(r.calls)):
		return r.calls[len(r.calls)-1-int(back)]
	}
	return ""
}
