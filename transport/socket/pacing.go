package socket

// unpaced is the congestion control that every Linux offers to every user.
const unpaced = "reno"

// oneWayRun is how many short messages in a row, with none coming back, make a stream.
const oneWayRun = 16

// pacing picks the congestion control of the first lane within a host. Exchanges
// are quickest with none to speak of. A one-way stream of short messages goes
// back to the system's, which may pace it and so put many in each packet.
type pacing struct {
	fd     int
	system string // empty if there is nothing to switch to
	run    int
}

func (p *pacing) sentShort() {
	if p.run++; p.run == oneWayRun && p.system != "" {
		setCongestion(p.fd, p.system)
	}
}

func (p *pacing) endRun() {
	if p.run >= oneWayRun && p.system != "" {
		setCongestion(p.fd, unpaced)
	}
	p.run = 0
}
