package engine

// witness answers the control plane's questions about a communicator.
type witness struct{ *Comm }

func (w witness) Call(seq uint64) (string, bool) {
	s, ok := w.journal.lookup(seq)
	if !ok {
		return "", false
	}
	return s.String(), true
}

func (w witness) Progress() (started uint64, waitingOn []int) {
	if awaited := w.awaited.Load(); awaited != 0 {
		waitingOn = []int{int(awaited - 1)}
	}
	return w.journal.started.Load(), waitingOn
}

func (w witness) Incoming(peer, lane int) {
	if peer >= 0 && peer < w.size && peer != w.rank && lane >= 0 && lane < lanes {
		w.links.get(peer, lane)
	}
}
