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
	c.splitting.Lock()
	c.executor.Close()
	c.splitting.Unlock()
	c.peers.close()

	var err error
	if c.env.Abandoned.Load() {
		c.env.Links.Close(func(int) (context.Context, context.CancelFunc) { return wait.Ended, func() {} })
	} else {
		err = c.finish()
	}
	if c.region != nil {
		err = errors.Join(err, c.region.Close())
	}
	return errors.Join(err, c.group.Close(), c.node.Release())
}

// finish closes the connections of a caller who takes every call for a success,
// and returns the reason if one was not.
func (c *Comm) finish() error {
	c.group.Announce(func(peer int) control.Tally {
		sent, received := c.peers.counts(peer)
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
// sent to it. Like a call, that wait warns of a late peer, and has the timeout.
func (c *Comm) whileNeeded(peer int) (context.Context, context.CancelFunc) {
	const (
		tick        = 50 * time.Millisecond
		reportEvery = 5 // ticks

		// After a third rank has gone, the peer may yet finish its last call.
		afterFailure = 5 * time.Second
	)
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		began, sound := time.Now(), time.Now()
		for ticks := 1; time.Since(sound) < afterFailure && !c.group.Finished(peer); ticks++ {
			if ticks%reportEvery == 0 {
				c.group.Stalled(control.Stall{Call: "Close", Peers: []int{peer}, Waited: time.Since(began)})
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(tick):
			}
			if c.group.Err() == nil {
				sound = time.Now()
			}
		}
	}()
	return ctx, cancel
}
