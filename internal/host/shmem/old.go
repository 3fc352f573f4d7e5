package shmem

// Bell is the old name of Waker.
type Bell = Waker

// NewBell is the old name of NewWaker.
var NewBell = NewWaker

// Ring is the old name of Wake.
func (w *Waker) Ring(id int) { w.Wake(id) }
