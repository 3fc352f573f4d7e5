package ncclnet

import (
	"errors"
	"slices"
)

// A ring is one direction of a connection: registered slots that the plugin
// sends or fills in order. Fragment n uses slot n and rail n, both modulo.
type ring struct {
	plugin  *plugin
	sending bool
	memory  []byte
	slots   []slot
	rails   []pluginComm // one for each rail

	// Fragments given to the plugin, and those of them that it has finished.
	posted, finished uint64

	refused bool // a post failed, so no more follow
	err     error
}

type slot struct {
	buf     []byte
	size    int     // of the fragment in buf
	request uintptr // the plugin's, until it is done
	err     error   // becomes the ring's once the fragments before it are through

	// Until it is done, a slot in GPU memory has a region of its own.
	gpu, flushing bool
	region        uintptr
}

// A pluginComm is one of the plugin's one-way connections.
type pluginComm struct {
	comm, region uintptr
	registered   bool // region may be 0 all the same
}

func newRing(p *plugin, sending bool, memory []byte, slotSize, rails int) ring {
	r := ring{plugin: p, sending: sending, memory: memory, rails: make([]pluginComm, rails)}
	for buf := range slices.Chunk(memory, slotSize) {
		r.slots = append(r.slots, slot{buf: buf})
	}
	return r
}

func (r *ring) size() uint64 { return uint64(len(r.slots)) }

func (r *ring) slot(n uint64) *slot { return &r.slots[n%r.size()] }

func (r *ring) register() error {
	for i := range r.rails {
		region, err := r.plugin.register(r.rails[i].comm, r.memory)
		if err != nil {
			return err
		}
		r.rails[i].region, r.rails[i].registered = region, true
	}
	return nil
}

// post offers the plugin the fragments before limit, until it says "try again".
func (r *ring) post(limit uint64) {
	for ; r.posted < limit && !r.refused && r.err == nil; r.posted++ {
		s, l := r.slot(r.posted), r.rails[r.posted%uint64(len(r.rails))]
		if s.gpu {
			l.region = s.region
		}
		if r.sending {
			s.request, s.err = r.plugin.isend(l.comm, l.region, s.buf[:s.size])
		} else {
			s.request, s.err = r.plugin.irecv(l.comm, l.region, s.buf)
		}
		r.refused = s.err != nil
		if !r.refused && s.request == 0 {
			return
		}
	}
}

// collect tests the oldest request of each rail, as long as some finish.
func (r *ring) collect() (moved bool) {
	for n := r.finished; n < min(r.posted, r.finished+uint64(len(r.rails))) && r.err == nil; n++ {
		s := r.slot(n)
		if s.request != 0 {
			done, err := r.test(s)
			if !done && err == nil {
				continue
			}
			*s = slot{buf: s.buf, size: s.size, err: err}
			moved = true
		}
		if n == r.finished {
			r.err = s.err
			if r.err == nil {
				r.finished++
			}
		}
	}
	return moved
}

// test has a receive into GPU memory flushed before it counts as done.
func (r *ring) test(s *slot) (done bool, err error) {
	done, size, err := r.plugin.test(s.request)
	if !done || s.flushing {
		return done, err
	}
	s.size = size
	if !s.gpu || r.sending {
		return true, nil
	}
	s.flushing = true
	s.request, err = r.plugin.iflush(r.rails[0].comm, s.region, s.buf)
	return s.request == 0, err
}

func (r *ring) close() error {
	closeComm := entryCloseRecv
	if r.sending {
		closeComm = entryCloseSend
	}
	var errs []error
	for _, l := range r.rails {
		if l.registered {
			errs = append(errs, r.plugin.do(entryDeregMr, l.comm, l.region))
		}
		if l.comm != 0 {
			errs = append(errs, r.plugin.do(closeComm, l.comm))
		}
	}
	clear(r.rails)
	return errors.Join(errs...)
}
