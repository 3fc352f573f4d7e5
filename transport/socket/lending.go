package socket

import "time"

const (
	// lendMin is the shortest piece whose pages may be lent to the kernel.
	lendMin = 64 << 10

	// Lending also slows the receiver, so it has to win by this much at the sender.
	lendMargin = 1.2

	// The losing way gets a trial of a few pieces, less often while it keeps losing.
	trialPieces             = 4
	shortestGap, longestGap = 16, 512
)

// lending decides whether a peer on this host gets a long piece as a copy, or
// as references to the caller's pages. Copying wins while the two cores share a
// cache, and lending when they do not. That changes as the ranks are moved
// about, so it times both.
type lending struct {
	copyCost, lendCost float64 // recent nanoseconds a byte; 0 until timed
	favoured           bool    // lending won the last trial
	pieces, gap        int     // since the last trial, and until the next
}

// next reports whether to lend the next piece.
func (l *lending) next() bool {
	if l.pieces++; l.pieces > l.gap+trialPieces {
		wins := l.copyCost > 0 && l.lendCost > 0 && l.copyCost > lendMargin*l.lendCost
		if l.gap = min(max(2*l.gap, shortestGap), longestGap); wins != l.favoured {
			l.gap = shortestGap
		}
		l.favoured, l.pieces = wins, 1
	}
	return l.favoured != (l.pieces > l.gap)
}

func (l *lending) record(lent bool, bytes int, spent time.Duration) {
	cost := &l.copyCost
	if lent {
		cost = &l.lendCost
	}
	sample := float64(spent) / float64(bytes)
	if *cost == 0 {
		*cost = sample
	}
	// A call that lost its core halfway says little.
	*cost += (min(sample, *cost*1.5) - *cost) / 3
}
