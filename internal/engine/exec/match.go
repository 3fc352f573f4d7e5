package exec

import (
	"slices"
	"sync"
)

// matching pairs receives with messages: each takes the oldest of the other kind
// that suits it. Its lock comes after a mailbox's.
type matching struct {
	matchMu sync.Mutex
	fromAny fifo[*Transfer] // the other receives are in their inboxes
	events  uint64          // numbers receives and messages
}

func (t *Transfer) takes(e envelope) bool {
	return t.tag == e.tag() || t.tag == Any && e.tag() != plainTag
}

// matchMessage returns a new message's receiver, or else keeps the message.
func (m *Messages) matchMessage(in *inbox, e envelope, bytes int) (*Transfer, *message) {
	m.matchMu.Lock()
	defer m.matchMu.Unlock()
	takes := func(t *Transfer) bool { return t.takes(e) }
	for {
		list, i := &in.receives, slices.IndexFunc(in.receives.all(), takes)
		if j := slices.IndexFunc(m.fromAny.all(), takes); j >= 0 && (i < 0 || m.fromAny.all()[j].order < list.all()[i].order) {
			list, i = &m.fromAny, j
		}
		if i < 0 {
			break
		}
		t := list.take(i)
		t.list = nil
		if t.ctx.Err() == nil {
			t.matched = &in.mailbox
			return t, nil
		}
		t.finish(m.cancelled(t.ctx, t))
	}
	kept := newMessage(e, bytes)
	m.events++
	kept.arrival = m.events
	in.unmatched.push(kept)
	return nil, kept
}

// matchReceive returns a new receive's message, or else keeps the receive. from is
// nil for any rank.
func (m *Messages) matchReceive(t *Transfer, from *inbox) (source *inbox, found *message) {
	m.matchMu.Lock()
	defer m.matchMu.Unlock()
	list, inboxes := &m.fromAny, m.inboxes()
	if from != nil {
		list, inboxes = &from.receives, []*inbox{from}
	}
	var at int
	for _, in := range inboxes {
		all := in.unmatched.all()
		if i := slices.IndexFunc(all, func(m *message) bool { return t.takes(m.envelope) }); i >= 0 && (found == nil || all[i].arrival < found.arrival) {
			source, found = in, all[i]
			at = i
		}
	}
	if found != nil {
		t.matched = &source.mailbox
		return source, source.unmatched.take(at)
	}
	m.events++
	t.order, t.list = m.events, list
	list.push(t)
	return nil, nil
}

// nothingToMatch reports whether no message of the inbox, and no receive for one, is waiting.
func (in *inbox) nothingToMatch() bool {
	in.matchMu.Lock()
	defer in.matchMu.Unlock()
	return in.receives.len()+in.unmatched.len()+in.fromAny.len() == 0
}

// withdraw ends a receive that has not matched, which harms nothing else. It reports
// whether t was one.
func (m *Messages) withdraw(t *Transfer, err error) bool {
	m.matchMu.Lock()
	defer m.matchMu.Unlock()
	if t.list == nil {
		return false
	}
	t.list.take(slices.Index(t.list.all(), t))
	t.list = nil
	t.finish(err)
	return true
}

// carrier returns the mailbox that moves t's data, or nil for a receive that has not matched.
func (m *Messages) carrier(t *Transfer) *mailbox {
	m.matchMu.Lock()
	defer m.matchMu.Unlock()
	return t.matched
}
