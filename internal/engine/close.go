package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/wait"
)

// Close stops the open calls, delivers the finished ones and releases everything.
func (c *Comm) Close() (err error) {
	c.closeOnce.Do(func() { err = c.close() })
	return err
}

func (c *Comm) close() error {
	c.mu.Lock()
	c.env.Closed.Store(true)
	c.mu.Unlock()
	c.collectives.close()
	c.streams.Close()
	c.splitting.Lock()
	c.executor.Close()
	c.splitting.Unlock()
	c.messages.Close()

	var err error
	if c.env.Abandoned.Load() {
		c.env.Links.Close(func(int) (context.Context, context.CancelFunc) { return wait.Ended, func() {} })
	} else {
		err = c.finish()
	}
	err = errors.Join(err, c.streams.Free())
	if c.region != nil {
		regions.forget(c)
		err = errors.Join(err, c.region.Close())
	}
	return errors.Join(err, c.group.Close(), c.node.Release())
}

// finish closes the connections of a caller who takes every call for a success,
// and returns the reason if one was not.
func (c *Comm) finish() error {
	c.group.Announce(func(peer int) control.Tally {
		sent, received := c.messages.Counts(peer)
		return control.Tally{Digest: c.executor.Journal.Digest(), Sent: sent, Received: received}
	})
	undelivered := c.env.Links.Close(c.whileNeeded)
	if err := c.group.Reconcile(); err != nil {
		return fmt.Errorf("weft: Close: %w", err)
	}
	for _, peer := range slices.Sorted(maps.Keys(undelivered)) {
		if !c.group.Finished(peer) {
			return fmt.Errorf("weft: Close: what this rank sent may not all have reached rank %d: %w",
				peer, errors.Join(c.group.Err(), undelivered[peer]))
		}
	}
	return nil
}

// whileNeeded returns a context that lasts while a peer may still want what was
// sent to it.
func (c *Comm) whileNeeded(peer int) (context.Context, context.CancelFunc) {
	const afterFailure = 5 * time.Second // the peer may yet finish its last call
	sound := time.Now()
	return c.group.WaitContext(context.Background(), control.Stall{Call: "Close", Peers: []int{peer}}, func() bool {
		if c.group.Err() == nil {
			sound = time.Now()
		}
		return time.Since(sound) >= afterFailure || c.group.Finished(peer)
	})
}
