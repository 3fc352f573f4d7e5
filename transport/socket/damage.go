package socket

import (
	"errors"
	"slices"
	"sync"
	"time"
)

// A rail that damages so many records within damageWindow is used only as a last
// resort, for leaveFor. The end that dials chooses the rails, so it keeps the score.
const (
	damageLimit  = 3
	damageWindow = time.Minute
	leaveFor     = 10 * time.Minute
)

var errRailLeft = errors.New("a rail keeps damaging data")

// railDamage is the history of one route.
type railDamage struct {
	found     uint64    // damaged records, at this end
	recent    int       // at either end, since the start of the window
	window    time.Time // its start
	leftUntil time.Time
}

// damageLog is shared by a connection and its lanes, so that they leave a rail together.
type damageLog struct {
	mu     sync.Mutex
	routes map[route]*railDamage
}

// on needs the lock.
func (l *damageLog) on(r route) *railDamage {
	if l.routes[r] == nil {
		l.routes[r] = &railDamage{}
	}
	return l.routes[r]
}

// countDamage is called for each record that fails its check.
func (c *conn) countDamage(r *rail) {
	r.meter.damaged.Add(1)
	c.damage.mu.Lock()
	d := c.damage.on(r.route)
	d.found++
	found := d.found
	c.damage.mu.Unlock()
	if found&(found-1) == 0 { // less and less often
		c.e.log.Warn("socket: a rail damaged a record, which will be sent again; check its NICs, cables and switches",
			"peer", c.name, "rail", c.routeName(r.route), "records", found)
	}
	if c.dials {
		c.scoreDamage(r.route)
	} else {
		c.unreported = r
	}
}

// scoreDamage reports whether the route is to be left, as of now.
func (c *conn) scoreDamage(r route) bool {
	c.damage.mu.Lock()
	defer c.damage.mu.Unlock()
	d := c.damage.on(r)
	if time.Since(d.window) > damageWindow {
		d.window = time.Now()
		d.recent = 0
	}
	d.recent++
	if d.recent < damageLimit || d.left() || len(c.paths) == 1 {
		return false
	}
	d.leftUntil = time.Now().Add(leaveFor)
	c.e.log.Warn("socket: a rail keeps damaging data; leaving it while another works",
		"peer", c.name, "rail", c.routeName(r), "for", leaveFor)
	return true
}

func (c *conn) hasLeft(r route) bool {
	c.damage.mu.Lock()
	defer c.damage.mu.Unlock()
	return c.damage.routes[r].left()
}

func (d *railDamage) left() bool { return d != nil && time.Now().Before(d.leftUntil) }

// usesLeftRail reports whether the session has a rail that was left after it began, and one that was not.
func (c *conn) usesLeftRail() bool {
	return slices.ContainsFunc(c.routes, c.hasLeft) && slices.ContainsFunc(c.routes, func(r route) bool { return !c.hasLeft(r) })
}
