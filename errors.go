package weft

import (
	"errors"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/engine"
)

// ErrClosed is the error of a call on a closed communicator.
var ErrClosed = engine.ErrClosed

// RankError says which rank broke the communicator: it died, froze, was cut off,
// was later than the timeout allows, gave up a call, or aborted.
type RankError struct {
	Rank  int // as numbered in the communicator that reports it
	Host  string
	Cause error
}

func (e *RankError) Error() string { return (*control.RankError)(e).Error() }

func (e *RankError) Unwrap() error { return e.Cause }

// MismatchError says that two ranks made different calls where they had to make
// matching ones. Rank Ranks[i] made the call Calls[i].
type MismatchError struct {
	Ranks [2]int
	Calls [2]string
}

func (e *MismatchError) Error() string { return (*control.MismatchError)(e).Error() }

// public lets errors.As find the exported types in an error from the engine.
func public(err error) error {
	var exported error
	if rank, ok := errors.AsType[*control.RankError](err); ok {
		exported = (*RankError)(rank)
	} else if mismatch, ok := errors.AsType[*control.MismatchError](err); ok {
		exported = (*MismatchError)(mismatch)
	} else {
		return err
	}
	if exported.Error() == err.Error() {
		return exported
	}
	return &reworded{err.Error(), []error{exported, err}}
}

// reworded is other errors under a text of its own.
type reworded struct {
	text    string
	wrapped []error
}

func (e *reworded) Error() string   { return e.text }
func (e *reworded) Unwrap() []error { return e.wrapped }
