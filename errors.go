package weft

import "github.com/weftccl/weft/internal/base/errs"

// ErrClosed is the error of a call on a closed communicator.
var ErrClosed = errs.ErrClosed

// RankError says which rank broke the communicator: it died, froze, was cut off,
// was later than the timeout allows, gave up a call, or aborted. Its fields are
// Rank, as numbered in the communicator that reports it, Host, Cause and the
// [Member]'s ID.
type RankError = errs.RankError

// MismatchError says that two ranks made different calls where they had to make
// matching ones. Rank Ranks[i] made the call Calls[i], and is the [Member] IDs[i].
type MismatchError = errs.MismatchError

// ArgumentError says that a call was refused before it started, and changed
// nothing. Call names it, and Err gives the cause and the remedy.
type ArgumentError = errs.ArgumentError
