package control

import (
	"errors"
	"fmt"
)

// ErrClosed is the error of a group after Close.
var ErrClosed = errors.New("weft: the communicator is closed")

// RankError names the rank that broke a group.
type RankError struct {
	Rank  int // in that group
	Host  string
	Cause error
}

func (e *RankError) Error() string { return fmt.Sprintf("rank %d on %s: %v", e.Rank, e.Host, e.Cause) }

func (e *RankError) Unwrap() error { return e.Cause }

// MismatchError shows two ranks that made different calls.
type MismatchError struct {
	Ranks [2]int
	Calls [2]string
}

func (e *MismatchError) Error() string {
	return fmt.Sprintf("mismatched calls: rank %d called %s, but rank %d called %s", e.Ranks[0], e.Calls[0], e.Ranks[1], e.Calls[1])
}
