package wait

import (
	"time"

	"golang.org/x/sys/unix"
)

// Doze sleeps between two looks at a word that nothing announces, for a thousandth of
// the time waited so far. It sleeps in the kernel, since Go's timers are late by up to a
// millisecond in a process that is otherwise idle.
func Doze(since time.Time) {
	limit := unix.NsecToTimeval(int64(min(max(time.Since(since)/1000, ShortestNap), time.Millisecond)))
	_, _ = unix.Select(0, nil, nil, nil, &limit) // a signal only makes it shorter
}
