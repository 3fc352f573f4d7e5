package socket

import (
	"errors"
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

func (c *conn) damageOn(r route) *railDamage {
	if c.damage[r] == nil {
		c.damage[r] = &railDamage{}
	}
	return c.damage[r]
}

// countDamage is called for each record that fails its check.
func (c *conn) countDamage(r *rail) {
	r.meter.damaged.Add(1)
	d := c.damageOn(r.route)
	d.found++
	if d.found&(d.found-1) == 0 { // less and less often
		c.e.log.Warn("socket: a rail damaged a record, which will be sent again; check its NICs, cables and switches",
			"peer", c.name, "rail", c.routeName(r.route), "records", d.found)
	}
	if c.dials {
		c.scoreDamage(r.route)
	} else {
		c.unreported = r
	}
}

// scoreDamage reports whether the route is to be left, as of now.
func (c *conn) scoreDamage(r route) bool {
	d := c.damageOn(r)
	if time.Since(d.window) > damageWindow {
		d.window = time.Now()
		d.recent = 0
	}
	d.recent++
	if d.recent < damageLimit || c.hasLeft(r) || len(c.paths) == 1 {
		return false
	}
	d.leftUntil = time.Now().Add(leaveFor)
	c.e.log.Warn("socket: a rail keeps damaging data; leaving it while another works",
		"peer", c.name, "rail", c.routeName(r), "for", leaveFor)
	return true
}

func (c *conn) hasLeft(r route) bool {
	d := c.damage[r]
	return d != nil && time.Now().Before(d.leftUntil)
}
